"""Builds a model whose parameters take no memory, since files will give them their values.

The meta device would not do. Models make their buffers on their parameters' device, and some refuse that one.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from stageward.errors import BadInput
from stageward_worker.private_torch import changes_first_argument, gradient_hooks, tensor_without_memory, tree_map_only
from stageward_worker.tensors.placeholders import Placeholder, users_line

_CPU = torch.device("cpu")


class _Unbuilt(Placeholder):
    """A tensor on the CPU that has no values. What is computed from it has none either."""

    description = "a parameter without values"

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Any:
        return tensor_without_memory(cls, tensor.shape, tensor.dtype, _CPU)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.Tag.inplace_view not in func.tags and changes_first_argument(func) and isinstance(args[0], cls):
            return args[0]  # It is being initialised.
        try:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs or {}))
            result = func(*meta_args, **(meta_kwargs | {"device": "meta"} if "device" in meta_kwargs else meta_kwargs))
        except RuntimeError:
            raise _needs_values() from None
        if any(result is meta and not isinstance(real, cls) for meta, real in zip(meta_args, args, strict=True)):
            raise _needs_values()  # It writes to a tensor that has values.
        return tree_map_only(torch.Tensor, cls.like, result)


def _needs_values() -> BadInput:
    return BadInput(
        f"workload: {users_line()} needs a parameter's values while the model is built, but with 'weights' it has none "
        "yet. Leave that out, or remove 'weights' and load them in model()."
    )


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def lacks_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, _Unbuilt)


def without_memory(build: Callable[[], Any]) -> Any:
    """Call `build`, and take the memory from each parameter as it is given to a module. Buffers keep theirs."""
    replaced = WeakIdKeyDictionary()  # One parameter may be given to several modules.

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if nn.parameter.is_lazy(parameter) or lacks_values(parameter):
            return parameter
        if parameter not in replaced:
            replaced[parameter] = parameter_like(parameter, _Unbuilt.like(parameter))
        return replaced[parameter]

    with nn.modules.module.register_module_parameter_registration_hook(replace):
        return build()


def parameter_like(original: torch.Tensor, value: torch.Tensor) -> nn.Parameter:
    """Return a parameter with this value, and with the marks and the gradient hooks of the original."""
    parameter = nn.Parameter(value, original.requires_grad)
    vars(parameter).update(vars(original))
    for hook in gradient_hooks(original).values():
        parameter.register_hook(hook)
    return parameter


def leave_flattening_to_torch(rnn: nn.RNNBase) -> None:
    """Many a forward calls `flatten_parameters`, which needs weights that its stage may lack.

    It changes no value, and torch calls it whenever the weights are moved or replaced.
    """
    vars(rnn)["flatten_parameters"] = partial(_flatten_for_torch, rnn)


def _flatten_for_torch(rnn: nn.RNNBase) -> None:
    if sys._getframe(1).f_globals is vars(nn.modules.rnn):
        type(rnn).flatten_parameters(rnn)
