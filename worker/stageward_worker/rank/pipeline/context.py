"""What stays the same for as long as a rank's process lives."""

from dataclasses import dataclass, field

import torch

from stageward.job import Job
from stageward_worker.rank.parallel.tensor import TensorGroup
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.pipeline.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload


@dataclass(frozen=True)
class RankContext:
    """Which job this rank belongs to, which rank it is, and what it computes on. All of its stages share one."""

    job: Job
    workload: CheckedWorkload
    device: torch.device
    seeds: Seeds
    rank: int = 0
    tensor_group: TensorGroup = field(default_factory=TensorGroup)
    findings: Findings = field(default_factory=Findings)
