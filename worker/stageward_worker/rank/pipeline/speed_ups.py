"""Makes a layer faster once it has been built and split: by compiling it, or else by our own products."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stageward_worker.private_torch import compiling, limit_compilations
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.products.modules import use_own_products

_MOST_COMPILATIONS = 64
"""For one forward's code, which many layers may share. Past that, torch warns and runs it as it is."""


def speed_up(index: int, layer: nn.Module, context: RankContext) -> list[tuple[nn.Module, str]]:
    """Return the attributes that have been set, each with its module."""
    if context.job.compile and compiling.holds and not isinstance(layer, torch.jit.ScriptModule):
        # Each shape gets its own kernels. Dynamic ones depend on the shapes seen before, which a restart forgets.
        limit_compilations(_MOST_COMPILATIONS)
        before = dict(vars(layer))
        layer.compile(dynamic=False)
        return [(layer, name) for name, value in vars(layer).items() if value is not before.get(name)]
    return [] if index in context.findings.plain_products else [(m, "forward") for m in use_own_products(layer)]


@contextmanager
def sped_up(index: int, layer: nn.Module, context: RankContext) -> Iterator[None]:
    """Undo it afterwards. The new attributes refer to their modules, which would keep those in memory."""
    attributes = speed_up(index, layer, context)
    try:
        yield
    finally:
        for module, name in attributes:
            delattr(module, name)
