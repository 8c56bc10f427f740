"""Proves that ranks of a script will wait for ever."""

from collections.abc import Container, Iterator, Sequence

from stageward.cycles import first_cycle
from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.script.endings import rank_left
from stageward_coordinator.script.explanations import in_step, incident_about
from stageward_coordinator.script.view import ScriptView, awaited, needs_all
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb

_LONGEST_CYCLE_TOLD = 8


def hopeless_waits(job: ScriptView) -> Iterator[Incident]:
    """Yield the waits that are proved never to end, because they lead to a rank that has left or round a cycle."""
    stuck = _stuck_ranks(job)
    for view in stuck.values():
        for op in awaited(view):
            gone = job.gone(view, op)
            if gone and view.quiet_s > deadlines.SCRIPT_WAIT_S:
                yield rank_left(gone, view, op, view.report.script.waiting_s)

    def obstacle(view: RankView) -> RankView | None:
        return next(_never_coming(job, stuck, view, _blocking(job, view)[0], with_gone=False), None)

    cycle = first_cycle(stuck.values(), obstacle)
    if cycle:
        yield _deadlock(job, cycle)


def _deadlock(job: ScriptView, cycle: Sequence[RankView]) -> Incident:
    ops = [_blocking(job, view)[0] for view in cycle]
    kinds = {op.kind for op in ops}
    if kinds == {pb.CommOp.SEND}:
        cause = "each send before they receive"
    elif kinds == {pb.CommOp.RECEIVE}:
        cause = "each receive before they send"
    else:
        cause = "wait for each other"
    if 2 < len(cycle) <= _LONGEST_CYCLE_TOLD:
        path = " -> ".join(str(view.rank) for view in [*cycle, cycle[0]])
        cause += f", in the cycle {path}"
    ranks = sorted(view.rank for view in cycle)
    text = f"Deadlock{in_step(cycle[0])}: {name_ranks(ranks)} {cause}."
    stalled_s = min(view.report.script.waiting_s for view in cycle)
    incident = incident_about("deadlock", cycle, text, stalled_s, blames=False)
    waited_for = [*cycle[1:], cycle[0]]
    incident.waits = [job.wait(view, op, absent) for view, op, absent in zip(cycle, ops, waited_for, strict=True)]
    return incident


def _stuck_ranks(job: ScriptView) -> dict[int, RankView]:
    """Return the ranks that nobody can release: all that wait, less each that a rank outside them still could."""
    stuck = {view.rank: view for view in job.waiters if _blocking(job, view) and not view.report.script.may_act}

    def is_hopeless(view: RankView, op: pb.CommOp) -> bool:
        never_come = _never_coming(job, stuck, view, op, with_gone=True)
        if needs_all(op):
            return next(never_come, None) is not None
        return 0 < len(list(never_come)) == len(job.absentees(view, op))

    def is_stuck(view: RankView) -> bool:
        return all(is_hopeless(view, op) for op in _blocking(job, view))

    while True:
        releasable = [rank for rank, view in stuck.items() if not is_stuck(view)]
        if not releasable:
            break
        for rank in releasable:
            del stuck[rank]
    return stuck


def _blocking(job: ScriptView, view: RankView) -> list[pb.CommOp]:
    """The ops that could let a rank go on. One of a batch that has met its partner cannot, while the rest has not."""
    return [op for op in awaited(view) if not op.in_batch or job.absentees(view, op)]


def _never_coming(
    job: ScriptView, stuck: Container[int], view: RankView, op: pb.CommOp, *, with_gone: bool
) -> Iterator[RankView]:
    """The absentees that are stuck themselves, short of the op, and then perhaps those that have left."""

    def is_blocked(absent: RankView) -> bool:
        return absent.rank in stuck and job.is_kept_from(absent, view, op)

    yield from filter(is_blocked, job.absentees(view, op))
    if with_gone:
        yield from (absent for absent in job.gone(view, op) if not is_blocked(absent))
