"""Plain scripts on torch's own NCCL back end: each hang gets its cause, and a healthy script gets nothing."""

import json
import re
import socket
from contextlib import closing

import pytest
import torch

from stageward_cli.drill.faults import draw_trials
from stageward_cli.drill.network import can_make_network
from stageward_cli.drill.runner import Runner
from tests.simulated_gpu.findings import SIMULATED
from tests.support.harness import ROOT, wait_until
from tests.support.processes import stageward
from tests.support.scripts import CASES, HANGS, assert_named, run_script, script_job

ON_GPU = ROOT / "tests/scripts/on_gpu.py"
ON_NCCL = {"BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo", "SIM_SPIN": "1"}
BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
HAS_HOOKS = hasattr(torch.distributed.ProcessGroup, "register_pre_hook")
"""Without them, the watcher cannot mark the streams of the collectives that C++ code issues."""


def assert_only_calls_differ(findings):
    """The simulated GPU finds that too."""
    assert [line for line in findings.take() if "calls do not match" not in line] == []


def full(*values, **options):
    return pytest.param(*values, marks=pytest.mark.full, **options)


def run_on_gpu(jobs, case, ranks=2, env=(), **timeouts):
    return run_script(jobs, ON_GPU, case, ranks=ranks, env=ON_NCCL | dict(env), **timeouts)


@pytest.mark.parametrize("case", [case if case == "fewer_batches" else full(case) for case in HANGS])
def test_a_hang_is_named_as_on_gloo(jobs, findings, case):
    """The host does not wait where the op is issued, so its line may be a later one."""
    ranks, kind, culprit, *_ = HANGS[case]
    limits = {"compute_s": 4} if kind == "stuck_compute" else {}
    result = run_script(jobs, CASES, case, ranks=ranks, env=ON_NCCL, **limits)
    assert_only_calls_differ(findings)
    assert result.culprits == [(kind, culprit, "fail")], result.record["reason"]
    assert {place["file"] for place in result.incidents[0]["places"]} == {str(CASES)}
    assert result.incidents[0]["stalled_s"] < 6
    assert result.warnings == []


@pytest.mark.parametrize(
    ("case", "kind", "culprit", "mark"),
    [
        ("across_connected_groups", "deadlock", None, "crossed"),
        ("a_full_launch_queue", "deadlock", None, "queue"),
        full("sends_that_hold_up_receives", "deadlock", None, "held"),
        full("a_batch_that_lacks_a_send", "deadlock", None, "batch"),
        full("fewer_batches_and_a_check_for_nan", "rank_left", 1, "isnan"),
        full("exits_before_ddp", "rank_left", 1, "ddp"),
    ],
)
def test_a_hang_that_only_a_gpu_has_is_proved_at_the_line_where_the_host_stands(jobs, case, kind, culprit, mark):
    result = run_on_gpu(jobs, case)
    assert result.culprits == [(kind, culprit, "fail")], result.record["reason"]
    assert_named(result.incidents[0], 0, mark, ON_GPU)
    assert result.incidents[0]["stalled_s"] < 6


@pytest.mark.parametrize("case", [full("a_kernel_hangs"), "a_kernel_hangs_under_ddp"])
def test_a_kernel_that_hangs_is_blamed_on_its_rank_and_not_on_the_network(jobs, case):
    result = run_on_gpu(jobs, case, compute_s=4, transfer_s=4, startup_s=120)
    if case.endswith("ddp") and not HAS_HOOKS:
        assert "a kernel before it may hang instead" in result.incidents[0]["finding"]
        return
    assert result.culprits == [("stuck_compute", 1, "fail")], result.record["reason"]
    assert "is waiting for its own GPU" in result.incidents[0]["finding"]


