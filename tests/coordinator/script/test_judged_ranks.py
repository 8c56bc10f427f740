"""When the ranks that a script has started itself are judged, from made-up reports."""

import pytest

from stageward.spec.script_job import ScriptTimeouts
from stageward_coordinator.script.inner_ranks import UNWATCHED, diagnose_innermost, with_inner_ranks
from stageward_coordinator.script.verdicts import diagnose_script
from stageward_coordinator.script.view import ScriptView
from stageward_proto import control_pb2 as pb
from tests.support import reports
from tests.support.script_reports import Op, collective, done, rank, transfer


def inner(number, seen, size=2, world="29500 1", age_s=60):
    seen[0].pid = 100 + number
    return pb.InnerRank(rank=number, size=size, world=world, age_s=age_s, state=seen[0])


def launcher(*inner_ranks, failed_s=None, exit_code=1):
    ending = {} if failed_s is None else {"exit_code": exit_code, "script": {"ended_s": failed_s}}
    seen = rank(for_s=0, **ending)
    seen[0].inner_ranks.extend(inner_ranks)
    return seen


def job_of(*launchers):
    return with_inner_ranks(reports.views(launchers), ScriptTimeouts(), ScriptView)


def verdict(*launchers):
    """The kind, the rank that users are told of, and the placed ranks at fault."""
    diagnosis = diagnose_innermost(job_of(*launchers), diagnose_script)
    return diagnosis and (diagnosis.incident.kind, diagnosis.incident.rank, diagnosis.culprits)


def sends_to(peer):
    return rank(transfer(Op.SEND, peer))


def crashed(for_s):
    return rank(done(), exit_code=-9, script={"ended_s": for_s})


def test_a_deadlock_is_found_only_within_one_world():
    first = launcher(inner(0, sends_to(1)))
    assert verdict(first, launcher(inner(1, sends_to(0)))) == ("deadlock", None, ())
    assert verdict(first, launcher(inner(1, sends_to(0), world="29500 2"))) is None


def test_groups_with_equal_numbers_get_a_warning_and_one_that_is_only_beginning_gets_none():
    pair = inner(0, sends_to(1)), inner(1, sends_to(0))
    assert (verdict(launcher(*pair), launcher(*pair)), job_of(launcher(*pair), launcher(*pair)).warnings()) == (
        None,
        [UNWATCHED],
    )
    assert job_of(launcher(inner(0, rank(), age_s=1))).warnings() == []


@pytest.mark.parametrize(
    ("inner_failed_s", "launcher_ending", "expected"),
    [
        (2, {}, None),
        (50, {}, ("rank_died", 1, (0,))),
        (2, {"failed_s": 1}, ("rank_died", 1, (0,))),
        (2, {"failed_s": 1.9, "exit_code": -9}, ("rank_died", 0, (0,))),
        (600, {"failed_s": 1}, ("rank_died", 0, (0,))),
    ],
)
def test_an_inner_crash_counts_once_its_launcher_has_not_dealt_with_it(inner_failed_s, launcher_ending, expected):
    ranks = inner(0, rank(collective())), inner(1, crashed(inner_failed_s))
    assert verdict(launcher(*ranks, **launcher_ending)) == expected
