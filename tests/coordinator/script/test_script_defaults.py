"""What ends a script, on made-up reports: proof, its own time-out, or its user's limit. All else is an alert."""

import pytest

from stageward.spec.script_job import ScriptJob, ScriptTimeouts
from stageward_coordinator.script.verdicts import WatchOnlyView, diagnose_script, slow_script
from stageward_coordinator.submission import JobSpec
from stageward_coordinator.watchdog.diagnosis import links
from stageward_proto import control_pb2 as pb
from tests.support import reports
from tests.support.script_reports import Op, collective, done, rank, stack_in, transfer, verdict, view

TIMED_OUT = "RuntimeError: gloo: Timed out waiting 60000ms for recv operation to complete"
HOURS = {"timeout_s": 10800}
DOWN = pb.PeerState(up=False, for_s=5000)


def waiting(seconds, script=HOURS):
    return rank(collective(), for_s=seconds, script={"stack": stack_in("waiting")} | script)


def late(seconds, script=(), **more):
    return rank(done(), for_s=seconds, script={"stack": stack_in("late")} | HOURS | dict(script), **more)


def suspended(seconds):
    observed = late(0, {"blocked_s": seconds}, silent_s=seconds)
    observed[0].stopped_s = seconds
    return observed


def unproved(seconds):
    return [
        rank(transfer(Op.SEND, peer), for_s=seconds, script={"may_act": True, "stack": stack_in("send")})
        for peer in (1, 0)
    ]


def timed_out(*ops, error=TIMED_OUT):
    script = {"ended_s": 4, "waiting_s": 60, "timeout_s": 60, "aborted": not error}
    return rank(*ops, script=script, link_error=error, exit_code=1 if error else -6)


SUSPICIONS = {
    "late": (lambda s: [waiting(s), late(s)], "compute_s", "stuck_compute"),
    "late at the start": (lambda s: [waiting(s), late(s, result=None)], "startup_s", "stuck_compute"),
    "evaluating": (lambda s: [waiting(s), late(s, phase="evaluating")], "eval_s", "stuck_compute"),
    "saving": (lambda s: [waiting(s), late(s, phase="saving a checkpoint")], "checkpoint_s", "stuck_compute"),
    "GIL held": (lambda s: [late(0, {"blocked_s": s}, silent_s=s)], "compute_s", "stuck_compute"),
    "suspended": (lambda s: [waiting(s), suspended(s)], "frozen_s", "rank_frozen"),
    "transfer": (lambda s: [waiting(s), waiting(s)], "transfer_s", "stuck_transfer"),
    "all pause": (lambda s: [late(s), late(s)], "compute_s", "unexplained_stall"),
    "unproved cycle": (unproved, "compute_s", "unexplained_stall"),
    "silent agent": (lambda s: [waiting(s), late(1, node_silent_s=s)], "node_s", "node_lost"),
}


def reviewed(job, links_found=()):
    job.links = dict(links_found)
    diagnosis = links.review(job, diagnose_script(job)).diagnosis
    return diagnosis and diagnosis.incident.kind


def watching(*ranks, **timeouts):
    return WatchOnlyView(reports.views(ranks), ScriptTimeouts(**timeouts))


@pytest.mark.parametrize("case", SUSPICIONS)
def test_what_is_no_proof_is_an_alert_that_names_the_flag_which_makes_it_act(case):
    ranks, key, kind = SUSPICIONS[case]
    assert list(slow_script(view(*ranks(1)))) == []
    (alert,) = slow_script(view(*ranks(11)))
    assert (f"--set timeouts.{key}=SECONDS" in alert.summary, bool(alert.stack)) == (True, True)
    assert reviewed(view(*ranks(10_000))) is None
    assert (reviewed(view(*ranks(119), **{key: 120})), reviewed(view(*ranks(121), **{key: 120}))) == (None, kind)


@pytest.mark.parametrize("case", SUSPICIONS)
def test_under_watch_only_neither_a_limit_nor_a_time_out_acts(case):
    ranks, key, _ = SUSPICIONS[case]
    job = watching(*ranks(20_000), **{key: 5})
    (alert,) = slow_script(job)
    assert (reviewed(job), "--watch-only" in alert.summary, list(job.noted_incidents())) == (None, True, [])


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("deadlock", [rank(transfer(Op.SEND, 1)), rank(transfer(Op.SEND, 0))]),
        ("collective_mismatch", [rank(collective()), rank(collective(size=32))]),
        ("rank_left", [rank(collective()), rank(done(), script={"ended_s": 9}, done=True)]),
    ],
)
def test_under_watch_only_a_proved_hang_is_only_recorded_and_a_crash_still_counts(kind, ranks):
    (incident,) = watching(*ranks).noted_incidents()
    assert (incident.kind, incident.action, reviewed(watching(*ranks))) == (kind, "none", None)
    assert reviewed(watching(*ranks, rank(script={"ended_s": 0}, exit_code=-9))) == "rank_died"


