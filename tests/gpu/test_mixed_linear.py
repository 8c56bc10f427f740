"""Under autocast on a GPU, a large linear module's products go straight into float32."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from stageward_worker.rank.speed.casts import WeightCasts
from stageward_worker.rank.speed.in_place_gradients import modules
from stageward_worker.rank.speed.in_place_gradients.kernels import widens_products

WIDTH = 8


def penalised(layer, x):
    y = layer(x).float().tanh()
    gradients = torch.autograd.grad(y.sum(), [x, layer.weight], create_graph=True)
    return y + sum(gradient.square().sum() for gradient in gradients)


FORMULAS = {
    "an input of each type": lambda layer, x: layer(layer(x).relu_()),
    "strided": lambda layer, x: layer(x.transpose(0, 1)),
    "recomputed": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "penalised": penalised,
}


@pytest.fixture(autouse=True)
def _every_weight_is_large(monkeypatch):
    monkeypatch.setattr(modules, "SMALLEST_WEIGHT", 1)


def sped_up(layer):
    modules.add_gradients_in_place(layer)
    WeightCasts(torch.device("cuda")).share_in(layer)
    return layer


def gradients_of(layer, formula):
    torch.manual_seed(1)
    inputs = [torch.randn(2, 3, WIDTH).cuda().requires_grad_() for _ in range(2)]
    for x in inputs:
        with torch.autocast("cuda", torch.bfloat16):
            output = formula(layer, x)
        output.float().square().sum().backward()
    return [tensor.grad.cpu() for tensor in (*inputs, *layer.parameters())]


@pytest.mark.parametrize("name", FORMULAS)
def test_the_gradients_are_autocasts(name):
    torch.manual_seed(0)
    plain = nn.Linear(WIDTH, WIDTH).cuda()
    ours = sped_up(copy.deepcopy(plain))
    for actual, wanted in zip(gradients_of(ours, FORMULAS[name]), gradients_of(plain, FORMULAS[name]), strict=True):
        assert (actual - wanted).norm() <= 2e-2 * wanted.norm()


def test_the_backward_computes_nothing_but_its_two_products():
    class Computed(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view:
                names.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    layer = sped_up(nn.Linear(WIDTH, WIDTH, bias=False).cuda())
    if not widens_products(layer.weight.device):
        pytest.skip("this torch cannot multiply into float32")
    layer.weight.grad = torch.zeros_like(layer.weight)
    with torch.autocast("cuda", torch.bfloat16):
        output = layer(torch.ones(2, 3, WIDTH, device="cuda", requires_grad=True))
    gradient = torch.ones_like(output)
    names = []
    with Computed():
        output.backward(gradient)
    assert names == ["mm", "addmm"]
