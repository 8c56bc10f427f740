"""Programs that start their own ranks on NCCL, below a `stageward launch` of one rank."""

import json
import os

import pytest
import torch

from tests.gpu.test_scripts import ON_NCCL, assert_only_calls_differ
from tests.scripts.test_inner_ranks import LAUNCHERS
from tests.support.processes import stageward
from tests.support.scripts import CASES


@pytest.mark.full
@pytest.mark.processes
@pytest.mark.parametrize(
    ("launcher", "case", "kind", "culprit"),
    [
        ("spawn", "fewer_batches", "rank_left", 1),
        ("fork", "across_groups", "deadlock", None),
        ("torchrun", "ddp_against_another_group", "deadlock", None),
        ("torchrun", "killed", "rank_died", 1),
    ],
)
def test_a_fault_is_named_by_the_inner_ranks_numbers(findings, launcher, case, kind, culprit):
    if torch.cuda.device_count() < 2:
        pytest.skip("The inner ranks need a GPU each.")
    result = stageward("launch", "--json", *LAUNCHERS[launcher], CASES, case, env=os.environ | ON_NCCL)
    assert_only_calls_differ(findings)
    record = json.loads(result.stdout)
    assert [(each["kind"], each["rank"]) for each in record["incidents"]] == [(kind, culprit)], result.stderr
    assert record["warnings"] == []
