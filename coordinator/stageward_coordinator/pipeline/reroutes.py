"""Decides which transfers to move to the default stream after a hang. It does no I/O."""

from typing import NamedTuple

from stageward.plans.lowering import Routing
from stageward.plans.ops import RECEIVES, SENDS
from stageward.plans.plan import Plan
from stageward.topology import Topology, name_ranks
from stageward_coordinator.records import StreamChange
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis


class Reroute(NamedTuple):
    """The streams to lower the plan with next, and the sentence that tells the user so."""

    routing: Routing
    outcome: str


def choose_reroute(diagnosis: Diagnosis, plan: Plan, topology: Topology) -> Reroute | None:
    """First the culprits' receives move, and then every transfer. After that, no reroute can help."""
    before = Routing.of_plan(plan)
    after = before.with_receives(map(topology.pipeline, diagnosis.receivers))
    if after != before or diagnosis.incident.kind == "deadlock":  # Lowering again cures a deadlock on any streams.
        whose = name_ranks(sorted(set(diagnosis.receivers)))
        return Reroute(after, f"Rerouted the receives of {whose} to the default stream.")
    if before != (everything := Routing.of_policy("default", len(plan.ranks))):
        return Reroute(everything, "Rerouted every transfer to the default stream.")
    return None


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
