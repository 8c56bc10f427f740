"""Our own linear function and embedding, against torch's."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from stageward_worker.rank.pipeline.stages.backward import Backward
from stageward_worker.rank.profiling.meter import Meter
from stageward_worker.rank.speed.casts import WeightCasts
from stageward_worker.rank.speed.in_place_gradients import kernels, modules

WIDTH = 6


@pytest.fixture(autouse=True, params=[False, True], ids=["torch's product", "oneDNN"])
def _every_weight_is_large(monkeypatch, request):
    monkeypatch.setattr(modules, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(kernels, "_is_amd_with_avx512", lambda: request.param)
    monkeypatch.setattr(kernels, "_LONGEST_SUM", 4)
    monkeypatch.setattr(kernels, "_BLOCK_ELEMENTS", 2 * WIDTH)


class Net(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.embedding = formula, nn.Embedding(9, WIDTH, padding_idx=2)
        self.linear, self.gpt2, self.head = nn.Linear(WIDTH, WIDTH), Conv1D(WIDTH, WIDTH), nn.Linear(WIDTH, 9, False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.formula(self, self.embedding(tokens))


def penalised(net, x):
    y = net.linear(x).tanh()
    return y + sum(g.square().sum() for g in torch.autograd.grad(y.sum(), [x, net.linear.weight], create_graph=True))


def solved_in_the_backward(net, x):
    """An implicit layer, which goes through the same graph several times within the backward."""
    start = x.detach().requires_grad_()
    inner, y = net.linear(start), net.linear(x)
    y.register_hook(lambda g: g + torch.autograd.grad(inner, start, g, retain_graph=True)[0])
    return y


def hooked(net, x):
    if not net.linear.weight._backward_hooks:
        net.linear.weight.register_hook(lambda gradient: 3 * gradient)
        net.gpt2.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(0.5).sum().item() and None)
    return net.gpt2(net.linear(x))


FORMULAS = {
    "tied": lambda net, x: net.head(net.gpt2(net.linear(x).relu_())),
    "used twice": lambda net, x: net.linear(net.linear(x)),
    "vector, and no rows": lambda net, x: net.linear(x[0, 0]) + net.linear(x[:0]).sum(),
    "strided": lambda net, x: net.linear(x.transpose(0, 1)[::2]).transpose(0, 2),
    "recomputed": lambda net, x: checkpoint(net.linear, x, use_reentrant=False),
    "reentrant": lambda net, x: checkpoint(net.linear, x, use_reentrant=True),
    "mapped": lambda net, x: torch.vmap(net.linear)(x),
    "other weights": lambda net, x: torch.func.functional_call(net.linear, {"weight": net.gpt2.weight.T.exp()}, x),
    "strided bias": lambda net, x: torch.func.functional_call(net.linear, {"bias": net.gpt2.weight[:, 0]}, x),
    "frozen, with its input overwritten": lambda net, x: (h := x + 1).add_(net.linear.requires_grad_(False)(h)),
    "penalised": penalised,
    "solved in the backward": solved_in_the_backward,
    "hooked": hooked,
}


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("name", FORMULAS)
def test_three_microbatches_add_up_to_autograds_gradients(name, split):
    torch.manual_seed(0)
    ours = copy.deepcopy(plain := Net(FORMULAS[name]))
    assert len(modules.add_gradients_in_place(ours)) == 4
    for tokens in torch.randint(9, (3, 2, 5)):
        expected, output = plain(tokens), ours(tokens)
        torch.testing.assert_close(output, expected)
        expected.backward(gradient := torch.randn_like(expected))
        backward = Backward([output])
        (backward.inputs if split else backward.whole)([gradient])
        backward.weights()
    gradients = [[parameter.grad for parameter in net.parameters()] for net in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shares_casts", [False, True], ids=["own casts", "shared casts"])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "solved in the backward"])
def test_under_autocast_they_add_up_in_float32(name, split, shares_casts):
    torch.manual_seed(0)
    plain = Net(FORMULAS[name])
    ours = copy.deepcopy(plain)
    modules.add_gradients_in_place(ours)
    if shares_casts:
        WeightCasts(torch.device("cpu")).share_in(ours)
    for tokens in torch.randint(9, (3, 2, 5)):
        with torch.autocast("cpu", torch.bfloat16):
            expected = plain(tokens)
            output = ours(tokens)
        torch.testing.assert_close(output, expected, rtol=0.02, atol=0.01)
        gradient = torch.randn_like(expected)
        expected.backward(gradient)
        backward = Backward([output])
        (backward.inputs if split else backward.whole)([gradient])
        backward.weights()
    for actual, wanted in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (actual.grad is None) == (wanted.grad is None)
        assert wanted.grad is None or (actual.grad - wanted.grad).norm() <= 1e-2 * wanted.grad.norm()


def test_no_gradient_of_a_weights_size_is_made_after_the_first():
    net, tokens = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1000)), torch.arange(2)
    modules.add_gradients_in_place(net)
    peaks = []
    for _ in range(2):
        with Meter() as meter:
            net(tokens).sum().backward()
        peaks.append(meter.peak / net[0].weight.nbytes)
    assert peaks[0] >= 2 > 0.2 > peaks[1]


def test_a_split_backward_puts_the_weight_off_and_computes_nothing_twice():
    layer, x = nn.Linear(WIDTH, WIDTH).double(), torch.randn(4, WIDTH, dtype=torch.float64, requires_grad=True)
    modules.add_gradients_in_place(layer)
    backward = Backward([output := layer(x)])
    for half, missing in ((lambda: backward.inputs([torch.ones_like(output)]), True), (backward.weights, False)):
        with FlopCounterMode(display=False) as counter:
            half()
        assert (counter.get_total_flops(), layer.weight.grad is None) == (2 * 4 * WIDTH * WIDTH, missing)


def test_a_forward_of_the_users_is_left_alone_and_a_copy_uses_its_own_weights():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    net = nn.Sequential(Doubled(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False))
    with modules.adding_gradients_in_place(net):
        assert ["forward" in vars(module) for module in net] == [False, True]
        nn.init.zeros_((twin := copy.deepcopy(net))[1].weight)
        assert not twin(torch.ones(WIDTH)).any()
    assert "forward" not in vars(net[1])


def test_a_head_that_is_multiplied_in_blocks_gives_torchs_logits(monkeypatch):
    monkeypatch.setattr(kernels, "_BLOCK_COLUMNS", 4)
    head = nn.Linear(WIDTH, 35, bias=False)
    hidden = torch.randn(2, 3, WIDTH)
    with modules.adding_gradients_in_place(head):
        logits = head(hidden)
    torch.testing.assert_close(logits, head(hidden))
