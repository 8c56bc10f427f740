"""Activation recomputation: a layer keeps only its inputs, and runs its forward again in the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stageward_worker.private_torch import tree_map_only


def run_recomputed(layer: nn.Module, arguments: tuple[Any, ...], seed: Callable[[], object]) -> Any:
    """Run a layer without keeping its activations. The second run sees the buffers as the first found them."""
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        seed()
        inputs = tree_map_only(torch.Tensor, torch.clone, inputs)  # The layer may change them in place.
        if has_run:
            return torch.func.functional_call(layer, buffers, inputs)
        has_run = True
        return layer(*inputs)

    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
