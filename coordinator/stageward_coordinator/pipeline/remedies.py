"""What to do about a diagnosis, cheapest first, and where to go on from. Both are pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from stageward.job import Job
from stageward.plans.lowering import Routing
from stageward.plans.ops import RECEIVES, SENDS
from stageward.plans.plan import Plan
from stageward.plans.schedule import CyclicOrder
from stageward.topology import name_ranks
from stageward_coordinator.diagnosis.verdicts import Diagnosis
from stageward_coordinator.records import IncidentAction, StreamChange
from stageward_proto import control_pb2 as pb


@dataclass(frozen=True)
class Decision:
    action: IncidentAction
    sentence: str
    routing: Routing | None = None


def decide(diagnosis: Diagnosis, job: Job, plan: Plan | None, recoveries: int, errors: Sequence[str]) -> Decision:
    """`errors` are the signatures of the job's earlier exceptions."""
    incident = diagnosis.incident
    if diagnosis.failure and signature(diagnosis) in errors:
        return Decision("fail", "It raised the same exception there before, so the job has failed. Mend the workload.")
    if incident.kind == "deadlock" and plan:
        try:
            list(plan.schedule.in_dependency_order())
        except CyclicOrder as cycle:
            return Decision("fail", str(cycle))
    if recoveries >= job.max_recoveries:
        return Decision("fail", f"The job has failed, having used all {job.max_recoveries} of its max_recoveries.")

    if diagnosis.receivers and plan:
        before = Routing.of_plan(plan)
        after = before.with_receives(map(job.topology.pipeline, diagnosis.receivers))
        if after != before or incident.kind == "deadlock":
            whose = name_ranks(sorted(set(diagnosis.receivers)))
            return Decision("reroute", f"Rerouted the receives of {whose} to the default stream.", after)
        if before != (everything := Routing.of_policy("default", len(plan.ranks))):
            return Decision("reroute", "Rerouted every transfer to the default stream.", everything)
    if incident.kind == "node_lost":
        return Decision("restart", "Its ranks move to the next node that has room.")
    return Decision("restart", f"Replaced rank {incident.rank}.")


def signature(diagnosis: Diagnosis) -> str:
    assert diagnosis.failure
    return f"{diagnosis.incident.step} {diagnosis.failure.origin}"


def stream_changes(before: Plan, after: Plan) -> list[StreamChange]:
    changes = []
    for rank, lists in enumerate(zip(before.ranks, after.ranks, strict=True)):
        for transfers, actions in (("receives", RECEIVES), ("sends", SENDS)):
            old, new = (sorted({entry.stream for entry in ops if entry.op.action in actions}) for ops in lists)
            if old != new:
                changes.append(
                    StreamChange.model_validate({"rank": rank, "transfers": transfers, "before": old, "after": new})
                )
    return changes


def resume_point(holdings: Sequence[pb.Holdings]) -> pb.Order | None:
    """The part of an order that says where to go on from; None if ranks with a model have to start afresh."""
    if all(held.HasField("committed") for held in holdings):
        newest = max((held.committed for held in holdings), key=lambda commit: commit.step)
        # A step is finished once any rank has committed it. The others still hold its gradients.
        if all(held.committed.step + held.gradients >= newest.step for held in holdings):
            return pb.Order(commit=newest)
    if whole := set.intersection(*(set(held.snapshot_steps) for held in holdings)):
        return pb.Order(snapshot_step=max(whole))
    return None if any(held.built for held in holdings) else pb.Order()
