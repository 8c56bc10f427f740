"""Finds the first cause when ranks have ended.

The end of one rank closes its connections, and every rank that was talking to it then fails too, of a follow-on error.
"""

from collections.abc import Iterator

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.script.explanations import in_full, in_step, incident_about, line_of
from stageward_coordinator.script.time_outs import causes_of_time_out, has_timed_out, silent_nodes
from stageward_coordinator.script.view import ScriptView, awaited, has_failed
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis, describe_exit
from stageward_proto import control_pb2 as pb


def first_causes(job: ScriptView) -> Iterator[Diagnosis]:
    """Blame the earliest rank to have failed by itself."""
    failed = [view for view in _failed_in_order(job) if not _may_be_follow_on(view)]
    if failed:
        killed_too = [view for view in failed[1:] if view.state.exit_code < 0]
        yield _failure(failed[0], killed_too)


def causes_of_follow_on_errors(job: ScriptView) -> Iterator[Diagnosis]:
    """Explain ranks that have only failed to communicate: another has left, or has kept them waiting too long."""
    failed = _failed_in_order(job)
    if not failed:
        return
    for view in failed:
        for op in awaited(view):
            gone = job.gone(view, op)
            if gone:
                yield Diagnosis(rank_left(gone, view, op, view.report.script.ended_s))
    first = failed[0]
    if first.report.script.ended_s < deadlines.SCRIPT_CAUSE_S:
        return
    if any(view.node_may_be_gone for view in job.ranks):
        yield from silent_nodes(job, job.closed_node_s)
        return
    for view in filter(has_timed_out, failed):
        yield from causes_of_time_out(job, view)
    yield _failure(first, [])


def rank_left(gone: list[RankView], waiter: RankView, op: pb.CommOp, stalled_s: float) -> Incident:
    first = gone[0]
    others = [view.rank for view in gone[1:]]
    how = "exited with code 0" if first.done else "destroyed its process group"
    text = (
        f"Rank left{in_step(waiter)}: {who(first)} has {how} without coming to {in_full(waiter, op)}, which rank "
        f"{waiter.rank} has entered at {line_of(waiter)}."
    )
    if others:
        text += f" The same goes for {name_ranks(others)}."
    incident = incident_about("rank_left", gone, text, stalled_s)
    incident.step = waiter.report.step
    return incident


def _failed_in_order(job: ScriptView) -> list[RankView]:
    return sorted(filter(has_failed, job.ranks), key=lambda view: -view.report.script.ended_s - view.node_silent_s)


def _may_be_follow_on(view: RankView) -> bool:
    # An abort within an op usually means that the ranks disagree about it, which only the others can show.
    return bool(view.report.link_error or (view.report.script.aborted and awaited(view)))


def _failure(view: RankView, killed_too: list[RankView]) -> Diagnosis:
    if view.report.HasField("failure"):
        text = f"Workload error{in_step(view)}: {who(view)} raised, at {line_of(view)}, {view.report.failure.summary}"
        incident = incident_about("workload_error", [view], text, 0)
        incident.exit_code = view.state.exit_code or 1
        return Diagnosis(incident, failure=view.report.failure)
    dead = [view, *killed_too]
    text = f"Rank died{in_step(view)}: {who(view)} {describe_exit(view.state.exit_code)}."
    if view.report.script.place.file:
        text += f" It was last seen at {line_of(view)}."
    if killed_too:
        text += f" The same befell {name_ranks([other.rank for other in killed_too])}."
    incident = incident_about("rank_died", dead, text, view.report.script.ended_s)
    incident.exit_code = view.state.exit_code
    return Diagnosis(incident)
