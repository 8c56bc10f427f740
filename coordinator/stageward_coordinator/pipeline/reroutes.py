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
    outcome: str | None
    """None if no receive moves, so that only the new plan shows what is done."""


def choose_reroute(diagnosis: Diagnosis, plan: Plan, topology: Topology) -> Reroute | None:
    """Move the culprits' receives first, and the next time every transfer. After that, no reroute can help."""
    before = Routing.of_plan(plan)
    after = before.with_receives(map(topology.pipeline, diagnosis.receivers))
    if after != before:
        moved = {rank for rank in diagnosis.receivers if topology.pipeline(rank) not in before.receives}
        return Reroute(after, f"Rerouted the receives of {name_ranks(sorted(moved))} to the default stream.")
    if diagnosis.incident.kind == "deadlock":  # Lowering again cures a deadlock on any streams.
        return Reroute(after, None)
    everything = Routing.of_policy("default", len(plan.ranks))
    if before != everything:
        return Reroute(everything, "Rerouted every transfer to the default stream.")
    return None


def describe_reordering(before: Plan, after: Plan) -> str:
    """Say whose transfers have a new order, with the first difference as an example."""
    differences = {}
    for rank, (old_entries, new_entries) in enumerate(zip(before.ranks, after.ranks, strict=True)):
        for old, new in zip(old_entries, new_entries, strict=False):
            if old.op != new.op:
                differences[rank] = f"{new.op} now comes before {old.op}"
                break
    if not differences:
        return "Made the plan again, with new waits between its ops."
    example = differences[min(differences)]
    return f"Reordered the sends and receives of pipeline {name_ranks(list(differences))}: {example}."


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
