"""The diagnosis of a script: its rules, from the surest evidence to the weakest."""

from collections.abc import Iterator
from itertools import chain

from stageward_coordinator import deadlines
from stageward_coordinator.diagnosis.explanations import who
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.diagnosis.stalls import unexplained_stall
from stageward_coordinator.diagnosis.verdicts import Diagnosis, faults_of_nodes
from stageward_coordinator.records import Incident
from stageward_coordinator.script import hangs
from stageward_coordinator.script.endings import causes_of_echoes, first_causes
from stageward_coordinator.script.explanations import (
    in_step,
    incident_about,
    line_of,
    stacks_of,
    with_whereabouts,
    work_of,
)
from stageward_coordinator.script.mismatches import mismatches
from stageward_coordinator.script.view import ScriptView, has_failed
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase


def diagnose_script(job: ScriptView) -> Diagnosis | None:
    if job.ranks[0].order[1] != pb.Order.TRAIN:
        stall = unexplained_stall(job)
        return next(faults_of_nodes(job), Diagnosis(stall) if stall else None)
    if diagnosis := next(faults_of_nodes(job) if job.is_told_to_stop else _verdicts(job), None):
        with_whereabouts(job, diagnosis.incident, diagnosis.incident.waits)
    return diagnosis


def _verdicts(job: ScriptView) -> Iterator[Diagnosis]:
    for incident in first_causes(job):
        yield _with_failure(job, incident)
    yield from map(Diagnosis, mismatches(job))
    yield from faults_of_nodes(job)
    for incident in causes_of_echoes(job):
        yield _with_failure(job, incident)
    if job.hears_all_nodes and not any(map(has_failed, job.ranks)):
        yield from map(Diagnosis, chain(hangs.hopeless_waits(job), hangs.overdue_ranks(job)))
        yield from (Diagnosis(incident, ends=ends) for incident, ends in hangs.stuck_transfers(job))
        yield from map(Diagnosis, hangs.unexplained_stalls(job))


def _with_failure(job: ScriptView, incident: Incident) -> Diagnosis:
    is_raised = incident.kind == "workload_error"
    return Diagnosis(incident, failure=job.ranks[incident.ranks[0]].report.failure if is_raised else None)


def slow_script(job: ScriptView) -> Iterator[Incident]:
    if job.is_told_to_stop:
        return
    for seconds, view in hangs.latecomers(job):
        if seconds > _patience_s(job, view):
            limit = job.work_limit(view)
            text = (
                f"Slow work{in_step(view)}: {who(view)} is {work_of(view)} at {line_of(view)}, and has kept others "
                f"waiting for {seconds:.0f} s. It counts as stuck at {limit.seconds:.4g} s ({limit.source})."
            )
            incident = incident_about("stuck_compute", [view], text, seconds)
            yield incident.model_copy(update={"stack": stacks_of([view])})
    if (stalled_s := hangs.standstill_s(job)) and stalled_s > max(_patience_s(job, view) for view in job.ranks):
        text = f"Standstill{in_step(job.ranks[0])}: {hangs.describe_standstill(job, stalled_s)}"
        incident = incident_about("unexplained_stall", job.ranks[:1], text, stalled_s)
        yield incident.model_copy(update={"stack": stacks_of(job.ranks)})


def _patience_s(job: ScriptView, view: RankView) -> float:
    """When an alert is due: at half the limit, or sooner for a rank that is late with plain compute."""
    usual_s = max(deadlines.SLOW_SCRIPT_S, 5 * view.report.result.seconds)
    return min(job.work_limit(view).seconds / 2, usual_s if view.phase is Phase.TRAINING else float("inf"))
