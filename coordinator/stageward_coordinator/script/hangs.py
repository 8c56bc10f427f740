"""Proves that ranks of a script will wait for ever."""

from collections.abc import Iterator

from stageward.cycles import first_cycle
from stageward.topology import name_ranks
from stageward_coordinator import deadlines
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.records import Incident
from stageward_coordinator.script.endings import rank_left
from stageward_coordinator.script.explanations import in_step, incident_about
from stageward_coordinator.script.view import ScriptView, awaited, is_gone, knows_members, needs_all
from stageward_proto import control_pb2 as pb


def hopeless_waits(job: ScriptView) -> Iterator[Incident]:
    """Waits that are proved never to end, because they lead to a rank that has left or round a cycle."""
    stuck = _stuck_ranks(job)
    for view in stuck.values():
        for op in awaited(view):
            gone = [each for each in job.absentees(view, op) if is_gone(each, op)]
            if gone and view.quiet_s > deadlines.SCRIPT_WAIT_S:
                yield rank_left(gone, view, op, view.report.script.waiting_s)

    def obstacle(view: RankView) -> RankView | None:
        return next((each for each in job.absentees(view, awaited(view)[0]) if each.rank in stuck), None)

    if cycle := first_cycle(stuck.values(), obstacle):
        kinds = {awaited(view)[0].kind for view in cycle}
        habits = {pb.CommOp.SEND: "each send before they receive", pb.CommOp.RECEIVE: "each receive before they send"}
        cause = habits.get(kinds.pop(), "") if len(kinds) == 1 else ""
        ranks = sorted(view.rank for view in cycle)
        order = f", in the cycle {' -> '.join(str(view.rank) for view in [*cycle, cycle[0]])}" * (2 < len(cycle) <= 8)
        text = f"Deadlock{in_step(cycle[0])}: {name_ranks(ranks)} {cause or 'wait for each other'}{order}."
        stalled_s = min(view.report.script.waiting_s for view in cycle)
        incident = incident_about("deadlock", cycle, text, stalled_s, blames=False)
        incident.waits = [job.wait(a, awaited(a)[0], b) for a, b in zip(cycle, [*cycle[1:], cycle[0]], strict=True)]
        yield incident


def _stuck_ranks(job: ScriptView) -> dict[int, RankView]:
    """Begin with all that wait, and drop each that a rank outside them could still release."""
    stuck = {view.rank: view for view in job.waiters if awaited(view) and not view.report.script.may_act}

    def is_hopeless(view: RankView, op: pb.CommOp) -> bool:
        absent = job.absentees(view, op)
        never_come = (each.rank in stuck or is_gone(each, op) for each in absent)
        return knows_members(view, op) and bool(absent) and (any(never_come) if needs_all(op) else all(never_come))

    while free := [rank for rank, view in stuck.items() if not all(is_hopeless(view, op) for op in awaited(view))]:
        for rank in free:
            del stuck[rank]
    return stuck
