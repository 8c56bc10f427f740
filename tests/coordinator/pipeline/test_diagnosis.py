"""Decisions from reports alone: no process, socket or sleep."""

import pytest

from stageward.files import read_plan
from stageward.job import Job
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.plans.ops import parse_op
from stageward.plans.plan import Entry, Plan
from stageward_coordinator.diagnosis.job_view import JobView, Observation, PlanIndex, RankView
from stageward_coordinator.diagnosis.verdicts import diagnose
from stageward_coordinator.pipeline.remedies import decide, resume_point
from stageward_proto import control_pb2 as pb
from tests.support.harness import PLANS

JOB = Job.parse({"steps": 9, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 2}})
SAFE = lower(make_schedule("1f1b", 2, 4), Routing())
UNSAFE = read_plan(PLANS / "deadlock-1f1b-both-send-first-on-one-stream.json")


def rank(*streams, age_s=0.0, node_silent_s=0.0, silent_s=0.0, size=0, exit_code=None, **report):
    """Each stream is "name started finished"."""
    positions = [
        pb.Position(**dict(zip(("stream", "started", "finished"), s.split(), strict=False)), age_s=age_s, bytes=size)
        for s in streams
    ]
    usual = {
        "attempt": 2,
        "kind": pb.Order.TRAIN,
        "phase": "training",
        "step": 3,
        "round": 3,
        "phase_s": age_s,
        "steady_s": 999,
    }
    usual["result"] = pb.StepResult(seconds=0.05)
    state = pb.ProcessState(
        report=pb.Report(streams=positions, **usual | report), silent_s=silent_s, exit_code=exit_code
    )
    return state, node_silent_s


def culprit(*ranks, plan=SAFE, **more):
    diagnosis = diagnosis_of(*ranks, plan=plan, **more)
    return diagnosis and (diagnosis.incident.kind, diagnosis.incident.rank)


def diagnosis_of(*ranks, plan=SAFE, **more):
    views = [RankView(n, Observation(f"n{n}", *seen), (2, pb.Order.TRAIN)) for n, seen in enumerate(ranks)]
    return diagnose(JobView(JOB, views, PlanIndex(plan, safe=plan is SAFE), **more))


SENDING, RECEIVING = ("default 0F1 0F1", "send 0SEND_F0"), ("recv 1RECV_F0",)


def test_a_transfer_with_both_ends_started_blames_the_receiver_once_both_have_waited():
    assert culprit(rank(*SENDING, age_s=2), rank(*RECEIVING, age_s=2)) == ("stuck_transfer", 1)
    assert culprit(rank(*SENDING, age_s=0.5), rank(*RECEIVING, age_s=60)) is None


@pytest.mark.parametrize(
    "sender",
    [
        rank("default 0F0", age_s=60),
        rank("default 0F1 0F0", "send 0SEND_F0", age_s=60),
        rank(*SENDING, age_s=60, silent_s=5),
        rank(*SENDING, age_s=60, steady_s=0.3),
        rank(*SENDING, age_s=9, node_silent_s=5),
        rank(age_s=60, round=2, phase="updating weights"),
        rank(*SENDING, age_s=60, attempt=1),
    ],
    ids=["not sent", "computing", "holds the GIL", "just woke", "agent paused", "a step behind", "last attempt"],
)
def test_a_transfer_is_not_stuck_while_there_is_an_innocent_explanation(sender):
    assert culprit(sender, rank(*RECEIVING, age_s=60)) is None


def test_a_deadline_follows_the_size_and_what_the_job_has_shown():
    def is_stuck(age_s, step_s):
        seen = {"age_s": age_s, "size": 100 << 20, "result": step_s and pb.StepResult(seconds=step_s)}
        return bool(culprit(rank(*SENDING, **seen), rank(*RECEIVING, **seen)))

    assert [is_stuck(4, 0.05), is_stuck(7, 0.05), is_stuck(30, 20), is_stuck(45, 20), is_stuck(90, None)] == [
        0,
        1,
        0,
        1,
        0,
    ]


