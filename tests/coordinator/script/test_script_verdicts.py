"""The rules for a script, on made-up reports."""

import pytest

from stageward_coordinator.script.verdicts import diagnose_script, slow_script
from stageward_proto import control_pb2 as pb
from tests.support.script_reports import CLOSED, Op, collective, done, rank, stack_in, transfer, verdict, view


def test_a_ring_of_sends_is_a_deadlock_only_if_all_of_it_is_proved():
    ring = [rank(transfer(Op.SEND, 1)), rank(transfer(Op.SEND, 2))]
    assert verdict(*ring, rank(transfer(Op.SEND, 0))) == ("deadlock", None)
    for unproved in (
        rank(transfer(Op.SEND, 0, waited=False)),
        rank(transfer(Op.SEND, 0), script={"may_act": True}),
        rank(transfer(Op.SEND, 0), silent_s=1),
        rank(transfer(Op.SEND, 0), for_s=0.5),
        rank(transfer(Op.SEND, 0), transfer(Op.RECEIVE, 1, waited=False)),
        rank(script={"watched": False, "detailed": False}),
    ):
        assert verdict(*ring, unproved) is None


def test_a_rank_that_waits_for_one_of_several_ops_is_stuck_only_if_all_are():
    members = {"pair": [0, 1], "far": [0, 2]}
    first, second = rank(collective(group="pair"), collective(group="far"), members=members), rank(transfer(Op.SEND, 0))
    assert verdict(first, second, rank()) is None
    assert verdict(first, second, rank(transfer(Op.SEND, 0))) == ("deadlock", None)


def test_a_broadcast_may_be_waiting_for_only_some_of_those_that_are_absent():
    others = rank(done(), transfer(Op.RECEIVE, 0)), rank(done())
    assert verdict(rank(collective("broadcast")), *others) is None
    assert verdict(rank(collective("all_reduce")), *others) == ("deadlock", None)


def test_an_op_that_a_gpu_has_only_queued_has_not_arrived():
    def entered(first, second, state):
        return rank(collective(group=first), collective(group=second, state=state, waited=False))

    assert verdict(entered("a", "b", Op.HELD), entered("b", "a", Op.HELD)) == ("deadlock", None)
    assert verdict(entered("a", "b", Op.HELD), entered("b", "a", Op.QUEUED)) is None
    assert verdict(entered("a", "b", Op.PENDING), entered("b", "a", Op.PENDING)) is None


def on_gpu(op, **facts):
    op.MergeFrom(Op(on_gpu=True, **facts))
    return op


def test_a_rank_whose_gpu_is_still_at_work_is_late_and_has_not_left():
    waiting, queued = rank(on_gpu(collective()), for_s=20), on_gpu(collective(state=Op.QUEUED))
    assert verdict(waiting, rank(queued, for_s=20, script={"has_left": True}), transfer_s=5) is None
    assert verdict(waiting, rank(done(), for_s=20, script={"has_left": True})) == ("rank_left", 1)
    incident = diagnose_script(view(waiting, rank(queued, for_s=20), compute_s=10)).incident
    assert (incident.kind, incident.rank, "its own GPU" in incident.summary) == ("stuck_compute", 1, True)


def test_an_op_on_a_gpu_that_its_partner_has_left_behind_is_no_stuck_transfer():
    assert verdict(rank(on_gpu(collective()), for_s=20), rank(done(5), for_s=20), transfer_s=5) is None


def test_a_host_that_may_be_computing_is_stuck_only_if_what_it_could_issue_would_queue_behind_its_wait():
    def computing(*ops, **script):
        return rank(*map(on_gpu, ops), script={"may_be_computing": True, **script})

    on_gloo, other = rank(collective(group="gloo")), rank(on_gpu(collective(group="b")))
    assert verdict(computing(collective(), keeps_to_one_stream=True), on_gloo) is None
    assert verdict(computing(collective()), other) is None
    assert verdict(computing(collective(), keeps_to_one_stream=True), other) == ("deadlock", None)
    assert verdict(computing(collective(), collective(group="b", state=Op.HELD)), other) == ("deadlock", None)
    assert verdict(computing(transfer(Op.RECEIVE, 1)), computing(transfer(Op.RECEIVE, 0))) == ("deadlock", None)
    assert verdict(computing(collective()), rank(done(), for_s=3, script={"has_left": True})) == ("rank_left", 1)


