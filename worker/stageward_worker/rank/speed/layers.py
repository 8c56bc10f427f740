"""Makes a layer faster once it has been built and split: by adding its gradients in place, and by compiling it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stageward_worker.private_torch import compiler_backends, compiling, in_place_gradients, limit_compilations
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.speed.casts import WeightCasts
from stageward_worker.rank.speed.in_place_gradients.compiled import compile_with_taps
from stageward_worker.rank.speed.in_place_gradients.kernels import widens_products
from stageward_worker.rank.speed.in_place_gradients.modules import add_gradients_in_place

_MOST_COMPILATIONS = 64
"""For one forward's code, which many layers may share. Past that, torch warns and runs it as it is."""


def is_compiled(layer: nn.Module, context: RankContext) -> bool:
    """Whether `speed_up` gives this layer to `torch.compile`."""
    return context.job.compile and compiling.holds and not isinstance(layer, torch.jit.ScriptModule)


def shares_casts(layer: nn.Module, context: RankContext) -> bool:
    """Whether training casts this layer's weights once a step, and not for each micro-batch."""
    return context.job.precision == "bf16" and not is_compiled(layer, context)


def speed_up(index: int, layer: nn.Module, context: RankContext) -> list[tuple[nn.Module, str]]:
    """Speed the layer up in place. Return the attributes that this has set, each with its module."""
    in_place = index not in context.findings.plain_products
    if in_place and context.job.precision == "bf16":
        widens_products(context.device)  # No step should wait for that answer.
    if is_compiled(layer, context):
        return _compile(layer, in_place=in_place and _can_tap())
    return [(module, "forward") for module in add_gradients_in_place(layer)] if in_place else []


@contextmanager
def sped_up(index: int, layer: nn.Module, context: RankContext) -> Iterator[None]:
    """Speed the layer up, and undo that afterwards. The new attributes would keep their modules in memory."""
    attributes = speed_up(index, layer, context)
    try:
        yield
    finally:
        for module, name in attributes:
            delattr(module, name)


@contextmanager
def with_shared_casts(layer: nn.Module, context: RankContext) -> Iterator[None]:
    """Let all forwards within this use the casts that the first has made, as those of one step do."""
    earlier_forwards = {module: vars(module).get("forward") for module in layer.modules()}
    casts = WeightCasts(context.device)
    changed = casts.share_in(layer)
    try:
        yield
    finally:
        casts.clear()
        for module in changed:
            forward = earlier_forwards[module]
            if forward is None:
                del module.forward
            else:
                module.forward = forward


def _can_tap() -> bool:
    """The trial compiles a function, so only a job that compiles anyway makes it."""
    compiler_backends.try_out()
    if not compiler_backends.holds:
        warnings.warn(compiler_backends.complaint(), stacklevel=1)
    return compiler_backends.holds and in_place_gradients.holds


def _compile(layer: nn.Module, *, in_place: bool) -> list[tuple[nn.Module, str]]:
    limit_compilations(_MOST_COMPILATIONS)
    before = dict(vars(layer))
    # Each shape gets its own kernels. Dynamic ones depend on the shapes seen before, which a restart forgets.
    layer.compile(dynamic=False, backend=compile_with_taps if in_place else "inductor")
    return [(layer, name) for name, value in vars(layer).items() if value is not before.get(name)]
