"""Finds out whether `layer(index)` depends on the calls before it, as it does if all layers draw from one generator.

A rank builds only its own layers if it can. So one rank builds them all in order, another backwards, and they compare.
"""

import torch
from torch import nn

from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.sketches import Sketch, sketches


def build(context: RankContext, index: int) -> nn.Module:
    context.seeds.all_for("layer", index)
    return context.workload.probe_layer(index).to(context.device)


def fingerprint(context: RankContext, layer: nn.Module) -> list[Sketch]:
    """Sketch a layer's tensors and plain settings."""
    if context.workload.is_built_in:
        return []
    plain = [value for module in layer.modules() for value in vars(module).values()]
    settings = [value for value in plain if isinstance(value, int | float | str | torch.Tensor)]
    return sketches([*layer.parameters(), *layer.buffers(), *settings])


def fingerprints_backwards(context: RankContext) -> list[Sketch]:
    """Build from the last layer to the first. Return the fingerprints in order, or none if that fails."""
    indices = range(0 if context.workload.is_built_in else context.workload.num_layers)
    try:
        found = [fingerprint(context, build(context, index)) for index in reversed(indices)]
    except Exception:  # If the layers cannot be built at all, the rank that goes in order reports it.
        return []
    return [each for layer in reversed(found) for each in layer]
