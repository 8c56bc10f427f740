"""Plain scripts on torch.distributed's own NCCL back end, which the simulated GPU does not have."""

import pytest
import torch.distributed as dist

from tests.support.scripts import CASES, HANGS, run_script

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL")

ON_NCCL = {"BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}
KINDS = ("ring_of_sends", "different_collectives", "across_groups", "fewer_batches", "never_arrives")


@pytest.mark.parametrize("case", KINDS)
def test_the_cause_is_named(jobs, case):
    """The host does not wait where the op is issued, so its line may be a later one than on gloo."""
    ranks, kind, culprit, *_ = HANGS[case]
    result = run_script(jobs, CASES, case, ranks=ranks, env=ON_NCCL, compute_s=15)
    assert result.culprits == [(kind, culprit, "fail")], result.record["reason"]
    assert {place["file"] for place in result.incidents[0]["places"]} == {str(CASES)}


def test_a_warm_restart_can_use_its_gpu(jobs):
    result = run_script(jobs, CASES, "killed", restarts=1, env=ON_NCCL)
    assert (result.record["state"], result.culprits) == ("succeeded", [("rank_died", 1, "restart")])