def test_only_the_rank_that_works_is_blamed_and_only_at_its_limit():
    assert culprit(rank("default 0F0", age_s=119), rank(*RECEIVING, age_s=999)) is None
    incident = diagnosis_of(rank("default 0F0", age_s=121), rank(*RECEIVING, age_s=999)).incident
    assert (incident.kind, incident.rank, incident.ops) == ("stuck_compute", 0, ["0F0"])
    assert [(wait.rank, wait.op, wait.on_op) for wait in incident.waits] == [(1, "1RECV_F0", "0SEND_F0")]


@pytest.mark.parametrize("report", [{"result": None}, {"phase": "evaluating"}, {"phase": "saving a checkpoint"}])
def test_the_first_step_evaluation_and_saving_have_limits_of_their_own(report):
    assert culprit(rank(age_s=599, **report), rank(*RECEIVING, age_s=599)) is None
    assert culprit(rank(age_s=601, **report), rank(*RECEIVING, age_s=601)) == ("stuck_compute", 0)


def test_a_cycle_is_real_only_if_its_ranks_stood_still_at_the_same_time():
    ends = ("default 0F1 0F1", "side 0SEND_F1 0SEND_F0"), ("default 1B0 1B0", "side 1SEND_B0 1RECV_F0")
    assert culprit(rank(*ends[0], age_s=0.4), rank(*ends[1], age_s=0.4), plan=UNSAFE) == ("deadlock", None)
    assert culprit(rank(*ends[0], age_s=0.4, silent_s=0.5), rank(*ends[1], age_s=0.4), plan=UNSAFE) is None
    assert culprit(rank(*ends[0], age_s=9), rank(*ends[1], age_s=9, round=4), plan=UNSAFE) != ("deadlock", None)


def test_a_stall_while_connecting_names_the_link():
    meeting = pb.Meeting(group="link", purpose="connecting the link from rank 0 to rank 1", members=[0, 1], number=1)

    def connecting(age_s):
        meeting.age_s = age_s
        return rank(age_s=age_s, phase="connecting", meeting=meeting, joined={"link": 1})

    assert culprit(connecting(599), connecting(599)) is None
    assert (
        "connecting the link from rank 0 to rank 1"
        in diagnosis_of(connecting(601), connecting(601)).incident.explanation
    )


def test_a_node_is_lost_only_if_nothing_shows_progress():
    silent = rank(*SENDING, node_silent_s=11)
    assert culprit(silent, rank(*RECEIVING, age_s=11)) == ("node_lost", 0)
    assert culprit(silent, rank(*RECEIVING, age_s=0.1)) is None
    assert culprit(silent, rank("default 1F0", age_s=30)) is None
    assert culprit(silent, silent, output_still_s=0.2) is None
    assert culprit(rank(*SENDING, node_silent_s=9), rank(*RECEIVING, age_s=9, link_error="reset")) is None


def test_a_report_from_the_last_attempt_is_ignored():
    failure = pb.Failure(summary="late")
    assert culprit(rank(failure=failure, attempt=1), rank()) is None
    assert culprit(rank(failure=failure), rank()) == ("workload_error", 0)


def test_cures_escalate_from_the_culprits_receives_to_every_transfer_to_a_restart():
    stuck = diagnosis_of(rank(*SENDING, age_s=2), rank(*RECEIVING, age_s=2))
    plan, routings = SAFE, []
    while (decision := decide(stuck, JOB, plan, len(routings), [])).action == "reroute":
        routings.append(decision.routing)
        plan = lower(plan.schedule, decision.routing)
    assert (routings, decision.action) == ([Routing(frozenset({1})), Routing.of_policy("default", 2)], "restart")
    assert decide(stuck, JOB, SAFE, JOB.max_recoveries, []).action == "fail"


def held(step=None, gradients=False, snapshots=()):
    committed = None if step is None else pb.Commit(step=step)
    return pb.Holdings(committed=committed, gradients=gradients, snapshot_steps=snapshots, built=step is not None)


