"""When ranks count as advancing, so that one summary stands for their reports. No rule has anything to say of them."""

from collections.abc import Iterable, Mapping, Sequence

from stageward.streams import DEFAULT_STREAM
from stageward_proto import control_pb2 as pb

BRIEF_WORK_S = 1.0
BRIEF_WAIT_S = 0.2
"""No deadline may be shorter than these two, or its rule would not see the ranks that it is about."""


def add_advances(heartbeat: pb.Heartbeat, job_of: Mapping[str, str]) -> None:
    """Add a summary for each job whose ranks on this node all advance. `job_of` has the processes to consider."""
    if _tells_of_gpu_fault(heartbeat.health):
        return
    by_job: dict[str, list[pb.ProcessState]] = {}
    for state in heartbeat.processes:
        if state.process in job_of:
            by_job.setdefault(job_of[state.process], []).append(state)
    for job, states in by_job.items():
        attempts = {state.report.attempt for state in states}
        if len(attempts) == 1 and all(map(_is_advancing, states)):
            heartbeat.advances[job].CopyFrom(_summary(states))


def is_routine(heartbeat: pb.Heartbeat) -> bool:
    """Whether all of the node's ranks advance, and the next heartbeat could tell all that this one does."""
    summarised = sum(len(advance.processes.split()) for advance in heartbeat.advances.values())
    if summarised != len(heartbeat.processes) or heartbeat.lines or heartbeat.stacks:
        return False
    return not any(state.history or state.timeline_json for state in heartbeat.processes)


def process_list(processes: Iterable[str]) -> str:
    """Return the value of `Advance.processes` for these processes."""
    return " ".join(sorted(processes))


def tells_of_trouble(state: pb.ProcessState) -> bool:
    """Whether a state has more to tell than where its rank is, apart from warnings."""
    report = state.report
    return bool(
        state.HasField("exit_code")
        or state.stopped_s
        or state.obstacle
        or state.new_fork_server
        or report.HasField("failure")
        or report.HasField("share_done")
        or report.link_error
        or report.saving_s
        or report.storage_problems
        or report.skipped
        or report.told_to_stop
    )


def _is_advancing(state: pb.ProcessState) -> bool:
    report = state.report
    is_training = report.kind == pb.Order.TRAIN and report.HasField("resumed_step") and not report.done
    if not is_training or tells_of_trouble(state):
        return False
    computing = _computing(report)
    if computing:
        return min(computing.age_s, report.phase_s) + state.silent_s < BRIEF_WORK_S
    default_ages_s = [position.age_s for position in report.streams if position.stream == DEFAULT_STREAM]
    resting_s = min([report.phase_s, *default_ages_s])
    return resting_s < BRIEF_WAIT_S and resting_s + state.silent_s < BRIEF_WORK_S


def _computing(report: pb.Report) -> pb.Position | None:
    """Return the stream on which the rank surely computes. A host that is still issuing may be waiting instead."""
    if report.HasField("waiting_in"):
        return None
    for position in report.streams:
        if position.computes and position.started != position.finished:
            return None if position.issuing else position
    return None


def _tells_of_gpu_fault(health: pb.Health) -> bool:
    has_event = any(event.kind == pb.HealthEvent.GPU_FAULT for event in health.events)
    return has_event or any(gpu.fault for gpu in health.gpus)


def _summary(states: Sequence[pb.ProcessState]) -> pb.Advance:
    warnings = [warning for state in states for warning in state.report.warnings]
    return pb.Advance(
        processes=process_list(state.process for state in states),
        attempt=states[0].report.attempt,
        changes=sum(state.report.changes for state in states),
        warnings=dict.fromkeys(warnings),
    )
