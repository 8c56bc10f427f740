"""Compiled layers whose large weights get their gradients in place, against torch's own."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stageward_worker.rank.speed.in_place_gradients import compiled, functions, modules
from tests.support.matrices import sampled
from tests.worker.rank.speed.test_in_place_gradients import Net


@pytest.fixture(autouse=True)
def _every_weight_is_large(monkeypatch):
    monkeypatch.setattr(modules, "SMALLEST_WEIGHT", 1)
    torch.compiler.reset()


@pytest.fixture(params=["traced", pytest.param("inductor", marks=[pytest.mark.full, pytest.mark.processes])])
def _compiler(monkeypatch, request):
    """Without Inductor the backward is still traced, but no kernel has to be built."""
    if request.param == "traced":
        monkeypatch.setattr(compiled, "compile_with_inductor", torch._dynamo.lookup_backend("aot_eager"))


def tied(net, x):
    return net.head(net.gpt2(net.linear(x).relu_()))


def with_a_tangent(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net.linear(forward_ad.make_dual(x, x.cos()))).tangent


def partly_without_gradients(net, x):
    with torch.no_grad():
        scale = net.linear(x)
    net.head(x)
    return net.gpt2(x) * scale


FORMULAS = {
    "tied": tied,
    "the same use twice": lambda net, x: net.linear(x) + net.linear(x),
    "also used otherwise": lambda net, x: net.linear(net.linear(x)) @ net.linear.weight,
    "vector, and no rows": lambda net, x: net.linear(x[0, 0]) + net.linear(x[:0]).sum(),
    "strided": lambda net, x: net.linear(x.transpose(0, 1)[::2]).transpose(0, 2),
    "mapped": lambda net, x: torch.vmap(net.linear)(x),
    "differentiated": lambda net, x: torch.func.grad(lambda x: net.linear(x).sin().sum())(x),
    "with a tangent": with_a_tangent,
    "scaled": lambda net, x: torch.addmm(x[0], x[1], net.gpt2.weight, alpha=3),
    "padded from the end": lambda net, x: x + functional.embedding(torch.arange(1, 6), net.gpt2.weight, -1),
    "by frequency": lambda net, x: x + functional.embedding(torch.arange(5) // 2, net.gpt2.weight, None, None, 2, True),
    "partly without gradients": partly_without_gradients,
}


def twins(formula):
    torch.manual_seed(0)
    plain = Net(formula)
    ours = copy.deepcopy(plain)
    ours.compile(dynamic=False, backend=compiled.compile_with_taps)
    return plain, ours


def assert_same_gradients(plain, ours, run=nn.Module.__call__, tolerance=1e-5):
    for tokens in torch.randint(9, (3, 2, 5)):
        expected = run(plain, tokens)
        gradient = torch.randn_like(expected)
        expected.backward(gradient)
        run(ours, tokens).backward(gradient)
    for actual, wanted in zip(ours.parameters(), plain.parameters(), strict=True):
        if wanted.grad is None:
            assert actual.grad is None
        else:
            assert (actual.grad - wanted.grad).norm() <= tolerance * wanted.grad.norm()


def in_bf16(net, tokens):
    with torch.autocast("cpu", torch.bfloat16):
        return net(tokens)


def recomputed(net, tokens):
    return checkpoint(net, tokens, use_reentrant=False)


@pytest.mark.usefixtures("_compiler")
@pytest.mark.parametrize("name", sampled(list(FORMULAS), every=2))
def test_three_microbatches_add_up_to_autograds_gradients(name):
    assert_same_gradients(*twins(FORMULAS[name]))


@pytest.mark.usefixtures("_compiler")
@pytest.mark.parametrize(("run", "tolerance"), [(in_bf16, 2e-2), (recomputed, 1e-5)])
def test_each_product_is_added_in_place_to_a_float32_sum(monkeypatch, run, tolerance):
    sums = []
    add = functions.add_weight_gradient
    monkeypatch.setattr(functions, "add_weight_gradient", lambda *args: add(*args) or sums.append(args[0].grad.dtype))
    assert_same_gradients(*twins(tied), run, tolerance)
    assert sums == [torch.float32] * 9


@pytest.mark.usefixtures("_compiler")
def test_a_hook_that_is_added_after_compiling_sees_the_gradient():
    plain, ours = twins(tied)
    assert_same_gradients(plain, ours)
    for net in (plain, ours):
        net.linear.weight.register_hook(lambda gradient: 3 * gradient)
    assert_same_gradients(plain, ours)


@pytest.mark.usefixtures("_compiler")
def test_a_gradient_that_is_asked_for_is_returned_and_none_is_added():
    plain, ours = twins(tied)
    tokens = torch.randint(9, (2, 5))
    expected, actual = (torch.autograd.grad(net(tokens).sum(), net.gpt2.weight) for net in (plain, ours))
    torch.testing.assert_close(actual, expected)
    assert all(parameter.grad is None for parameter in ours.parameters())


@pytest.mark.usefixtures("_compiler")
def test_a_graph_that_enables_gradients_itself_gives_the_weights_theirs():
    def enabling(net, x):
        with torch.enable_grad():
            return net.linear(x)

    assert_same_gradients(*twins(enabling), torch.no_grad()(nn.Module.__call__))
