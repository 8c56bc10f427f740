"""Under `precision: bf16`, casts a weight once a step, where autocast would cast it for each micro-batch.

Keeping autocast's own cache across micro-batches is not safe: it does not notice a weight that has changed, and a cast
first made under `no_grad` gives its weight no gradient. So only modules whose forward is known get shared casts. That
forward multiplies by the weight and adds the bias, both of which autocast would cast.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.private_torch import convolution_of, run_early, shared_casts, version_of
from stageward_worker.rank.parallel import data_access
from stageward_worker.rank.parallel.tensor import SPLIT_LINEARS

_KNOWN = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *SPLIT_LINEARS
_GPT2_LINEAR = "transformers.pytorch_utils", "Conv1D"


class _Cast(NamedTuple):
    """A weight's bf16 copy, and what it takes to tell whether that is still current."""

    tensor: torch.Tensor
    weight: nn.Parameter
    """Held so that no other object can get the weight's id, which is the cast's key."""
    of: tuple[int, bool]
    """The weight's version and `requires_grad` when it was cast."""


class WeightCasts:
    """The casts of one rank's weights in the step under way."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._casts: dict[int, _Cast] = {}
        """The casts made so far, by their weight's id."""
        sharing: Callable[[Any], Any] = cache(self._sharing_class)
        for module in modules if shared_casts.holds else ():
            if sharing(type(module)) is not type(module):
                module.__class__ = sharing(type(module))

    def begin_forward(self) -> None:
        """Drop the casts of weights whose `.data` is in use. They may have changed, so each forward casts them anew."""
        for weight in data_access.touched if self._casts else ():
            self._casts.pop(weight, None)

    def clear(self) -> None:
        self._casts.clear()

    def _sharing_class(self, kind: type[Any]) -> type[Any]:
        """Return a subclass in which the known forward sees casts, even if it is reached through `super().forward`.

        A class with no known forward, or with a convolution of its own, is returned as it is.
        """
        known: Any = next((base for base in kind.__mro__ if _has_known_forward(base)), None)
        if known is None or convolution_of(kind) is not convolution_of(known):
            return kind

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return known.forward(_WithCasts(module, self._cast), *args, **kwargs)

        sharing = type(kind.__name__, (known,), {"forward": forward})
        return sharing if kind is known else type(kind.__name__, (kind, sharing), {})

    def _cast(self, weight: Any) -> Any:
        if torch.compiler.is_compiling() or type(weight) is not nn.Parameter or weight.dtype != torch.float32:
            return weight
        device = weight.device.type
        in_bf16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        if not in_bf16 or torch.is_inference_mode_enabled():  # A cast made in that mode could never get a gradient.
            return weight
        state = version_of(weight), weight.requires_grad
        if (cast := self._casts.get(id(weight))) is None or cast.of != state:
            cast = self._casts[id(weight)] = _Cast(_to_bf16(weight), weight, state)
        return cast.tensor


class _WithCasts:
    """Stands in for a module as the `self` of its forward, and gives out casts for `weight` and `bias`."""

    def __init__(self, module: nn.Module, cast: Callable[[Any], Any]) -> None:
        self._module, self._cast = module, cast

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return self._cast(value) if name in ("weight", "bias") else value


def _has_known_forward(kind: type[Any]) -> bool:
    return kind in _KNOWN or (kind.__module__, kind.__name__) == _GPT2_LINEAR


def _to_bf16(weight: nn.Parameter) -> torch.Tensor:
    with torch.enable_grad():
        cast = weight.to(torch.bfloat16)
    if node := cast.grad_fn:
        # The cast's node is older than the graphs that use it, so autograd would run it last, and no gradient bucket
        # could be summed early.
        run_early(node)
    return cast
