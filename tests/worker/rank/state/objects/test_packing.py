"""A packed change that an earlier release has written still loads."""

import pickle
from importlib import import_module

import pytest
import torch
from torch import nn

from stageward_worker.rank.state.objects import track_layer

IN_PLACE_GRADIENTS = "stageward_worker.rank.speed.in_place_gradients.modules"


@pytest.mark.parametrize(
    ("old_module", "name", "new_module"),
    [
        ("stageward_worker.rank.products.modules", "_linear", IN_PLACE_GRADIENTS),
        ("stageward_worker.rank.products.modules", "_gpt2_linear", IN_PLACE_GRADIENTS),
        ("stageward_worker.rank.products.modules", "_embedding", IN_PLACE_GRADIENTS),
        ("stageward_worker.rank.state.torchscript", "ScriptValue", "stageward_worker.rank.state.objects.torchscript"),
    ],
)
def test_a_name_that_has_moved_is_found(old_module, name, new_module):
    key = pickle.UNICODE + b"teacher\n"
    value = pickle.GLOBAL + f"{old_module}\n{name}\n".encode()
    pickled = key + value + pickle.TUPLE2 + pickle.STOP
    tracker = track_layer(nn.Identity(), object(), (), torch.device("cpu"), is_stateful=True)
    assert tracker.unpack((("layer",), pickled, [])).new is getattr(import_module(new_module), name)
