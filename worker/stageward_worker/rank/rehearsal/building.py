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
    weights = [data_of(parameter) for parameter in layer.parameters() if parameter.requires_grad]
    small_weights = list(filter(_is_small, weights))
    originals = [weight.clone() for weight in small_weights]
    for weight in small_weights:
        weight.copy_(_ordinary_values(weight, generator))
    try:
        yield
    finally:
        for weight, original in zip(small_weights, originals, strict=True):
            weight.copy_(original)


def _ordinary_values(weight: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return positive values for a gate or a bias, and for a matrix what `nn.Linear` would start with."""
    around_one = torch.rand(weight.shape, generator=generator) + 0.5
    if weight.ndim < 2:
        return around_one / 4
    fan_in = weight[0].numel()
    return (around_one - 1) * 2 / float(fan_in**0.5)


def _is_small(weight: torch.Tensor) -> bool:
    if not weight.is_floating_point() or weight.layout != torch.strided or weight.numel() == 0:
        return False
    return all(abs(float(bound)) < _SMALL_WEIGHT for bound in weight.aminmax())


def layer_fingerprints(context: RankContext, layer: nn.Module) -> list[Fingerprint]:
    """Fingerprint a layer's tensors and plain settings."""
    if not context.workload.may_build_in_order:
        return []
    settings = []
    for module in layer.modules():
        settings += [value for value in vars(module).values() if isinstance(value, int | float | str | torch.Tensor)]
    return fingerprints([*layer.parameters(), *layer.buffers(), *settings])


def fingerprints_backwards(context: RankContext) -> list[Fingerprint]:
    """Build from the last layer to the first. Return the fingerprints in order, or none if that fails."""
    if not context.workload.may_build_in_order:
        return []
    in_order: list[Fingerprint] = []
    try:
        for index in reversed(range(context.workload.num_layers)):
            in_order = layer_fingerprints(context, build(context, index)) + in_order
    except Exception:  # If the layers cannot be built at all, the rank that goes in order reports it.
        return []
    return in_order
