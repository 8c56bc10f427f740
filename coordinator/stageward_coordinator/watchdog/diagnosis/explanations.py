"""Puts a verdict into an incident: the culprit, the waits that lead to it, and the words for both."""

from stageward_coordinator.records import Incident, IncidentKind
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView

_WAITS_KEPT = 64
_WAITS_TOLD = 6


def blame(job: JobView, kind: IncidentKind, view: RankView, text: str, stalled_s: float) -> Incident:
    """Make an incident whose culprit is `view`, at the op that it is running. `text` is its first sentence."""
    waits = job.chain_to(view.rank, _WAITS_KEPT)
    lines = [
        f"  rank {wait.rank}  {wait.op} (stream {wait.stream})  waits for  {wait.on_op} on rank {wait.on_rank}"
        for wait in waits[:_WAITS_TOLD]
    ]
    return Incident(
        kind=kind,
        rank=view.rank,
        node=view.node,
        ranks=[view.rank],
        ops=[view.main_op.started] if view.main_op else [],
        stream=view.main_op.stream if view.main_op else None,
        finding="\n".join([text, *lines]),
        step=view.report.step,
        phase=view.phase,
        stalled_s=stalled_s,
        waits=waits,
        streams=job.stream_states([view.rank, *(wait.rank for wait in waits)]),
    )


def who(view: RankView) -> str:
    return f"rank {view.rank} (node {view.node})"


def doing(job: JobView, view: RankView) -> str:
    """What a rank is doing, in words that read well after "is"."""
    if view.waiting_in:
        return f"waiting for other ranks ({view.waiting_in.purpose})"
    if view.main_op:
        verb = "evaluating" if view.report.evaluating else "running"
        return f"{verb} {job.describe_op(view.main_op)}"
    return view.own_phase
