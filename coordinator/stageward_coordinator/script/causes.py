"""Explains a hang in the model's terms: what the ranks first did differently, in which step, and what cures that.

It decides nothing. It only looks at an incident that has been proved otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.script import purposes
from stageward_coordinator.script.journals import LOCAL, JournalEvent, RankJournal, read_journal
from stageward_coordinator.script.partings import Parting, Side, first_parting, passed_over
from stageward_coordinator.script.purposes import OF_DDP, OF_GRADIENTS, OF_SHARDING, at_lines, deed_of, quoted
from stageward_coordinator.script.view import ScriptView, awaited
from stageward_proto import control_pb2 as pb

HANGS = ("deadlock", "collective_mismatch", "rank_left", "stuck_transfer", "unexplained_stall")

_MOST_JOURNALS = 16
_OF_TRAINING = (*OF_DDP, *OF_SHARDING)
_SHARDED_PASSES = (pb.Origin.SHARDED_FORWARD, pb.Origin.SHARDED_GRADIENTS)


@dataclass(frozen=True)
class RootCause:
    """What has led to a hang."""

    step: int
    text: str
    """A clause without a full stop. It is empty if the incident says it all."""
    cure: str
    culprits: Sequence[int] = ()
    is_sure_of_culprits: bool = False
    """Whether they have made a known mistake, and are not only the odd ones out."""
    module: str = ""
    parameters: Sequence[str] = ()


class _Party(NamedTuple):
    """The ranks on one side of a parting."""

    ranks: list[int]
    journal: RankJournal
    side: Side

    @property
    def purpose(self) -> int | None:
        return self.side.event.purpose if self.side.event else None

    @property
    def name(self) -> str:
        return name_ranks(self.ranks)


def root_cause(job: ScriptView, incident: Incident) -> RootCause | None:
    if incident.kind not in (*HANGS, "workload_error"):
        return None
    if incident.kind == "workload_error":
        return _unused_parameters(job, incident.ranks) or _before_an_error(job, incident)
    unused = _unused_parameters(job, range(len(job.ranks)))
    parties = _parties(job, incident)
    parted = parties and _of_parting(*parties, has_one_left=incident.kind == "rank_left")
    if unused and not (parted and parted.step < unused.step):
        return unused
    return parted


def _unused_parameters(job: ScriptView, suspects: Sequence[int]) -> RootCause | None:
    """Find the first that one of the suspects has left unused, and all ranks that have done the same."""
    found = {view.rank: view.report.script.unused for view in job.ranks if view.current}
    of_suspects = [found[rank] for rank in suspects if rank in found and found[rank].count]
    if not of_suspects:
        return None
    unused = min(of_suspects, key=lambda each: each.step)
    culprits = [rank for rank, each in found.items() if each == unused]
    which = quoted(unused.names)
    if unused.count > len(unused.names):
        which = f"{unused.count:,} in all"
    if unused.owners != unused.names:
        which = f"the parameters of {quoted(unused.owners)} ({which})"
    text = f"{which} got no gradient on {name_ranks(culprits)}, so DDP could not finish reducing the gradients there"
    first = unused.owners[0]
    module = first.rpartition(".")[0] if first in unused.names else first
    return RootCause(unused.step, text, purposes.UNUSED_PARAMETERS, culprits, True, module, list(unused.names))


def _before_an_error(job: ScriptView, incident: Incident) -> RootCause | None:
    """Ranks that gather different modules may get garbage and raise. Any other parting may be unrelated to an error."""
    parties = _parties(job, incident)
    return parties and _of_sharded_model(*parties)


def _parties(job: ScriptView, incident: Incident) -> tuple[_Party, _Party] | None:
    """Compare the first rank that is concerned with the others, and sort them by the earliest parting."""
    ranks_of = _ranks_by_journal(job, incident)
    if len(ranks_of) < 2:
        return None
    base, *others = ranks_of
    has_one_left = incident.kind == "rank_left"
    partings = {other: first_parting(base, other, has_one_left=has_one_left) for other in others}
    found = {other: parting for other, parting in partings.items() if parting}
    if not found:
        return None
    opponent = min(found, key=lambda other: _order(found[other]))
    first = found[opponent]
    with_base = list(ranks_of[base])
    with_opponent = []
    for other, parting in partings.items():
        if parting and _order(parting) == _order(first):
            if parting.sides[1].event == first.sides[1].event:
                with_opponent += ranks_of[other]
        elif first.group in other.groups:
            with_base += ranks_of[other]
    return _Party(sorted(with_base), base, first.sides[0]), _Party(sorted(with_opponent), opponent, first.sides[1])


def _order(parting: Parting) -> tuple[int, int, int]:
    return parting.step, parting.sides[0].step, parting.sides[0].place


def _ranks_by_journal(job: ScriptView, incident: Incident) -> dict[RankJournal, list[int]]:
    """Return a few of the different journals, beginning with those of the ranks that the incident is about."""
    waiting = [view.rank for view in job.ranks if view.current and awaited(view)]
    first = [*incident.ranks[:1], *waiting[:1]]
    ranks_of: dict[bytes, list[int]] = {}
    for rank in dict.fromkeys([*first, *incident.ranks[: _MOST_JOURNALS // 2], *waiting, *range(len(job.ranks))]):
        view = job.ranks[rank]
        if view.current and view.report.script.journal:
            ranks_of.setdefault(view.report.script.journal, []).append(rank)
    return {read_journal(packed): ranks_of[packed] for packed in list(ranks_of)[:_MOST_JOURNALS]}


def _of_parting(one: _Party, other: _Party, *, has_one_left: bool) -> RootCause:
    """Recognise the usual mistakes, and otherwise say what each side did."""
    cause = _of_sharded_model(one, other)
    for rule in (_gradients_left_out, _skipped_backward, _skipped_batch):
        cause = cause or rule(one, other) or rule(other, one)
    if has_one_left:
        cause = cause or _fewer_batches(one, other) or _fewer_batches(other, one)
    return cause or _difference(one, other, has_one_left=has_one_left)


def _of_sharded_model(one: _Party, other: _Party) -> RootCause | None:
    return _forward_again(one, other) or _forward_again(other, one) or _skipped_module(one, other)


def _forward_again(culprit: _Party, other: _Party) -> RootCause | None:
    """After the same forward, the other side begins the backward, and the culprit the model's first module again."""
    if other.purpose not in (pb.Origin.GATHER_PARAMETERS, pb.Origin.SHARDED_GRADIENTS):
        return None
    passes = [event for event in other.side.earlier if event.purpose in _SHARDED_PASSES]
    if not passes or passes[-1].purpose != pb.Origin.SHARDED_FORWARD or culprit.side.event != passes[0]:
        return None
    if culprit.side.is_habitual and not other.side.is_habitual:
        return None
    text = f"{culprit.name} began another forward in place of the backward of the sharded model, which {other.name} ran"
    return RootCause(other.side.step, text, purposes.SKIPPED_BATCH, culprit.ranks, True)


