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
    """Move the culprits' receives first, and the next time every transfer. After that, no reroute can help."""
    before = Routing.of_plan(plan)
    after = before.with_receives(map(topology.pipeline, diagnosis.receivers))
    if after != before or diagnosis.incident.kind == "deadlock":  # Lowering again cures a deadlock on any streams.
        whose = name_ranks(sorted(set(diagnosis.receivers)))
        return Reroute(after, f"Rerouted the receives of {whose} to the default stream.")
    everything = Routing.of_policy("default", len(plan.ranks))
    if before != everything:
        return Reroute(everything, "Rerouted every transfer to the default stream.")
    return None


def stream_changes(before: Plan, after: Plan) -> list[StreamChange]:
    """List the ranks whose receives or sends run on other streams after a reroute."""
    changes = []
    for rank in range(len(before.ranks)):
        for transfers, actions in (("receives", RECEIVES), ("sends", SENDS)):
            old = sorted({entry.stream for entry in before.ranks[rank] if entry.op.action in actions})
            new = sorted({entry.stream for entry in after.ranks[rank] if entry.op.action in actions})
            if old != new:
                change = {"rank": rank, "transfers": transfers, "before": old, "after": new}
                changes.append(StreamChange.model_validate(change))
    return changes
