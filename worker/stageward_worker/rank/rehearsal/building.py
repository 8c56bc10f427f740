"""Finds out whether `layer(index)` depends on the calls before it, as it does if all layers draw from one generator.

A rank builds only its own layers if it can. So one rank builds them all in order, another backwards, and they compare.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stageward_worker.private_torch import data_of
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.tensors.fingerprints import Fingerprint, fingerprints

_SMALL_WEIGHT = 1e-3


def build(context: RankContext, index: int) -> nn.Module:
    context.seeds.all_for("layer", index)
    return context.workload.probe_layer(index).to(context.device)


@contextmanager
def as_if_trained(layer: nn.Module) -> Iterator[None]:
    """Give ordinary values to the parameters that start at or near zero, as a gate or an adapter does.

    Until training has moved them, they hide all that the layer does behind them.
    """
    generator = torch.Generator().manual_seed(0)
    trainable = [data_of(p) for p in layer.parameters() if p.requires_grad and p.is_floating_point() and p.numel()]
    small = [(weight, weight.clone()) for weight in trainable if weight.layout == torch.strided and _is_small(weight)]
    for weight, _ in small:
        values = torch.rand(weight.shape, generator=generator) + 0.5
        weight.copy_(values / 4 if weight.ndim < 2 else (values - 1) * 2 / weight[0].numel() ** 0.5)
    try:
        yield
    finally:
        for weight, first in small:
            weight.copy_(first)


def _is_small(weight: torch.Tensor) -> bool:
    return all(abs(float(bound)) < _SMALL_WEIGHT for bound in weight.aminmax())


def layer_fingerprints(context: RankContext, layer: nn.Module) -> list[Fingerprint]:
    """Fingerprint a layer's tensors and plain settings."""
    if context.workload.is_built_in:
        return []
    plain = [value for module in layer.modules() for value in vars(module).values()]
    settings = [value for value in plain if isinstance(value, int | float | str | torch.Tensor)]
    return fingerprints([*layer.parameters(), *layer.buffers(), *settings])


def fingerprints_backwards(context: RankContext) -> list[Fingerprint]:
    """Build from the last layer to the first. Return the fingerprints in order, or none if that fails."""
    indices = range(0 if context.workload.is_built_in else context.workload.num_layers)
    try:
        found = [layer_fingerprints(context, build(context, index)) for index in reversed(indices)]
    except Exception:  # If the layers cannot be built at all, the rank that goes in order reports it.
        return []
    return [each for layer in reversed(found) for each in layer]
