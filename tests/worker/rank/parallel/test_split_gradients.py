"""The gradients of large tensor splits under bf16, in a group of one rank."""

import copy
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from stageward_worker.rank.parallel.tensor import TensorGroup, split_layer
from stageward_worker.rank.pipeline.stages.backward import Backward
from stageward_worker.rank.speed.casts import WeightCasts
from stageward_worker.rank.speed.in_place_gradients import functions

WIDTH = 512


@pytest.mark.parametrize("shares_casts", [False, True], ids=["own casts", "shared casts"])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_both_kinds_add_autocasts_gradients_in_place(monkeypatch, split, shares_casts):
    add = Mock(wraps=functions.add_weight_gradient)
    monkeypatch.setattr(functions, "add_weight_gradient", add)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    ours = copy.deepcopy(plain)
    group = TensorGroup()
    group.peers = Mock()
    split_layer(0, ours, {"0.1": "column", "0.3": "row"}, group)
    if shares_casts:
        WeightCasts(torch.device("cpu")).share_in(ours)

    for input, gradient in torch.randn(3, 2, 4, WIDTH):
        with torch.autocast("cpu", torch.bfloat16):
            expected = plain(input)
            backward = Backward([ours(input)])
        expected.backward(gradient)
        (backward.inputs if split else backward.whole)([gradient])
        backward.weights()

    assert add.call_count == 3 * 2
    for actual, wanted in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (actual.grad - wanted.grad).norm() <= 1e-2 * wanted.grad.norm()