@pytest.mark.parametrize(
    ("holdings", "expected"),
    [
        ([held(4, True), held(4)], pb.Order(commit=pb.Commit(step=4))),
        ([held(4, True), held(5)], pb.Order(commit=pb.Commit(step=5))),
        ([held(9, snapshots=[4, 8]), held(snapshots=[4])], pb.Order(snapshot_step=4)),
        ([held(9, snapshots=[4, 8]), held()], None),
        ([held(), held()], pb.Order()),
    ],
    ids=["replay", "roll forward", "the snapshot that is whole", "start afresh", "first start"],
)
def test_where_to_go_on_from(holdings, expected):
    assert resume_point(holdings) == expected


def test_a_rank_that_idled_while_the_job_waited_for_a_spare_is_not_overdue():
    assert culprit(rank(age_s=9999, phase="idle", attempt=1, kind=pb.Order.MUSTER, done=True), rank()) is None


def issuing(*streams, **seen):
    """A rank on a GPU, whose host is still in the compute op that the first stream names."""
    state, node_silent_s = rank(*streams, **seen)
    state.report.streams[0].issuing = True
    return state, node_silent_s


def test_a_host_that_is_blocked_in_the_driver_does_not_hide_the_transfer_that_blocks_it():
    sender = "default 0F1 0F0", "send 0SEND_F0"
    assert culprit(issuing(*sender, age_s=2), rank(*RECEIVING, age_s=2)) == ("stuck_transfer", 1)
    assert culprit(issuing(*sender, age_s=0.3), rank(*RECEIVING, age_s=2)) is None


def test_a_host_that_may_be_waiting_in_the_driver_for_a_hung_peer_is_not_blamed_for_it():
    waiting = "default 0F1 0F0", "recv 0RECV_B0"
    assert culprit(issuing(*waiting, age_s=125), issuing("default 1F0", age_s=121)) == ("stuck_compute", 1)
    assert culprit(issuing(*waiting, age_s=999), rank("default 1F0", age_s=100)) is None
    summing = issuing("default 0B3 0B2", age_s=999, collective_running=True)
    assert culprit(summing, rank("default 1F0", age_s=100)) is None
    assert culprit(issuing(*waiting, age_s=241), rank(*RECEIVING, age_s=241)) == ("stuck_compute", 0)


def test_its_op_is_timed_from_the_end_of_such_a_wait():
    state, silent_s = issuing("default 0F1 0F0", "recv 0RECV_B0 0RECV_B0", age_s=999)
    state.report.streams[1].age_s = 0.1
    assert culprit((state, silent_s), rank("default 1F0", age_s=1)) is None


def test_a_cycle_through_a_blocked_launch_is_a_deadlock():
    first = ["0F0", "0RECV_B0", "0F1", "0SEND_F0", "0SEND_F1", "0B0", "0RECV_B1", "0B1"]
    entries = (Entry(parse_op(op), "recv" if "RECV" in op else "default") for op in first)
    plan = Plan((tuple(entries), lower(make_schedule("1f1b", 2, 2), Routing()).ranks[1]))
    blocked = "default 0F1 0F0", "recv 0RECV_B0"
    assert culprit(issuing(*blocked, age_s=6), rank(*RECEIVING, age_s=6), plan=plan) == ("deadlock", None)
    assert culprit(issuing(*blocked, age_s=3), rank(*RECEIVING, age_s=6), plan=plan) is None
    assert culprit(rank(*blocked, age_s=6), rank(*RECEIVING, age_s=6), plan=plan) is None


def test_a_member_that_has_just_finished_the_job_does_not_make_its_peers_last_report_a_hang():
    def waiting(age_s):
        meeting = pb.Meeting(group="all", purpose="the commit", number=7, age_s=age_s)
        return rank(age_s=age_s, phase="committing", meeting=meeting, joined={"all": 7})

    finished = {"phase": "idle", "done": True, "joined": {"all": 9}}
    assert culprit(waiting(2), rank(age_s=0.01, **finished)) is None
    assert culprit(waiting(4), rank(age_s=2, **finished)) == ("stuck_transfer", 0)