def test_work_that_moves_gets_an_alert_too():
    (alert,) = slow_script(view(waiting(11), late(11, {"motionless_s": 0}, phase="evaluating")))
    assert (
        alert.rank,
        "10800 s" in alert.summary,
        [group.threads[0].frames[0].function for group in alert.stacks],
    ) == (1, True, ["late", "waiting"])


def test_a_functions_name_can_only_lengthen_a_limit():
    ranks = waiting(50), late(50, {"sure_phase": "training"}, phase="evaluating")
    assert verdict(*ranks, eval_s=5) is verdict(*ranks, eval_s=5, compute_s=60) is None
    assert verdict(*ranks, compute_s=5) is verdict(*ranks, eval_s=60, compute_s=5) is None
    assert verdict(*ranks, eval_s=40, compute_s=5) == ("stuck_compute", 1)


def test_a_suspended_rank_is_not_at_work():
    assert verdict(waiting(50), suspended(50), compute_s=5) is None


def test_a_link_that_is_down_is_waited_for_until_the_time_out():
    down = {("n0", "n1"): DOWN, ("n1", "n0"): DOWN}
    assert reviewed(view(waiting(5000), waiting(5000)), down) is None
    job = view(timed_out(collective()), timed_out(collective()))
    job.links = down
    assert links.review(job, diagnose_script(job)).diagnosis.bad_node.unreachable == ("n0",)


def test_a_node_is_gone_only_if_its_port_is_closed_or_nobody_is_left_to_time_out_on_it():
    def silent(seconds):
        return late(1, node_silent_s=seconds, detached=True)

    assert reviewed(view(waiting(5000), silent(5000)), {("n0", "n1"): DOWN}) is None
    refused = pb.PeerState(refused=True, for_s=11)
    assert reviewed(watching(late(11), silent(11)), {("n0", "n1"): refused}) == "node_lost"
    assert (reviewed(view(silent(5000))), reviewed(view(silent(11_000)))) == (None, "node_lost")
    assert reviewed(view(silent(11_000)), {("spare", "n0"): pb.PeerState(up=True)}) is None


@pytest.mark.parametrize(
    "waiter",
    [timed_out(collective()), timed_out(collective(), error=""), waiting(76, {"timeout_s": 60})],
    ids=["gloo raises", "NCCL aborts", "torch does nothing"],
)
def test_at_the_time_out_the_culprit_is_named_and_not_the_rank_that_waited(waiter):
    assert verdict(waiter, late(64)) == ("stuck_compute", 1)
    assert verdict(waiter, suspended(64)) == ("rank_frozen", 1)
    assert verdict(waiter, late(1, node_silent_s=64)) == ("node_lost", 1)
    assert verdict(waiter, waiting(59)) == ("stuck_transfer", 0)


def test_a_wait_whose_bytes_move_or_whose_time_out_is_not_known_is_left_to_torch():
    assert verdict(waiting(9999, {"timeout_s": 0}), late(9999)) is None
    assert verdict(rank(collective(), for_s=99, script={"timeout_s": 60}, quiet_s=1), late(99)) is None


def test_a_limit_at_the_value_of_an_earlier_default_stays_set_in_the_store():
    job = ScriptJob.parse({"script": {"command": "a.py"}, "timeouts": {"compute_s": 120, "transfer_s": 10}})
    stored = JobSpec.model_validate_json(JobSpec(job=job).model_dump_json()).job
    assert stored.timeouts.model_dump(exclude_none=True) == {"compute_s": 120, "transfer_s": 10}


def test_a_script_job_of_the_last_release_opens_with_the_limits_that_it_ran_under():
    limits = {"startup_s": 600, "compute_s": 120, "eval_s": 600, "checkpoint_s": 600, "node_s": 10, "transfer_s": 10}
    job = JobSpec.model_validate({"job": {"script": {"command": ["a.py"]}, "timeouts": limits}}).job
    assert (job.timeouts.model_dump(exclude_none=True), job.script.watch_only) == (limits, False)
