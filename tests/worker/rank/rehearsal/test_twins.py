"""Alike layers of a built-in workload share their trials, and all that is found in any layer is still found."""

from collections import Counter

import pytest
import torch
from torch import nn

from stageward.spec.job import Job
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.probe import probe
from stageward_worker.rank.rehearsal.trial import LayerTrial
from stageward_worker.tensors.seeds import Seeds
from stageward_worker.workloads.contract import CheckedWorkload
from tests.support.models import WIDTH, Mlp
from tests.support.threads import Threads

CPU = torch.device("cpu")
JOB = Job.parse({"steps": 1, "workload": {"python": "a.py:A"}, "pipeline": {"ranks": 1}})


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.tanh()

    @staticmethod
    def backward(_, gradient):
        return gradient * torch.rand(())


class Block(nn.Linear):
    def __init__(self, activation):
        super().__init__(WIDTH, WIDTH)
        self.activation = activation

    def forward(self, x):
        return self.activation(super().forward(x))


class Blocks(Mlp):
    """Layers 1 to 3 are alike, and so are 4 and 5. Layer 6 has a frozen weight."""

    def build(self, index):
        block = Block(NoisyGradient.apply if index in (4, 5) else torch.tanh)
        block.weight.requires_grad_(index != 6)
        return block


@pytest.mark.parametrize(("is_built_in", "spared"), [(True, [2, 3]), (False, [])])
def test_only_the_twins_of_a_plain_built_in_layer_are_spared_their_trials(monkeypatch, is_built_in, spared):
    backwards = Counter()
    run = LayerTrial.run

    def counted_run(trial, ops, **options):
        backwards[trial.index] += ops.count("B")
        return run(trial, ops, **options)

    def work(backend, hosts, progress, cancellation):
        context = RankContext(JOB, CheckedWorkload(Blocks(), JOB), CPU, Seeds(0, CPU))
        return probe(context, backend, hosts, progress, cancellation)

    monkeypatch.setattr(CheckedWorkload, "is_built_in", is_built_in)
    monkeypatch.setattr(LayerTrial, "run", counted_run)
    with Threads(1, work) as ranks:
        ((findings, _),) = ranks.results()
    assert [index for index, count in backwards.items() if count == 1] == spared
    assert findings.random_in_backward == [4, 5]
