import json

import pytest

from tests.contract import CLAUSES, run_contract
from tests.gpu.profiled import kernels
from tests.harness import PLANS, ROOT, assert_close, assert_same_bits, model
from tests.reference import train_in_one_process

POLICIES = ["overlap", "recv_on_default", "default"]


def profiled(folder):
    return {"python": f"{ROOT}/tests/gpu/profiled.py:Profiled", "args": {"folder": str(folder)}}


@pytest.fixture(scope="module")
def outcomes():
    return run_contract("cuda")


@pytest.mark.parametrize("clause", CLAUSES)
def test_the_contract_holds(outcomes, clause):
    assert outcomes[clause] == ["", ""]


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zbv"])
def test_every_stream_policy_gives_the_weights_of_one_process(jobs, schedule):
    workload = model("Language", adam=True, lengths=[[3, 5, 7, 9]])
    expected, _ = train_in_one_process(workload, clip=0.5)
    for streams in POLICIES:
        result = jobs.run(workload, schedule=schedule, pipeline={"streams": streams}, clip_grad_norm=0.5)
        assert_close(result.weights, dict(expected), 1e-9)


@pytest.mark.parametrize("streams", POLICIES)
def test_each_nccl_kernel_runs_on_the_stream_that_the_plan_names(jobs, tmp_path, streams):
    result = jobs.run(profiled(tmp_path), pipeline={"streams": streams, "layers_per_stage": [4, 4]})
    for rank, entries in enumerate(json.loads((result.output / "plan.json").read_text())["ranks"]):
        compute, nccl = kernels(tmp_path, rank)
        planned = [entry.get("stream", "default") for entry in entries if "_" in entry["op"]]
        ran_on = [stream for name, stream in nccl if "SendRecv" in name]
        pairs = {("default", compute), *zip(planned, ran_on, strict=True)}
        assert len(pairs) == len({name for name, _ in pairs}) == len({stream for _, stream in pairs})


def test_a_real_deadlock_is_aborted_and_rerouted(jobs):
    """NCCL buffers small sends, so only large ones deadlock."""
    plan = {"plan": str(PLANS / "deadlock-1f1b-both-send-first-on-one-stream.json"), "allow_unsafe": True}
    result = jobs.run(jobs.scripted(message_mb=64), pipeline=plan)
    assert [(kind in ("deadlock", "stuck_transfer"), action) for kind, _, action in result.culprits] == [
        (True, "reroute")
    ]
    assert_same_bits(result.weights, jobs.run(jobs.scripted()).weights)


def test_a_receive_kernel_that_hangs_is_aborted_and_rerouted(jobs):
    result = jobs.run(jobs.scripted(), faults=[{"kind": "side_stream_recv", "rank": 1, "step": 3}])
    assert result.culprits == [("stuck_transfer", 1, "reroute")]
    assert_same_bits(result.weights, jobs.run(jobs.scripted()).weights)


def test_a_killed_rank_is_replaced(jobs):
    result = jobs.run(jobs.scripted({"at": "transfer", "do": "kill", "rank": 0, "step": 3}, message_mb=16))
    assert result.culprits == [("rank_died", 0, "restart")]
    assert_same_bits(result.weights, jobs.run(jobs.scripted()).weights)


@pytest.mark.parametrize("backward_stream", ["default", "side"])
def test_the_tensor_all_reduces_run_on_the_streams_chosen(jobs, tmp_path, backward_stream):
    result = jobs.run(profiled(tmp_path), 1, tensor_parallel={"ranks": 2, "backward_stream": backward_stream})
    assert_close(result.weights, dict(train_in_one_process(model("Language"))[0]), 1e-4)
    compute, nccl = kernels(tmp_path, 0)
    on_compute = [stream == compute for name, stream in nccl if "AllReduce" in name]
    assert on_compute == ([True] * 6 + [backward_stream == "default"] * 6) * 4


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("sharding", ["none", "broadcast", "allgather"])
def test_data_collectives_run_beside_compute_only_with_overlap(jobs, tmp_path, sharding, overlap):
    result = jobs.run(
        profiled(tmp_path), 1, microbatches=2, data_parallel={"ranks": 2, "sharding": sharding, "overlap": overlap}
    )
    assert_close(result.weights, dict(train_in_one_process(model("Language"))[0]), 1e-4)
    compute, nccl = kernels(tmp_path, 0)
    assert {stream != compute for _, stream in nccl} == {overlap}


def test_a_partial_send_is_gathered_on_the_compute_stream(jobs, tmp_path):
    assert_close(
        jobs.run(profiled(tmp_path), tensor_parallel={"ranks": 2}).weights,
        dict(train_in_one_process(model("Language"))[0]),
        1e-4,
    )
    compute, nccl = kernels(tmp_path, 2)
    assert [stream for name, stream in nccl if "AllGather" in name] == [compute] * 4