@pytest.mark.full
def test_nccl_is_a_second_witness_against_a_rank_whose_watcher_is_silent(jobs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {"NCCL_RAS_ADDR": f"127.0.0.1:{probe.getsockname()[1]}"}
    result = run_on_gpu(jobs, "holds_the_gil", env=env, compute_s=12, startup_s=120)
    assert result.culprits == [("stuck_compute", 1, "fail")], result.record["reason"]
    assert_named(result.incidents[0], 1, "gil", ON_GPU)
    count = r"NCCL's own report: .* rank 1 \(process \d+ on 127.0.0.1\) launched 1 all-reduce, and the rest 2"
    assert re.search(count, result.incidents[0]["stack"])


@pytest.mark.full
def test_a_trainer_that_checks_its_loss_for_nan_is_seen_to_wait(jobs, tmp_path):
    script, env = ROOT / "tests/scripts/hugging_face.py", ON_NCCL | {"FAULT": "hang"}
    result = run_script(jobs, script, "trainer", tmp_path, restarts=1, env=env, compute_s=5, startup_s=200)
    assert result.culprits == [("stuck_compute", 1, "restart")], result.record["reason"]
    assert (result.record["state"], result.record["step"], result.incidents[0]["step"]) == ("succeeded", 6, 4)
    assert_named(result.incidents[0], 1, "hugging face", script)


@pytest.mark.full
@pytest.mark.skipif(not SIMULATED, reason="one machine's ranks always reach each other")
def test_ranks_that_cannot_connect_are_told_what_to_check(jobs):
    job = script_job(ON_GPU, "only_starts", env=ON_NCCL | {"SIM_NO_ROUTE": "1"}, device="cuda")
    id = jobs.client.submit(job)["id"]
    alert = wait_until(lambda: [each for each in jobs.client.alerts(job=id) if "connecting" in str(each)])[0]
    assert ("NCCL_SOCKET_IFNAME" in str(alert), "Ranks 0 and 1" in alert["stack"]) == (True, True)
    assert jobs.client.job(id)["incidents"] == []


@pytest.mark.full
@pytest.mark.parametrize("fault", ["link down", "node lost"])
def test_a_script_on_several_nodes_goes_on_to_the_same_bits(cluster, tmp_path, fault):
    """After a lost node, the others must not save what their aborted all-reduce has left."""
    if not can_make_network():
        pytest.skip("making network namespaces needs root")
    trial = next(trial for trial in draw_trials(100, 0, ["script_nodes"]) if trial.moment == fault)
    with closing(Runner(cluster, tmp_path, "cuda", has_links=True)) as runner:
        outcome = runner.run(trial)
    assert outcome.passed, outcome


@pytest.mark.full
@pytest.mark.parametrize("case", ["a_slow_gpu", "a_slow_gpu_under_ddp"][: 1 + HAS_HOOKS])
def test_a_slow_gpu_is_a_straggler(jobs, case):
    id = jobs.client.submit(script_job(ON_GPU, case, ranks=2, env=ON_NCCL, device="cuda"))["id"]
    incidents = jobs.until(id, lambda record: record["incidents"])["incidents"]
    assert [(each["kind"], each["rank"], each["action"]) for each in incidents] == [("straggler", 1, "none")]


@pytest.mark.parametrize(
    ("case", "ranks", "env"),
    [
        ("late_in_a_mesh", 4, {}),
        full("late_in_a_mesh_with_tensor_ranks", 4, {}),
        full("late_on_the_host", 2, {}),
        full("late_on_the_host", 2, BLOCKING, id="blocking_wait"),
        full("a_barrier_behind_work", 2, {}),
        full("a_rarely_used_group", 2, {}),
        full("a_first_all_to_all", 3, {}),
        full("parts_of_different_sizes", 3, {}),
        full("works_on_the_host_between_nccl_and_gloo", 2, {}),
        full("small_sends_before_work", 2, {}),
    ],
)
def test_a_healthy_script_meets_no_proof_and_no_transfer_is_called_stuck(jobs, case, ranks, env):
    result = run_on_gpu(jobs, case, ranks, env, transfer_s=2)
    assert (result.record["state"], result.incidents, result.warnings) == ("succeeded", [], []), result.record["reason"]


@pytest.mark.full
@pytest.mark.parametrize("case", ["replayed_graphs", "a_backward_that_compiles_late"])
def test_work_that_leaves_no_entry_is_no_standstill(jobs, case):
    result = run_on_gpu(jobs, case, compute_s=3, startup_s=120)
    assert (result.record["state"], result.incidents) == ("succeeded", []), result.record["reason"]
    assert ["CUDA graph" in warning for warning in result.warnings] == [True] * (case == "replayed_graphs")


@pytest.mark.full
def test_a_warm_restart_can_use_its_gpu(jobs):
    result = run_script(jobs, CASES, "killed", restarts=1, env=ON_NCCL)
    assert (result.record["state"], result.culprits) == ("succeeded", [("rank_died", 1, "restart")])


@pytest.mark.full
def test_a_hang_is_proved_after_a_warm_restart_too(jobs):
    result = run_script(jobs, ON_GPU, "fewer_batches_and_a_check_for_nan", restarts=1, env=ON_NCCL)
    assert result.culprits == [("rank_left", 1, "restart"), ("rank_left", 1, "fail")]


@pytest.mark.full
def test_at_its_groups_time_out_the_rank_that_was_waited_for_is_named(jobs):
    result = run_on_gpu(jobs, "sleeps_past_the_time_out", env={"TIMEOUT_S": "15"})
    assert result.culprits == [("stuck_compute", 1, "fail")], result.record["reason"]
    assert "the script's own process group" in result.incidents[0]["finding"]
    assert_named(result.incidents[0], 1, "asleep", ON_GPU)


@pytest.mark.processes
def test_the_readmes_script_hangs_on_nccl_and_is_named(monkeypatch, findings):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SIM_SPIN", "1")
    flags = "--json", "--set", "device=cuda", "--set", "timeouts.transfer_s=8", "--nproc-per-node", 3
    result = stageward("launch", *flags, ROOT / "examples/hangs.py", "nccl")
    assert_only_calls_differ(findings)
    (incident,) = json.loads(result.stdout)["incidents"]
    if not HAS_HOOKS and incident["kind"] == "stuck_transfer":  # The other ranks have run on until their queues filled.
        assert "they may disagree about it" in incident["finding"]
        return
    assert (result.returncode, incident["kind"], incident["step"]) == (1, "collective_mismatch", 10), result.stderr
    assert "rank 0 called reduce" in incident["finding"]
