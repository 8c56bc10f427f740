"""What explains a script's hang, on made-up journals. A step is written as one letter for each event."""

import zlib
from itertools import groupby

import pytest
from google.protobuf.json_format import MessageToJson

from stageward_coordinator.script.journals import JournalEvent, read_journal
from stageward_coordinator.script.partings import first_parting
from stageward_coordinator.script.purposes import at_lines
from stageward_coordinator.script.verdicts import diagnose_script
from stageward_proto import control_pb2 as pb
from tests.support.script_reports import collective, done, rank, verdict, view

Origin = pb.Origin


def own(name, line):
    return Origin(group="world", name=name, places=[pb.Place(file="train.py", line=line)])


def forward(module, position):
    return Origin(group="world", purpose=Origin.SHARDED_FORWARD, module=module, module_position=position)


EVENTS = {
    "a": own("all_reduce", 10),
    "A": own("all_reduce", 20),
    "x": own("all_reduce", 30),
    "b": own("barrier", 40),
    "g": Origin(group="world", name="all_reduce", purpose=Origin.DDP_GRADIENTS),
    "j": Origin(group="world", name="all_reduce", purpose=Origin.JOIN),
    "1": forward("experts.1", 1),
    "2": forward("experts.2", 2),
    "r": Origin(group="world", name="reduce_scatter", purpose=Origin.SHARDED_GRADIENTS),
    "l": Origin(purpose=Origin.BATCH),
}


def packed(message):
    return zlib.compress(MessageToJson(message).encode())


def journal(steps, first_step=1):
    runs = [(step, len(list(equal))) for step, equal in groupby(steps)]
    used = sorted({letter for step, _ in runs for letter in step})
    message = pb.Journal(
        origins=[EVENTS[letter] for letter in used],
        patterns=[pb.Journal.Pattern(origins=map(used.index, step)) for step, _ in runs],
        run_patterns=range(len(runs)),
        run_steps=[count for _, count in runs],
        first_step=first_step,
        is_from_start=first_step == 1,
        groups=["world"],
    )
    return packed(message)


def with_sixth(usual, sixth, steps=100):
    return [usual] * 5 + [sixth] + [usual] * (steps - 6)


def parted_in(one, other, first_step=1):
    journals = (read_journal(journal(steps, first_step)) for steps in (one, other))
    parting = first_parting(*journals, has_one_left=False)
    return parting and parting.step


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["a"] * 100, with_sixth("a", "xa")),
        (["a"] * 100, with_sixth("a", "")),
        (["a"] * 200_000, with_sixth("a", "aa", 200_000)),
        (["A"] * 100, with_sixth("a", "xa")),
        (["ga"] * 100, with_sixth("ga", "gb")),
        (["", *["A"] * 99], with_sixth("a", "ax")),
    ],
    ids=["one more", "one fewer", "long ago", "other lines", "another kind", "a step behind anyway"],
)
def test_the_step_is_found_in_which_one_rank_strayed(one, other):
    assert (parted_in(one, other), parted_in(other, one)) == (6, 6)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["a"] * 100, ["A"] * 100),
        (["a"] * 100, ["", *["A"] * 99]),
        (["a"] * 100, ["aa"] * 50),
        (["a"] * 100, ["a"] * 70),
        (["a"] * 100, ["a"] * 5 + ["", "aa"] + ["a"] * 93),
        (["g"] * 100, ["g"] * 5 + ["j"]),
    ],
    ids=["other lines", "other side of the step", "other rate", "behind", "caught up", "joined"],
)
def test_healthy_differences_are_no_parting(one, other):
    assert (parted_in(one, other), parted_in(other, one)) == (None, None)


def test_no_step_is_given_if_the_parting_may_be_among_those_dropped():
    assert parted_in(["ab"] * 9, ["ba"] * 9, first_step=500) is None
    assert parted_in(["ab"] * 9, with_sixth("ab", "ba", 9), first_step=500) == 505


def incident_of(*journals):
    """The first rank waits for the others, which have left."""
    first, *others = map(journal, journals)
    left = [rank(done(), for_s=20, script={"has_left": True, "journal": each}, step=101) for each in others]
    return diagnose_script(view(rank(collective(), for_s=20, script={"journal": first}, step=100), *left)).incident


