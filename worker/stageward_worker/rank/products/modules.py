"""Gives the large linear layers and embeddings within a layer a forward that uses our own functions.

The forward is set on the instance, so the module keeps its class. It falls back on the class's forward for whatever is
out of the ordinary, such as autocast, a tensor subclass, or compilation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from stageward_worker.private_torch import function_modes, is_fake, is_within_transform, own_products
from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck
from stageward_worker.rank.products.functions import Lookup, Product

SMALLEST_WEIGHT = 1 << 18
"""In elements. Below this, a function that is written in Python costs more than it saves."""


def use_own_products(layer: nn.Module) -> list[nn.Module]:
    """Return the modules that have got a new forward."""
    changed = []
    for module in layer.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.numel() >= SMALLEST_WEIGHT and (forward := _replacement(module)):
            module.forward = partial(forward, module)
            changed.append(module)
    return changed


@contextmanager
def using_own_products(layer: nn.Module) -> Iterator[None]:
    changed = use_own_products(layer)
    try:
        yield
    finally:
        for module in changed:
            del module.forward


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """Do what `functional.linear` does."""
    if weight.numel() >= SMALLEST_WEIGHT and _can_multiply(input, weight, bias):
        return Product.apply(input, weight, bias, True)  # type: ignore[no-untyped-call]
    return nn.functional.linear(input, weight, bias)


def _replacement(module: nn.Module) -> Callable[..., Any] | None:
    """Go by where the forward's code comes from, so that one which is overridden or patched is left alone."""
    forward: Any = getattr(module, "forward", None)
    if "forward" in vars(module) or not hasattr(forward, "__code__"):
        return None
    return {
        ("torch.nn.modules.linear", "Linear.forward"): _linear,
        ("transformers.pytorch_utils", "Conv1D.forward"): _gpt2_linear,
        ("torch.nn.modules.sparse", "Embedding.forward"): _embedding,
    }.get((forward.__globals__.get("__name__"), forward.__code__.co_qualname))


def _linear(module: Any, input: torch.Tensor) -> Any:
    if _can_multiply(input, module.weight, module.bias):
        return Product.apply(input, module.weight, module.bias, True)  # type: ignore[no-untyped-call]
    return type(module).forward(module, input)


def _gpt2_linear(module: Any, x: torch.Tensor) -> Any:
    if _can_multiply(x, module.weight, module.bias):
        return Product.apply(x, module.weight, module.bias, False)  # type: ignore[no-untyped-call]
    return type(module).forward(module, x)


def _embedding(module: Any, input: torch.Tensor) -> Any:
    has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
    if not has_options and _are_ordinary(input, module.weight):
        return Lookup.apply(input, module.weight, module.padding_idx)  # type: ignore[no-untyped-call]
    return type(module).forward(module, input)


def _can_multiply(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return (
        _are_ordinary(*tensors)
        and not torch.is_autocast_enabled(input.device.type)
        and all(tensor.dtype == weight.dtype for tensor in tensors)
        and weight.is_floating_point()
        and (bias is None or (bias.ndim == 1 and len(bias) in weight.shape and bias.is_contiguous()))
    )


def _are_ordinary(*tensors: torch.Tensor) -> bool:
    """Whether nothing would see or change the call that we are about to replace. Estimates run on fake tensors."""
    return (
        not torch.compiler.is_compiling()
        and own_products.holds
        and all(type(t) in (torch.Tensor, nn.Parameter) or is_fake(t) for t in tensors)
        and all(t.layout == torch.strided and not t.is_nested for t in tensors)
        and all(isinstance(mode, HostSyncCheck) for mode in function_modes())
        and not is_within_transform()
    )
