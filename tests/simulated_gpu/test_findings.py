"""The simulated GPU catches what it is there to catch, and that fails a test."""

import subprocess
import sys
import time

import pytest
import torch

from stageward.plans.ops import parse_op
from stageward.plans.plan import Plan
from stageward.plans.verifier import verify
from stageward_proto.programs import program_of
from tests.gpu.traces import workload
from tests.simulated_gpu.findings import SIMULATED
from tests.support.harness import ROOT, model

pytestmark = pytest.mark.skipif(not SIMULATED, reason="needs tests/simulated_gpu/run")


def kinds(findings):
    return {line.split("] ")[1].partition(":")[0] for line in findings.take()}


@pytest.mark.parametrize("op", ["1F1", "0SEND_F2"])
def test_a_wait_that_is_removed_from_a_plan_is_a_race(jobs, findings, monkeypatch, op):
    """The coordinator lets no such plan run, so the wait is lost on its way to the ranks."""

    def without_the_wait(rank, plan, *more):
        ranks = [[e._replace(after=()) if e.op == parse_op(op) else e for e in entries] for entries in plan.ranks]
        racy = Plan(tuple(map(tuple, ranks)), plan.layers_per_stage)
        assert verify(racy).verdict == "race"
        return program_of(rank, racy, *more)

    monkeypatch.setattr("stageward_coordinator.pipeline.plans.program_of", without_the_wait)
    jobs.run(model("Mlp"), steps=2, device="cuda", max_recoveries=0)
    assert "RACE" in kinds(findings)


@pytest.mark.parametrize("records", [True, False])
def test_a_record_stream_that_is_left_out_is_an_early_free(jobs, findings, records):
    assert jobs.run(workload("Careless", records=records), steps=1, device="cuda").record["state"] == "succeeded"
    assert kinds(findings) == (set() if records else {"EARLY FREE"})


def test_the_back_ends_own_record_stream_is_needed(jobs, findings):
    assert jobs.run(workload("NoRecordStream"), steps=1, device="cuda").record["state"] == "succeeded"
    assert kinds(findings) == {"EARLY FREE"}


def test_two_ranks_on_one_gpu_are_a_misuse_of_nccl(jobs, findings):
    ranks = torch.cuda.device_count() + 1  # The first and the last share a GPU, and their tied weights a communicator.
    result = jobs.run(model("Language", layers=12), ranks, device="cuda", env={"NCCL_HOSTID": "same"}, max_recoveries=0)
    assert [kind for kind, *_ in result.culprits] == ["stuck_transfer"]
    assert "NCCL: invalid usage" in result.record["reason"]
    assert kinds(findings) == {"NCCL"}


@pytest.mark.processes
def test_a_finding_fails_the_test_that_caused_it_and_no_other(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import torch\n"
        "def test_racy():\n"
        "    x = torch.zeros(4, device='cuda')\n"
        "    with torch.cuda.stream(torch.cuda.Stream()):\n"
        "        x.add_(1)\n"
        "    torch.cuda.synchronize()\n"
        "def test_sound():\n"
        "    assert torch.ones(4, device='cuda').sum() == 4\n"
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "tests.simulated_gpu.findings",
        "--rootdir",
        tmp_path,
        tmp_path,
    ]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output
    assert "RACE: aten::add" in output.partition("test_racy")[2]


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_is_found_even_if_the_first_kernel_is_long_over(findings, waits):
    tensor = torch.zeros(4, device="cuda")
    time.sleep(0.05)
    side = torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sub_(1)
    torch.cuda.synchronize()
    assert kinds(findings) == (set() if waits else {"RACE"})


@pytest.mark.parametrize("cure", ["none", "record_stream", "a wait after the free"])
def test_an_early_free_is_found_even_if_the_allocator_picks_another_block(findings, cure):
    default = torch.cuda.current_stream()
    side = torch.cuda.Stream()
    tensor = torch.zeros(4, device="cuda")
    side.wait_stream(default)
    with torch.cuda.stream(side):
        tensor.neg_()
    if cure == "record_stream":
        tensor.record_stream(side)
    del tensor
    if cure == "a wait after the free":
        default.wait_stream(side)
    torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    assert kinds(findings) == ({"EARLY FREE"} if cure == "none" else set())


def test_a_fresh_block_may_still_be_in_use_on_the_stream_that_owns_it(findings):
    address = torch.zeros(4, device="cuda").data_ptr()
    fresh = torch.empty(4, device="cuda")
    assert fresh.data_ptr() == address
    with torch.cuda.stream(torch.cuda.Stream()):
        fresh.fill_(1)
    torch.cuda.synchronize()
    assert kinds(findings) == {"EARLY FREE"}


def test_a_kernel_that_only_cuda_has_says_so(findings):
    gates = torch.zeros(2, 16, device="cuda")
    with pytest.raises(RuntimeError, match="the simulated GPU has no kernel"):
        torch.ops.aten._thnn_fused_lstm_cell(gates, gates, torch.zeros(2, 4, device="cuda"))
    assert kinds(findings) == {"UNSUPPORTED"}