def test_the_rank_that_did_one_more_is_blamed_and_not_those_that_left():
    incident = incident_of(with_sixth("a", "xa"), ["a"] * 100, ["A"] * 100)
    assert (incident.kind, incident.rank, incident.step, incident.noticed_step) == ("collective_mismatch", 0, 6, 100)
    assert "rank 0 called all_reduce at train.py:30" in incident.summary


def test_those_that_skip_a_module_are_blamed_even_if_they_are_most_and_in_the_first_step():
    incident = incident_of(["12"], ["2"], ["2"])
    assert (incident.ranks, incident.module, incident.step) == ([1, 2], "experts.1", 1)


@pytest.mark.parametrize("skipping", [with_sixth("12r", "1212r", 6), with_sixth("12r", "12", 7)])
def test_a_skipped_backward_is_not_taken_for_a_module_that_the_others_skipped(skipping):
    incident = incident_of(["12r"] * 6, skipping)
    assert (incident.ranks, incident.module, incident.step) == ([1], None, 6)
    assert "in place of the backward" in incident.summary


def test_the_cure_for_evaluating_a_sharded_model_alone_is_not_to_move_the_barrier():
    cure = incident_of(with_sixth("12r", "12r1", 6), with_sixth("12r", "12rb", 6)).finding.splitlines()[-1]
    assert cure.startswith("A sharded model gathers")


def test_a_skipped_batch_is_told_from_a_shorter_epoch():
    assert "skipped a batch" in incident_of(["lg"] * 10, with_sixth("lg", "llg", 9)).summary
    assert "fewer batches" in incident_of(["lg"] * 10, ["lg"] * 9).summary


def test_a_rank_with_a_longer_loop_is_not_told_that_its_loop_ended_sooner():
    finding = incident_of(with_sixth("g", "gaaa", 6), with_sixth("g", "gaa", 7)).finding
    assert ("once after the loop" in finding, "ended sooner" in finding) == (True, False)


def test_parameters_that_no_rank_uses_are_not_laid_to_the_first_that_raises():
    unused = pb.UnusedParameters(step=1, names=["aux.bias"], count=1, owners=["aux"])
    failure = pb.Failure(summary="RuntimeError: Expected to have finished reduction. You can enable it by ")
    ranks = [rank(done(), script={"ended_s": ago_s, "unused": unused}, failure=failure, step=2) for ago_s in (1, 2)]
    cause, symptom, *_ = diagnose_script(view(*ranks)).incident.finding.splitlines()
    assert "got no gradient on ranks 0 and 1" in cause
    assert symptom.startswith("That showed only in step 2")
    assert symptom.endswith("finished reduction.")


def test_a_line_that_calls_itself_is_named_once():
    event = JournalEvent("barrier", Origin.OWN, lines=(("train.py", 7), ("train.py", 7)))
    assert at_lines(event) == " at train.py:7"


def test_a_parting_alone_ends_nothing():
    late = rank(done(), for_s=20, script={"journal": journal(with_sixth("ga", "gb"))})
    assert verdict(rank(collective(), for_s=20, script={"journal": journal(["ga"] * 100)}), late) is None


def makings(*groups):
    made = [
        pb.Makings.Making(number=number, members=members or [0], is_local=not members)
        for number, members in enumerate(groups, 1)
    ]
    return {"makings": packed(pb.Makings(generation=1, made=made))}


def test_a_group_is_misnamed_only_once_a_member_has_used_its_number_for_another():
    everyone = [0, 1, 2]
    local = None
    making = collective("new_group", number=0, group="1/1")
    skipper = rank(making, script=makings(everyone))
    assert verdict(rank(script=makings([0, 2])), skipper, rank(script=makings([0, 2]))) == ("collective_mismatch", 1)
    assert verdict(rank(script=makings()), skipper, rank(making, script=makings(everyone))) is None

    second = rank(collective("new_group", number=0, group="1/2"), script=makings(local, everyone))
    assert verdict(second, rank(script=makings(local)), second) is None
