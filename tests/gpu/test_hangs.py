"""What goes wrong only on a GPU: a blocked driver, NCCL's errors, and the garbage that an abort leaves."""

import json

import pytest

from tests.gpu.traces import workload
from tests.simulated_gpu.findings import SIMULATED
from tests.support.harness import PLANS, assert_same_bits, model
from tests.support.processes import stageward

on_the_simulated_gpu = pytest.mark.skipif(not SIMULATED, reason="a real GPU cannot be told to do this")
LOCKING = {"SIM_DRIVER_LOCK": "1"}


def stuck_receive(rank, step):
    return [{"kind": "side_stream_recv", "rank": rank, "step": step}]


def test_a_real_deadlock_is_aborted_and_rerouted(jobs):
    """NCCL buffers small sends, so only large ones deadlock."""
    plan = {"plan": str(PLANS / "deadlock-1f1b-both-send-first-on-one-stream.json"), "allow_unsafe": True}
    result = jobs.run(jobs.scripted(message_mb=64), pipeline=plan)
    assert result.culprits == [("deadlock", None, "reroute")]
    assert_same_bits(result.weights, jobs.run(jobs.scripted()).weights)


def test_a_killed_rank_is_replaced(jobs):
    result = jobs.run(jobs.scripted({"at": "transfer", "do": "kill", "rank": 0, "step": 3}, message_mb=16))
    assert result.culprits == [("rank_died", 0, "restart")]
    assert_same_bits(result.weights, jobs.run(jobs.scripted()).weights)


@pytest.mark.parametrize(
    ("source", "ranks", "faults", "env"),
    [
        (model("Mlp"), 4, stuck_receive(2, 1), {}),
        (model("Mlp"), 2, stuck_receive(0, 4), {"SIM_DEPTH": "20"}),
        (workload("NewKernel"), 2, stuck_receive(1, 3), {}),
        pytest.param(model("Mlp"), 2, stuck_receive(1, 1), {"SIM_STREAM_WRITES": "0"}, marks=pytest.mark.full),
    ],
    ids=[
        "first launches on the receiver",
        "a full launch queue",
        "a first launch in the sender's compute",
        "counters that are copied",
    ],
)
def test_a_hung_receive_is_named_and_rerouted_while_the_driver_is_blocked(jobs, source, ranks, faults, env):
    options = {"pipeline": {"layers_per_stage": [2 // ranks if "Kernel" in source["python"] else 8 // ranks] * ranks}}
    result = jobs.run(source, ranks, faults=faults, env=LOCKING | env, **options)
    assert result.culprits == [("stuck_transfer", faults[0]["rank"], "reroute")]
    assert "Replaced" not in result.incidents[0]["explanation"]
    jobs.clean_up()
    assert_same_bits(result.weights, jobs.run(source, ranks, **options).weights)


def test_a_kernel_that_hangs_in_the_update_is_named_though_the_host_has_gone_on(jobs, tmp_path):
    result = jobs.run(workload("HungUpdate", marker=str(tmp_path / "hung")), timeouts={"compute_s": 2})
    assert (result.culprits, result.record["state"]) == ([("stuck_compute", 0, "restart")], "succeeded")


def test_a_rank_that_waits_in_the_driver_for_a_slow_replica_is_not_restarted(jobs):
    options = {"data_parallel": {"ranks": 2, "bucket_mb": 0.0001}, "timeouts": {"compute_s": 3}}
    result = jobs.run(workload("SlowReplica"), 1, steps=4, env=LOCKING, **options)
    assert (result.incidents, result.record["state"]) == ([], "succeeded")


def test_a_hang_inside_backward_shows_the_users_frame(jobs):
    result = jobs.run(jobs.scripted({"at": "backward", "do": "hang", "rank": 1, "step": 3}), timeouts={"compute_s": 2})
    assert result.culprits == [("stuck_compute", 1, "restart")]
    assert "in _act" in result.incidents[0]["stack"]


@on_the_simulated_gpu
@pytest.mark.parametrize("ends_kernel", ["0", "1"], ids=["the kernel spins", "the kernel leaves a bad index"])
def test_a_broken_link_is_no_fault_of_the_workload(jobs, findings, ends_kernel):
    env = {"SIM_LINK_FAILS_AT": "105", "SIM_BROKEN_LINK_ENDS_KERNEL": ends_kernel}
    result = jobs.run(workload("Indexed"), env=env)
    assert [(incident["kind"], incident["phase"]) for incident in result.incidents] == [("stuck_transfer", "training")]
    assert all("device-side assert" in line for line in findings.take())
    assert_same_bits(result.weights, jobs.run(workload("Indexed")).weights)


def test_a_context_that_garbage_has_ruined_is_replaced_in_the_same_recovery(jobs, findings):
    result = jobs.run(workload("Indexed"), faults=stuck_receive(1, 4), max_recoveries=1)
    assert result.culprits == [("stuck_transfer", 1, "reroute")]
    if SIMULATED:  # A real receive that is aborted may well leave the last message in its buffer.
        assert "Replaced rank 1 too" in result.incidents[0]["explanation"]
        assert ["device-side assert" in line for line in findings.take()] == [True]
    assert_same_bits(result.weights, jobs.run(workload("Indexed")).weights)


def test_a_bad_index_of_the_workloads_own_is_still_blamed_on_it(jobs, findings):
    result = jobs.run(workload("Indexed", bad_step=4), max_recoveries=0)
    assert result.culprits == [("workload_error", 1, "fail")]
    assert "assert" in result.record["reason"].lower()
    assert len(findings.take()) == SIMULATED


@on_the_simulated_gpu
@pytest.mark.full
def test_ranks_whose_abort_never_returns_are_replaced_in_the_same_recovery(jobs):
    """A process's first three aborts are those that end the probe."""
    options = {"pipeline": {"layers_per_stage": [4, 4]}}
    env = {"SIM_ABORT_HANGS_FROM": "4"}
    result = jobs.run(model("Mlp"), faults=stuck_receive(1, 3), env=env, max_recoveries=1, **options)
    assert result.culprits == [("stuck_transfer", 1, "reroute")]
    assert "did not survive the abort" in result.incidents[0]["explanation"]
    assert_same_bits(result.weights, jobs.run(model("Mlp"), **options).weights)


@pytest.mark.full
@pytest.mark.processes
def test_the_drills_deadlock_deadlocks():
    result = stageward("drill", "--faults", 1, "--kind", "deadlock", "--device", "cuda", "--json")
    assert (result.returncode, json.loads(result.stdout)["culprits_right"]) == (0, 1), result.stderr


@pytest.mark.processes
def test_the_doctor_hangs_a_receive_and_aborts_it():
    findings = {finding["check"]: finding for finding in json.loads(stageward("doctor", "--json").stdout)}
    assert [findings[check]["status"] for check in ("GPUs", "fork", "NCCL", "counters", "abort")] == ["ok"] * 5, (
        findings
    )


@on_the_simulated_gpu
@pytest.mark.full
@pytest.mark.processes
def test_the_doctor_notices_an_abort_that_never_returns(monkeypatch):
    monkeypatch.setenv("SIM_ABORT_HANGS_FROM", "1")
    result = stageward("doctor", "--json")
    assert [finding["check"] for finding in json.loads(result.stdout) if finding["status"] == "failed"] == ["abort"]
    assert result.returncode == 1
