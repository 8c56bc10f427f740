"""Kept state on NCCL, with dropout on the GPU. The simulated one finds a rank that touches a second GPU."""

import pytest
import torch

from tests.support.kept_scripts import KeptScripts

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