def test_a_batch_is_stuck_for_the_transfers_that_have_no_partner():
    def batch(*ops):
        return rank(*(on_gpu(op, in_batch=True) for op in ops))

    first = batch(transfer(Op.SEND, 1), transfer(Op.RECEIVE, 1))
    assert verdict(first, batch(transfer(Op.RECEIVE, 0))) is None
    received = Op(kind=Op.RECEIVE, peer=0, number=1, group="world")
    assert verdict(first, rank(received, transfer(Op.RECEIVE, 0, number=2))) == ("deadlock", None)


@pytest.mark.parametrize(
    "other", [collective(group="b"), collective("broadcast", group="a"), collective(group="a"), done()]
)
def test_no_verdict_rests_on_a_group_that_any_rank_does_not_know(other):
    ranks = rank(collective(group="a"), for_s=20), rank(other, for_s=20, result=None)
    assert verdict(*ranks, transfer_s=5, startup_s=5) is not None
    ranks[1][0].report.script.groups["a"].is_unknown = True
    assert verdict(*ranks, transfer_s=5, startup_s=5) is None


def test_groups_of_one_name_with_different_members_are_judged_apart():
    job = view(
        rank(collective(), members={"world": [0, 1]}), rank(), *[rank(collective(), members={"world": [2, 3]})] * 2
    )
    assert [[wait.on_rank for wait in job.waits(each)] for each in job.ranks] == [[1], [], [], []]


@pytest.mark.parametrize("odd", [collective("broadcast"), collective(size=32)])
def test_a_mismatch_blames_the_minority_and_waits_a_little_to_learn_who_that_is(odd):
    usual = rank(collective())
    assert verdict(usual, rank(odd), usual) == ("collective_mismatch", 1)
    assert verdict(usual, rank(odd), rank(done())) is None
    assert verdict(rank(collective(), for_s=4), rank(odd, for_s=4), rank(done())) == ("collective_mismatch", None)


def test_sizes_may_differ_where_the_collective_allows_it():
    assert verdict(rank(collective("all_to_all")), rank(collective("all_to_all", size=64))) is None


def test_the_rank_at_the_end_of_a_chain_is_blamed_once_others_have_waited_for_the_limit():
    def chain(waited_s, worked_s, **more):
        waiting = rank(transfer(Op.RECEIVE, 1), for_s=500), rank(transfer(Op.RECEIVE, 2), for_s=waited_s)
        return *waiting, rank(for_s=worked_s, **more)

    assert verdict(*chain(121, 121), compute_s=120) == ("stuck_compute", 2)
    assert verdict(*chain(20, 500), compute_s=120) is verdict(*chain(500, 20), compute_s=120) is None
    assert [incident.rank for incident in slow_script(view(*chain(20, 500)))] == [2]
    assert verdict(*chain(500, 500, script={"watched": False, "detailed": False}), compute_s=120) is None


@pytest.mark.parametrize("phase", ["evaluating", "saving a checkpoint", "compiling"])
def test_slow_phases_have_their_own_limits_and_none_while_they_move(phase):
    def after(seconds, **script):
        ranks = rank(collective(), for_s=seconds), rank(done(), for_s=seconds, phase=phase, script=script)
        return verdict(*ranks, compute_s=120, eval_s=600, checkpoint_s=600, startup_s=600)

    assert (after(500), after(700), after(5000, motionless_s=1)) == (None, ("stuck_compute", 1), None)