def _skipped_module(one: _Party, other: _Party) -> RootCause | None:
    """One side begins a sharded module, and the other has gone on to what comes after that."""
    if not (one.purpose in OF_SHARDING and other.purpose in OF_SHARDING):
        return None
    forwards = [(party, party.side.event) for party in (one, other) if party.purpose == pb.Origin.SHARDED_FORWARD]
    runs = [(party, event) for party, event in forwards if event]
    if not runs or not all(event.module for _, event in runs):
        return None
    runner, event = min(runs, key=lambda run: (not run[0].side.is_habitual, run[1].module_position))
    skipper = other if runner is one else one
    text = f"{skipper.name} skipped the sharded module `{event.module}`, which {runner.name} ran"
    return RootCause(runner.side.step, text, purposes.SKIPPED_MODULE, skipper.ranks, True, event.module)


def _gradients_left_out(culprit: _Party, other: _Party) -> RootCause | None:
    """Both reduce the gradients of one sharded module, and the culprit has fewer."""
    own = culprit.side.event
    others = other.side.event
    if not (own and others and (own.purpose, own.module) == (others.purpose, others.module)):
        return None
    missing = [name for name in own.unused if name not in others.unused]
    if not missing:
        return None
    text = f"{quoted(missing)} got no gradient on {culprit.name}, so FSDP's {own.name} has another size there"
    cure = purposes.cure_for([own.purpose])
    return RootCause(culprit.side.step, text, cure, culprit.ranks, True, missing[0].rpartition(".")[0], missing)


def _skipped_backward(culprit: _Party, other: _Party) -> RootCause | None:
    """DDP expects a backward on both sides, and the culprit has gone on with its routine without one."""
    step = other.side.step
    if other.purpose != pb.Origin.DDP_GRADIENTS:
        return None
    local = culprit.journal.of_group(LOCAL).at(step)
    forwards = [event for event in local if event.purpose == pb.Origin.DDP_FORWARD]
    backwards = [event for event in culprit.side.journal.at(step) if event.purpose == pb.Origin.DDP_GRADIENTS]
    has_gone_on = culprit.side.event is None or _is_routine(culprit.side.event, other)
    if not (len(forwards) > len(backwards) and has_gone_on and step <= culprit.journal.last_step):
        return None
    return _no_backward(step, forwards[-1], culprit)


