"""Which streams a reroute moves, and where training goes on from."""

from dataclasses import replace

import pytest

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.topology import Topology
from stageward_coordinator.pipeline.reroutes import choose_reroute, describe_reordering
from stageward_coordinator.pipeline.resume import last_commit
from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.nodes.snapshots import Holding, newest_snapshot
from stageward_proto import control_pb2 as pb


def test_reroutes_escalate_from_the_culprits_receives_to_every_transfer_and_then_end():
    stuck = Diagnosis(Incident(kind="stuck_transfer", finding=""), receivers=(3,))
    plan, routings = lower(make_schedule("1f1b", 2, 4), Routing()), []
    while reroute := choose_reroute(stuck, plan, Topology(2, data_ranks=2)):
        routings.append(reroute.routing)
        plan = lower(plan.schedule, reroute.routing)
    assert routings == [Routing(frozenset({1})), Routing.of_policy("default", 2)]


def test_a_deadlock_on_the_default_stream_is_said_to_be_reordered_and_not_rerouted():
    deadlock = Diagnosis(Incident(kind="deadlock", finding=""), receivers=(0, 1))
    safe = lower(make_schedule("1f1b", 2, 4), Routing.of_policy("default", 2))
    first, second, *rest = safe.ranks[1]
    unsafe = replace(safe, ranks=(safe.ranks[0], (second, first, *rest)))
    assert choose_reroute(deadlock, unsafe, Topology(2)).outcome is None
    assert describe_reordering(unsafe, safe) == (
        f"Reordered the sends and receives of pipeline rank 1: {first.op} now comes before {second.op}."
    )


def test_a_reroute_names_only_the_ranks_whose_receives_move():
    deadlock = Diagnosis(Incident(kind="deadlock", finding=""), receivers=(0, 1))
    plan = lower(make_schedule("1f1b", 2, 4), Routing(receives=frozenset({0})))
    assert "the receives of rank 1 to" in choose_reroute(deadlock, plan, Topology(2)).outcome


def held(step=None, gradients=False):
    return pb.HeldState(committed=None if step is None else pb.Commit(step=step), gradients=gradients)


@pytest.mark.parametrize(
    ("states", "step"),
    [
        ([held(4, True), held(4)], 4),
        ([held(4, True), held(5)], 5),
        ([held(4), held(5)], None),
        ([held(9), held()], None),
    ],
    ids=["replay", "roll forward", "no gradients to roll forward with", "a new rank"],
)
def test_the_commit_to_go_on_from(states, step):
    assert last_commit(states) == (step and pb.Commit(step=step))


def holding(node, rank, step, attempt=1, is_copy=False):
    snapshot = pb.HeldSnapshot(rank=rank, id=pb.SnapshotId(step=step, attempt=attempt), is_copy=is_copy)
    return Holding(snapshot, node, f"{node}:1")


def test_a_snapshot_counts_only_if_every_ranks_part_of_the_same_attempt_is_somewhere():
    own = [holding("a", 0, 4), holding("a", 0, 8), holding("a", 0, 9, attempt=2)]
    assert newest_snapshot(own, lambda _: 2) is None
    whole = newest_snapshot([*own, holding("a", 1, 4, is_copy=True), holding("a", 1, 9, is_copy=True)], lambda _: 2)
    assert (whole.id.step, whole.sources(["a", "spare"])) == (4, {1: "a:1"})