def test_preparing_data_before_the_first_step_has_the_limit_of_start_up_unless_only_compute_s_is_set():
    ranks = rank(collective(), for_s=200, result=None), rank(done(), for_s=200, result=None)
    assert verdict(*ranks, compute_s=100, startup_s=600) is None
    assert verdict(*ranks, compute_s=120) == verdict(*ranks, startup_s=100) == ("stuck_compute", 1)


def test_all_have_arrived_and_nothing_moves():
    assert verdict(*[rank(collective(), for_s=9)] * 2, transfer_s=10) is None
    diagnosis = diagnose_script(view(*[rank(collective(), for_s=11)] * 2, transfer_s=10))
    assert (diagnosis.incident.kind, diagnosis.ends) == ("stuck_transfer", (0, 1))
    assert "between nodes n0 and n1" in diagnosis.incident.summary


def test_ranks_that_have_only_lost_a_peer_share_a_stack_without_their_errors():
    def echo(port):
        failure = pb.Failure(summary=f"{CLOSED} {port}", traceback=f"backward\n{CLOSED} {port}")
        script = {"ended_s": 1, "stack": stack_in("backward")}
        return rank(collective(), script=script, link_error=failure.summary, failure=failure, exit_code=1)

    failure = pb.Failure(summary="KeyError", traceback="collate\nKeyError")
    raised = rank(done(), script={"ended_s": 2, "stack": stack_in("collate")}, failure=failure)
    incident = diagnose_script(view(echo(1), raised, echo(2))).incident
    assert incident.stack == "Rank 1:\ncollate\nKeyError\n\nRanks 0 and 2:\n" + '  File "train.py", line 1, in backward'
    shown = [(group.ranks, group.threads[0].name, group.note) for group in incident.stacks]
    assert shown == [([1], "Traceback", "KeyError"), ([0, 2], "Main thread", "")]


@pytest.mark.parametrize(("kind", "advice"), [(Op.SEND, "receive first"), (Op.RECEIVE, "send first")])
def test_ranks_in_a_cycle_are_told_to_do_first_what_none_of_them_does(kind, advice):
    finding = diagnose_script(view(rank(transfer(kind, 1)), rank(transfer(kind, 0)))).incident.finding
    assert f"Let some of these ranks {advice}," in finding.splitlines()[-1]


def test_the_first_cause_is_named_and_not_its_echoes():
    def echo(ended_s):
        failure = pb.Failure(summary=CLOSED)
        return rank(collective(), script={"ended_s": ended_s}, link_error=CLOSED, failure=failure, exit_code=1)

    assert verdict(echo(1), rank(done(), script={"ended_s": 0.1}, exit_code=-9)) == ("rank_died", 1)
    raised = rank(done(), script={"ended_s": 0}, failure=pb.Failure(summary="ValueError"))
    assert verdict(echo(1), raised) == ("workload_error", 1)
    assert verdict(echo(0.1), rank(done(), script={"ended_s": 1}, done=True)) == ("rank_left", 1)
    assert verdict(echo(1), rank(done())) is None
    assert verdict(echo(4), rank(done())) == ("workload_error", 0)
    assert verdict(echo(4), rank(done(), node_silent_s=4)) is None
    assert verdict(rank(script={"ended_s": 0.1}, exit_code=1), rank(script={"ended_s": 0.2}, exit_code=3))[1] == 1


def test_a_rank_may_finish_early_if_nobody_needs_it():
    finished = rank(done(), script={"ended_s": 100}, done=True)
    assert verdict(rank(for_s=5000), finished) is None
    assert verdict(rank(collective()), finished) == ("rank_left", 1)


def test_a_cycle_that_is_not_proved_is_a_stall_at_the_users_limit():
    def unproved(seconds):
        return [rank(transfer(Op.SEND, peer), for_s=seconds, script={"may_act": True}) for peer in (1, 0)]

    assert verdict(*unproved(100), compute_s=120) is None
    assert verdict(*unproved(121), compute_s=120) == ("unexplained_stall", None)
    assert "proves no deadlock" in next(slow_script(view(*unproved(11)))).summary