def _no_backward(step: int, forward: JournalEvent, culprit: _Party) -> RootCause:
    text = f"{culprit.name} ran the forward{at_lines(forward)} and skipped its backward, in which DDP reduces gradients"
    return RootCause(step, text, purposes.SKIPPED_BATCH, culprit.ranks, True)


def _skipped_batch(culprit: _Party, other: _Party) -> RootCause | None:
    """The other side still trains, and the culprit is ahead of it since it passed over a batch."""
    if not _is_training(other, culprit):
        return None
    found = passed_over(culprit.journal, other.journal, other.side.step)
    if not found:
        return None
    step, event = found
    if event.purpose == pb.Origin.DDP_FORWARD:
        return _no_backward(step, event, culprit)
    text = f"{culprit.name} skipped a batch of the loader{at_lines(event)}, and has been a batch ahead since"
    return RootCause(step, text, purposes.SKIPPED_BATCH, culprit.ranks, True)


def _fewer_batches(culprit: _Party, other: _Party) -> RootCause | None:
    event = other.side.event
    has_ended_there = culprit.side.event is None and other.side.step >= culprit.journal.last_step
    if not (event and has_ended_there and _is_training(other, culprit)):
        return None
    text = f"{culprit.name} had fewer batches than {other.name}"
    return RootCause(other.side.step, text, purposes.uneven_batches(event.purpose), culprit.ranks)


def _difference(one: _Party, other: _Party, *, has_one_left: bool) -> RootCause:
    odd = _odd_one_out(one, other)
    first = odd or min(one, other, key=lambda party: party.side.step)
    second = other if first is one else one
    step = first.side.step if first.side.event else second.side.step
    deeds = [f"{party.name} {deed_of(party.side.event)}" for party in (first, second) if party.side.event]
    idle = [f", and {party.name} did not" for party in (first, second) if not party.side.event]
    text = ", where ".join(deeds) + "".join(idle)
    events = [party.side.event for party in (first, second) if party.side.event]
    module = next((event.module for event in events if event.module), "")
    cause = RootCause(step, text, _cure_for_difference(first, second), odd.ranks if odd else (), module=module)
    is_own = all(event.purpose == pb.Origin.OWN for event in events)
    is_the_hang_itself = one.side.is_newest and other.side.is_newest
    if is_the_hang_itself and is_own:
        return RootCause(step, text="", cure="")
    if is_the_hang_itself and has_one_left:
        return replace(cause, culprits=())
    return cause


def _odd_one_out(one: _Party, other: _Party) -> _Party | None:
    """Return the minority, or else the side that has broken its own routine."""
    if len(one.ranks) != len(other.ranks):
        return min(one, other, key=lambda party: len(party.ranks))
    if one.side.is_habitual != other.side.is_habitual:
        return other if one.side.is_habitual else one
    return None


def _cure_for_difference(one: _Party, other: _Party) -> str:
    """A rank that trains as usual is only the victim, so the cure is for what the other side does."""
    for trainer, stray in ((one, other), (other, one)):
        has_gone_on = trainer.purpose in (None, pb.Origin.OWN) or _is_training(trainer, stray)
        if has_gone_on and stray.purpose == pb.Origin.OWN and stray.side.is_repeating:
            return f"{purposes.OWN_COLLECTIVE} {purposes.UNEVEN_LOOP}"
        is_victim = _is_training(trainer, stray) and not _is_extra_forward(trainer)
        if trainer.purpose is not None and is_victim and stray.purpose == pb.Origin.OWN:
            uneven = purposes.uneven_batches(trainer.purpose)
            return f"{purposes.OWN_COLLECTIVE}\nIf {stray.name} got there as its loop ended sooner: {uneven}"
    present = [party.purpose for party in (one, other) if party.purpose is not None]
    return purposes.cure_for(present) or purposes.OWN_COLLECTIVE


def _is_training(party: _Party, other: _Party) -> bool:
    """Whether it is at a part of the forward or backward that the other side has run before, or has to run too."""
    event = party.side.event
    if event is None or event.purpose not in _OF_TRAINING:
        return False
    return event.purpose in (*OF_GRADIENTS, pb.Origin.DDP_BUCKETS) or _is_routine(event, other)


def _is_extra_forward(party: _Party) -> bool:
    """Whether it runs a sharded model after its step's backward, as in an evaluation, and has not done so before."""
    has_reduced = any(event.purpose == pb.Origin.SHARDED_GRADIENTS for event in party.side.earlier)
    return party.purpose == pb.Origin.SHARDED_FORWARD and has_reduced and not party.side.is_habitual


def _is_routine(event: JournalEvent, party: _Party) -> bool:
    return event in party.side.journal.all_events()
