import json

import pytest
import torch

from tests.gpu import workloads
from tests.gpu.traces import communicators, kernels, profiled, workload
from tests.simulated_gpu.findings import SIMULATED
from tests.support.backend_contract import CLAUSES, run_contract
from tests.support.harness import assert_close, model
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process

POLICIES = ["overlap", "recv_on_default", "default"]


@pytest.fixture(scope="module")
def outcomes(findings):
    outcomes = run_contract("cuda")
    # Two clauses race on purpose, one of them on both ranks, to show that nothing orders streams but a wait.
    assert [line.split()[2] for line in findings.take()] == ["RACE:"] * 3 * SIMULATED
    return outcomes


@pytest.mark.parametrize("clause", CLAUSES)
def test_the_contract_holds(outcomes, clause):
    assert outcomes[clause] == ["", ""]


@pytest.mark.parametrize("schedule", sampled(["zbv", "gpipe", "1f1b", "interleaved"], every=4))
def test_every_stream_policy_gives_the_weights_of_one_process(jobs, schedule):
    source = model("Language", adam=True, lengths=[[3, 5, 7, 9]])
    expected, _ = train_in_one_process(source, clip=0.5)
    for streams in POLICIES:
        result = jobs.run(source, schedule=schedule, pipeline={"streams": streams}, clip_grad_norm=0.5)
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


@pytest.mark.skipif(not SIMULATED, reason="NCCL does not tell a communicator's settings")
@pytest.mark.parametrize(("setting", "ctas"), [({}, 4), pytest.param({"max_ctas": 9}, 9, marks=pytest.mark.full)])
def test_only_a_channel_has_its_multiprocessors_bounded(jobs, tmp_path, setting, ctas):
    jobs.run(profiled(tmp_path), pipeline={"layers_per_stage": [4, 4], **setting})
    *_, there, back, tied = communicators(tmp_path, 0)
    assert [each["max_ctas"] for each in (there, back, tied)] == [ctas, ctas, None]


def test_an_expanded_batch_is_uploaded(jobs):
    source = workload("Expanded")
    assert_close(jobs.run(source).weights, dict(train_in_one_process(source, module=workloads)[0]))


@pytest.mark.full
def test_the_spans_of_all_streams_share_one_origin(jobs):
    """The update before the traced step is slow, so the default stream begins it long after the others."""
    result = jobs.run(workload("SlowUpdate"), steps=3, trace={"steps": [3]}, pipeline={"layers_per_stage": [4, 4]})
    events = json.loads((result.output / "trace-step-3.json").read_text())["traceEvents"]
    start, end = ({e["name"]: e["ts"] + share * e["dur"] for e in events if e["ph"] == "X"} for share in (0, 1))
    assert end["0F0"] <= start["0SEND_F0"]
    assert end["1RECV_F0"] <= start["1F0"]
    # Across ranks the clocks agree only roughly, but far better than that update is long.
    assert start["0SEND_F0"] < end["1RECV_F0"] + 100_000
    assert start["1SEND_B3"] < end["0RECV_B3"] + 100_000


def test_only_ranks_that_share_a_gpu_are_told_to_pose_as_hosts_and_that_is_said(jobs, tmp_path):
    gpus = torch.cuda.device_count()
    if gpus > 3:
        pytest.skip("the tests' node has too few slots to make ranks share so many GPUs")

    def run(ranks):
        record = jobs.run(model("Talkative", folder=str(tmp_path)), ranks, steps=1).record
        environments = (json.loads((tmp_path / f"environment-{rank}").read_text()) for rank in range(ranks))
        return [environment.get("NCCL_HOSTID") for environment in environments], record["warnings"]

    assert run(gpus) == ([None] * gpus, [])
    (first, *alone, last), (warning,) = run(gpus + 1)
    assert (len({first, last} - {None}), alone) == (2, [None] * (gpus - 1))
    assert f"ranks 0 and {gpus} " in warning
    assert "turns off NVLink" in warning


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
