"""The simulated GPU catches what it is there to catch, and that fails a test."""

import subprocess
import sys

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
