"""The verdicts that need the plan, on made-up reports."""

import pytest

from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.lowering import Routing, lower
from stageward.plans.ops import parse_op
from stageward.plans.plan import Entry, Plan
from stageward.spec.files import read_plan
from stageward.spec.job import Job
from stageward_coordinator.pipeline.verdicts import diagnose_pipeline
from stageward_coordinator.pipeline.view import PipelineView, PlanIndex
from stageward_proto import control_pb2 as pb
from tests.support.harness import PLANS
from tests.support.reports import rank, views

JOB = Job.parse({"steps": 9, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 2}})
SAFE = lower(make_schedule("1f1b", 2, 4), Routing())
UNSAFE = read_plan(PLANS / "deadlock-1f1b-both-send-first-on-one-stream.json")


def culprit(*ranks, plan=SAFE):
    diagnosis = diagnosis_of(*ranks, plan=plan)
    return diagnosis and (diagnosis.incident.kind, diagnosis.incident.rank)


def diagnosis_of(*ranks, plan=SAFE):
    return diagnose_pipeline(PipelineView(views(ranks), JOB, PlanIndex(plan, safe=plan is SAFE)))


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
        rank(*SENDING, age_s=4, steady_s=0.3),
        rank(*SENDING, age_s=9, node_silent_s=5),
        rank(age_s=60, round=2, phase="updating weights"),
        rank("send 0SEND_F3 0SEND_F3", age_s=60, round=2, waiting_in=pb.CollectiveWait(group="all", number=2)),
        rank(*SENDING, age_s=60, attempt=1),
    ],
    ids=[
        "not sent",
        "computing",
        "holds the GIL",
        "just woke",
        "agent paused",
        "a step behind",
        "in the last commit",
        "last attempt",
    ],
)
def test_a_transfer_is_not_stuck_while_there_is_an_innocent_explanation(sender):
    assert culprit(sender, rank(*RECEIVING, age_s=60)) is None


def test_a_thread_that_keeps_taking_the_gil_only_delays_the_verdict():
    assert culprit(rank(*SENDING, age_s=6), rank(*RECEIVING, age_s=6, steady_s=0.1)) == ("stuck_transfer", 1)


def test_a_broken_link_on_a_side_stream_does_not_hide_hung_compute():
    hung = rank("default 0F0", "recv 0RECV_B0", age_s=121, link_error="reset")
    assert culprit(hung, rank(phase="idle", done=True)) == ("stuck_compute", 0)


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
    assert (incident.stage, incident.microbatch, incident.stream) == (0, 0, "default")
    assert [(wait.rank, wait.op, wait.on_op) for wait in incident.waits] == [(1, "1RECV_F0", "0SEND_F0")]


BOTH_SENDING = ("default 0F1 0F1", "side 0SEND_F1 0SEND_F0"), ("default 1B0 1B0", "side 1SEND_B0 1RECV_F0")


def test_a_cycle_is_real_only_if_its_ranks_stood_still_at_the_same_time():
    assert culprit(rank(*BOTH_SENDING[0], age_s=0.4), rank(*BOTH_SENDING[1], age_s=0.4), plan=UNSAFE) == (
        "deadlock",
        None,
    )
    assert (
        culprit(rank(*BOTH_SENDING[0], age_s=0.4, silent_s=0.5), rank(*BOTH_SENDING[1], age_s=0.4), plan=UNSAFE) is None
    )


@pytest.mark.parametrize("rounds", [(3, 4), (4, 3)])
def test_ranks_in_different_steps_make_no_cycle(rounds):
    """The same positions in one step are a deadlock. They are too young to be a stuck transfer."""
    assert culprit(*(rank(*end, age_s=0.4, round=3) for end in BOTH_SENDING), plan=UNSAFE) == ("deadlock", None)
    assert (
        culprit(*(rank(*end, age_s=0.4, round=n) for end, n in zip(BOTH_SENDING, rounds, strict=True)), plan=UNSAFE)
        is None
    )


def issuing(*streams, **seen):
    """A rank on a GPU, whose host is still in the compute op that the first stream names."""
    observed = rank(*streams, **seen)
    observed[0].report.streams[0].issuing = True
    return observed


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
    observed = issuing("default 0F1 0F0", "recv 0RECV_B0 0RECV_B0", age_s=999)
    observed[0].report.streams[1].age_s = 0.1
    assert culprit(observed, rank("default 1F0", age_s=1)) is None


def test_a_cycle_through_a_blocked_launch_is_a_deadlock():
    first = ["0F0", "0RECV_B0", "0F1", "0SEND_F0", "0SEND_F1", "0B0", "0RECV_B1", "0B1"]
    entries = (Entry(parse_op(op), "recv" if "RECV" in op else "default") for op in first)
    plan = Plan((tuple(entries), lower(make_schedule("1f1b", 2, 2), Routing()).ranks[1]))
    blocked = "default 0F1 0F0", "recv 0RECV_B0"
    assert culprit(issuing(*blocked, age_s=6), rank(*RECEIVING, age_s=6), plan=plan) == ("deadlock", None)
    assert culprit(issuing(*blocked, age_s=3), rank(*RECEIVING, age_s=6), plan=plan) is None
    assert culprit(rank(*blocked, age_s=6), rank(*RECEIVING, age_s=6), plan=plan) is None


@pytest.mark.parametrize(("stream", "soonest_s"), [("recv", 0.6), ("default", 1.4)])
def test_a_receive_that_can_be_rerouted_is_blamed_sooner(stream, soonest_s):
    plan = SAFE if stream == "recv" else lower(SAFE.schedule, Routing().with_receives([1]))

    def after(seconds):
        return culprit(rank(*SENDING, age_s=seconds), rank(f"{stream} 1RECV_F0", age_s=seconds), plan=plan)

    assert (after(soonest_s - 0.2), after(soonest_s)) == (None, ("stuck_transfer", 1))


def test_in_a_large_cluster_an_older_report_counts_but_only_for_the_time_that_it_covers():
    receiver = rank(*RECEIVING, age_s=60, node_silent_s=1.5, slack_s=0.8)
    assert culprit(rank(*SENDING, age_s=1.5), receiver) is None
    assert culprit(rank(*SENDING, age_s=2.5), receiver) == ("stuck_transfer", 1)
