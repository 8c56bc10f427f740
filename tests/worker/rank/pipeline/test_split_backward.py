import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from stageward_worker.rank.pipeline.stages.backward import Backward
from tests.support.models import ODDITIES, WIDTH, Formula


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, WIDTH, bias=False))


LAYERS = {
    "mlp": (mlp, (4, 3, WIDTH)),
    "transformer": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0), (4, 3, WIDTH)),
    "convolution": (
        lambda: nn.Sequential(nn.Conv1d(3, 3, 3), nn.ReLU(inplace=True), nn.Conv1d(3, 2, 1)),
        (4, 3, WIDTH),
    ),
    "recurrent": (lambda: nn.GRUCell(WIDTH, 5), (4, WIDTH)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 3)), (4, WIDTH)),
    **{
        f"{kind} {index}": (lambda formula=ODDITIES[kind][index]: Formula(formula), (4, WIDTH))
        for kind, index in [
            ("weight used twice", 0),
            ("custom function", 0),
            ("gradient hook", 0),
            ("checkpointed", 0),
            ("checkpointed", 1),
        ]
    },
}


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", LAYERS)
def test_the_halves_give_autograds_gradients_and_compute_nothing_twice(name):
    build, shape = LAYERS[name]
    torch.manual_seed(0)
    plain, x = build(), torch.randn(shape, requires_grad=True)
    split, y = copy.deepcopy(plain), x.detach().requires_grad_()
    expected, output = plain(x), split(y)
    gradient, backward = torch.randn_like(expected), Backward([output])
    whole = flops(lambda: expected.backward(gradient))
    first = flops(lambda: backward.inputs([gradient]))
    assert torch.equal(y.grad, x.grad)
    assert first + flops(backward.weights) == whole
    torch.testing.assert_close(
        [p.grad for p in split.parameters()], [p.grad for p in plain.parameters()], rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("first_stage", [False, True])
def test_the_weight_gradients_of_matrix_products_really_come_later(first_stage):
    layer = mlp()
    output = layer(torch.randn(4, WIDTH, requires_grad=not first_stage))
    backward = Backward([output])
    backward.inputs([torch.ones_like(output)])
    assert [layer[0].weight.grad, layer[3].weight.grad] == [None, None]
    assert flops(backward.weights) == 2 * (2 * 4 * WIDTH * 16)
