"""Which streams a reroute moves, and where training goes on from."""

import pytest

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.topology import Topology
from stageward_coordinator.diagnosis.verdicts import Diagnosis
from stageward_coordinator.pipeline.reroutes import choose_reroute
from stageward_coordinator.pipeline.resume import resume_point
from stageward_coordinator.records import Incident
from stageward_proto import control_pb2 as pb


def test_reroutes_escalate_from_the_culprits_receives_to_every_transfer_and_then_end():
    stuck = Diagnosis(Incident(kind="stuck_transfer", finding=""), receivers=(3,))
    plan, routings = lower(make_schedule("1f1b", 2, 4), Routing()), []
    while reroute := choose_reroute(stuck, plan, Topology(2, data_ranks=2)):
        routings.append(reroute.routing)
        plan = lower(plan.schedule, reroute.routing)
    assert routings == [Routing(frozenset({1})), Routing.of_policy("default", 2)]


def held(step=None, gradients=False, snapshots=()):
    committed = None if step is None else pb.Commit(step=step)
    return pb.HeldState(committed=committed, gradients=gradients, snapshot_steps=snapshots, built=step is not None)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([held(4, True), held(4)], pb.Order(commit=pb.Commit(step=4))),
        ([held(4, True), held(5)], pb.Order(commit=pb.Commit(step=5))),
        ([held(9, snapshots=[4, 8]), held(snapshots=[4])], pb.Order(snapshot_step=4)),
        ([held(9, snapshots=[4, 8]), held()], None),
        ([held(), held()], pb.Order()),
    ],
    ids=["replay", "roll forward", "the snapshot that is whole", "start afresh", "first start"],
)
def test_where_to_go_on_from(states, expected):
    assert resume_point(states) == expected
