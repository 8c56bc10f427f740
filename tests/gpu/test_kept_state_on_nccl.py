"""Kept state on NCCL, with dropout on the GPU. The simulated one finds a rank that touches a second GPU."""

import json

import pytest
import torch

from tests.support.kept_scripts import KeptScripts
from tests.support.processes import stageward

pytestmark = pytest.mark.processes
OTHERS = [pytest.param(script, marks=pytest.mark.full) for script in ("ddp", "trainer", "lightning")]


@pytest.mark.parametrize("script", ["fsdp", *OTHERS])
def test_a_killed_rank_costs_no_bit(tmp_path, findings, script):
    ranks = min(2, torch.cuda.device_count())  # NCCL allows no two on one GPU.
    scripts = KeptScripts(tmp_path, BACKEND="nccl", NCCL_SOCKET_IFNAME="lo", STEPS="6")
    launched = scripts.launch(script, "--keep-state", "--max-restarts=1", ranks=ranks, faults={4: "kill"})
    assert launched.weights == scripts.undisturbed(script, ranks) != []
    assert scripts.steps_begun_again(rank=ranks - 1) in ([3], [4])  # The kill may come before rank 0 has saved.
    assert launched.record["warnings"] == []
    if script == "lightning":  # Under torchrun too, it sets DDP up on a stream that nothing waits for.
        assert [line for line in findings.take() if "RACE" not in line] == []


ONE_MORE_ALL_REDUCE = """
import os, time, torch, torch.distributed as dist, stageward
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = torch.nn.Linear(4, 1, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in stageward.keep(model=model, optimizer=optimizer).steps(40):
    model.weight.grad = torch.ones_like(model.weight)
    for _ in range(2 if (step, rank) == (4, 1) else 1):
        dist.all_reduce(model.weight.grad)
    optimizer.step()
    time.sleep(0.05)
torch.cuda.synchronize()
dist.destroy_process_group()
"""


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL allows no two ranks on one GPU.")
def test_no_state_is_kept_from_after_the_collectives_have_gone_out_of_step(tmp_path):
    """The hosts run ahead of their GPUs, and so still come to the end of each step together."""
    (tmp_path / "train.py").write_text(ONE_MORE_ALL_REDUCE)
    record = json.loads(stageward("launch", "--json", "--nproc-per-node=2", "train.py", cwd=tmp_path).stdout)
    (kept,) = tmp_path.glob(".stageward/kept/*/step-*")
    assert (record["state"], int(kept.name.split("-")[1]) < 4) == ("failed", True)
