"""Makes incidents of what a pipeline's ranks have found by running steps again."""

from collections.abc import Iterator

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident, now
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_proto import control_pb2 as pb


def reported_corruption(job: JobView) -> pb.Corruption | None:
    """Return what has made the ranks give up their state, if anything has."""
    for view in job.unusual:
        if view.current and view.report.failure.HasField("corruption"):
            return view.report.failure.corruption
    return None


def incident_of(job: JobView, corruption: pb.Corruption) -> Incident:
    ranks = [rank for rank in corruption.ranks if rank < len(job.ranks)] or [0]
    culprit = job.ranks[ranks[0]]
    where = who(culprit) if len(ranks) == 1 else f"one of {name_ranks(ranks)}"
    incident = Incident(
        kind="silent_corruption",
        cause="gpu_fault",
        rank=culprit.rank,
        node=culprit.node,
        ranks=ranks,
        step=corruption.step,
        layer=corruption.layer if corruption.HasField("layer") else None,
        microbatch=corruption.microbatch if corruption.HasField("microbatch") else None,
        module=corruption.module or None,
        parameters=[corruption.parameter] if corruption.parameter else [],
        finding=f"Silent corruption in step {corruption.step}, on {where}: {corruption.text}",
    )
    if any(job.ranks[rank].node != culprit.node for rank in ranks):  # A tensor group has summed the error.
        incident.cause = None
    if corruption.kind == pb.Corruption.COPIES:
        incident.kind = "copy_mismatch"
        incident.cause = None
        incident.finding = f"Copies differ after step {corruption.step}: {corruption.text}."
    elif corruption.kind == pb.Corruption.DEVICE:
        incident.finding += f"\n  Such a device will have erred unseen before. {_describe_doubt(corruption)}"
    return incident


def _describe_doubt(corruption: pb.Corruption) -> str:
    reach = f"The doubt reaches back to step {corruption.sound_step + 1}"
    if corruption.back_to <= corruption.sound_step:
        return f"{reach}, and all state after step {corruption.back_to} has been given up."
    return (
        f"{reach}, but the oldest state is that of step {corruption.back_to}. So the steps up to that one stay in "
        "doubt. A larger checkpoint.keep would have reached further."
    )


def noted_by_ranks(job: JobView) -> Iterator[Incident]:
    """Yield the incidents that the ranks have dealt with by themselves."""
    reruns = job.ranks[0].report.reruns
    for corruption in reruns.healed:
        yield _healed(job, corruption)
    for spike in reruns.spikes:
        yield _spike(spike)


def _healed(job: JobView, corruption: pb.Corruption) -> Incident:
    incident = incident_of(job, corruption)
    incident.resumed_at = now()
    incident.healed_at = incident.resumed_at
    if corruption.kind == pb.Corruption.ONE_RUN:
        incident.action = "rerun"
        incident.outcome = "Ran the step until two runs agreed, and committed that result. No step was lost."
        return incident
    incident.action = "restart"
    incident.steps_lost = corruption.step - corruption.back_to - (0 if corruption.after_update else 1)
    incident.outcome = f"Replaced rank {incident.rank}, and went on from step {corruption.back_to + 1}."
    if corruption.back_to > corruption.sound_step:
        incident.outcome += f" {_describe_doubt(corruption)}"
    return incident


def _spike(spike: pb.Spike) -> Incident:
    how = "came out the same when it was run again" if spike.has_repeated else "changed what cannot be undone"
    checked = "" if spike.has_repeated else "unchecked, "
    return Incident(
        kind="loss_spike",
        cause="data" if spike.has_repeated else None,
        step=spike.step,
        microbatch=spike.microbatch if spike.HasField("microbatch") else None,
        rows=list(spike.rows),
        finding=f"Loss spike in step {spike.step}: {spike.text}",
        outcome=f"The step {how}, so it was committed {checked}as a plain loop would.",
    )
