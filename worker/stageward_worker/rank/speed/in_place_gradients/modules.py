"""Gives the large linear layers and embeddings within a layer a forward that uses our own autograd functions.

That forward falls back on the class's for whatever is out of the ordinary, such as a tensor subclass or compilation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stageward_worker.private_torch import function_modes, in_place_gradients, is_fake, is_within_transform
from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck
from stageward_worker.rank.speed.forwards import EMBEDDING, GPT2_LINEAR, LINEAR, forward_origin, replace_forward
from stageward_worker.rank.speed.in_place_gradients.functions import InPlaceEmbedding, InPlaceLinear, MixedLinear
from stageward_worker.rank.speed.mixed_linear import mixed_linear

SMALLEST_WEIGHT = 1 << 18
"""In elements. Below this, a function that is written in Python costs more than it saves."""


def add_gradients_in_place(layer: nn.Module) -> list[nn.Module]:
    """Replace the forward of the layer's large linear modules and embeddings, and return those modules."""
    replacements: dict[str | None, Callable[..., Any]] = {
        LINEAR: _linear,
        GPT2_LINEAR: _gpt2_linear,
        EMBEDDING: _embedding,
    }
    changed = []
    for module in layer.modules():
        origin = forward_origin(type(module))
        if origin in replacements and "forward" not in vars(module) and _has_large_weight(module):
            replace_forward(module, replacements[origin])
            changed.append(module)
    return changed


@contextmanager
def adding_gradients_in_place(layer: nn.Module) -> Iterator[None]:
    """Do what `add_gradients_in_place` does, and undo it afterwards."""
    changed = add_gradients_in_place(layer)
    try:
        yield
    finally:
        for module in changed:
            del module.forward


def linear(input: torch.Tensor, weight: torch.Tensor, cast: torch.Tensor) -> Any:
    """Do what `functional.linear` does without a bias. `cast` is the weight in the input's type."""
    if weight.numel() >= SMALLEST_WEIGHT and weight.is_floating_point() and _are_ordinary(input, weight):
        return MixedLinear.apply(input, weight, None, True, cast.detach())  # type: ignore[no-untyped-call]
    return nn.functional.linear(input, cast)


def _has_large_weight(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.numel() >= SMALLEST_WEIGHT


def _linear(module: Any, input: torch.Tensor) -> Any:
    if _can_multiply(input, module.weight, module.bias):
        return InPlaceLinear.apply(input, module.weight, module.bias, True)  # type: ignore[no-untyped-call]
    output = mixed_linear(module, input, transposed=True)
    return type(module).forward(module, input) if output is None else output


def _gpt2_linear(module: Any, x: torch.Tensor) -> Any:
    if _can_multiply(x, module.weight, module.bias):
        return InPlaceLinear.apply(x, module.weight, module.bias, False)  # type: ignore[no-untyped-call]
    output = mixed_linear(module, x, transposed=False)
    return type(module).forward(module, x) if output is None else output


def _embedding(module: Any, input: torch.Tensor) -> Any:
    has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
    if not has_options and _are_ordinary(input, module.weight):
        return InPlaceEmbedding.apply(input, module.weight, module.padding_idx)  # type: ignore[no-untyped-call]
    return type(module).forward(module, input)


def _can_multiply(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return (
        _are_ordinary(*tensors)
        and not torch.is_autocast_enabled(input.device.type)
        and all(tensor.dtype == weight.dtype for tensor in tensors)
        and weight.is_floating_point()
        and _is_usual_bias(bias, weight)
    )


def _is_usual_bias(bias: torch.Tensor | None, weight: torch.Tensor) -> bool:
    return bias is None or (bias.ndim == 1 and len(bias) in weight.shape and bias.is_contiguous())


def _are_ordinary(*tensors: torch.Tensor) -> bool:
    """Whether nothing would see or change the call that we are about to replace. Estimates run on fake tensors."""
    return (
        not torch.compiler.is_compiling()
        and in_place_gradients.holds
        and all(type(t) in (torch.Tensor, nn.Parameter) or is_fake(t) for t in tensors)
        and all(t.layout == torch.strided and not t.is_nested for t in tensors)
        and all(isinstance(mode, HostSyncCheck) for mode in function_modes())
        and not is_within_transform()
    )
