"""The rehearsal takes every optimizer of torch's, at each size of its dummy parameters."""

import pytest
import torch

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.dummy_training import ParameterSpec
from stageward_worker.rank.rehearsal.optimizer import OptimizerCheck
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support.matrices import sampled
from tests.support.models import Mlp

CPU = torch.device("cpu")
LAYOUT = {"pipeline": {"ranks": 2}, "data_parallel": {"ranks": 2, "sharding": "broadcast"}}
JOB = Job.parse({"steps": 100, "workload": {"python": "a.py:A"}, **LAYOUT})
KINDS = [kind for kind in torch.optim.Optimizer.__subclasses__() if kind.__module__.startswith("torch.optim")]


def rehearse(make, width, dtype=torch.float32, sparse=False):
    source = Mlp(layers=2)
    source.optimizer = lambda parameters: make(list(parameters.values()))
    specs = {f"{index}.weight": ParameterSpec((width, width), dtype, CPU, {}) for index in range(2)}
    findings = Findings(made_again=[], sparse=dict.fromkeys(specs, 1) if sparse else {})
    context = RankContext(JOB, CheckedWorkload(source, JOB), CPU, Seeds(0, CPU), findings=findings)
    OptimizerCheck(context, specs, findings).run()
    return findings


@pytest.mark.parametrize(("width", "dtype"), sampled([(24, torch.float32), (4096, torch.bfloat16)], 2, spread=True))
@pytest.mark.parametrize("kind", [*(kind for kind in KINDS if kind is not torch.optim.LBFGS), torch.optim.AdamW])
def test_no_optimizer_of_torchs_is_refused_or_loses_anything(kind, width, dtype):
    findings = rehearse(kind, width, dtype, sparse=kind is torch.optim.SparseAdam)
    assert (findings.warnings, findings.made_again) == ([], [])


def needing(rows):
    def make(parameters):
        if len(parameters[0]) < rows:
            raise ValueError("The rank of the projection is too high.")
        return torch.optim.SGD(parameters)

    return make


def test_a_model_too_large_for_its_real_shapes_gets_medium_ones_or_is_refused():
    assert rehearse(needing(128), 1 << 15).warnings == []
    with pytest.raises(BadInput, match=r"rank of the projection.*waive: \[optimizer\]"):
        rehearse(needing(1024), 1 << 15)
