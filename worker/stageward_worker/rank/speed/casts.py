"""Under `precision: bf16`, casts a weight once a step, where autocast would cast it for each micro-batch.

Keeping autocast's own cache across micro-batches is not safe: it does not notice a weight that has changed, and a cast
first made under `no_grad` gives its weight no gradient. So casts are shared only where a linear module or a convolution
multiplies by its weight and adds its bias, both of which autocast would cast.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageward_worker.private_torch import convolution_of, is_within_transform, run_early, shared_casts, version_of
from stageward_worker.rank.parallel.tensor import SPLIT_LINEARS
from stageward_worker.rank.speed.forwards import (
    GPT2_LINEAR,
    LINEAR,
    FastForward,
    forward_origin,
    has_users_forward,
    replace_forward,
)
from stageward_worker.rank.speed.mixed_linear import mixed_linear
from stageward_worker.rank.state.data_uses import DataUses

_CONVOLUTIONS: dict[str | None, type] = {
    f"torch.nn.modules.conv.{kind.__name__}.forward": kind for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
}


class _Cast(NamedTuple):
    """A weight's bf16 copy, and what it takes to tell whether that is still current."""

    tensor: torch.Tensor
    weight: nn.Parameter
    """Held so that no other object can get the weight's id, which is the cast's key."""
    made_from: tuple[int, bool, torch.dtype]
    """The weight's version, `requires_grad` and type when it was cast."""


class WeightCasts:
    """The casts of one rank's weights in the step under way."""

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._casts: dict[int, _Cast] = {}
        """The casts made so far, by their weight's id."""

    def share_in(self, layer: nn.Module) -> list[nn.Module]:
        """Make the layer's linear modules and convolutions use these casts, and return those modules."""
        if not shared_casts.holds:
            return []

        # These are closures and no methods, so that a copy of the module does not copy the casts.
        def known_forward(module: nn.Module, usual_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self._can_share_now():
                return usual_forward(*args, **kwargs)
            return type(module).forward(_WithCasts(module, self.cast), *args, **kwargs)

        def large_forward(
            module: nn.Module, usual_forward: Callable[..., Any], transposed: bool, /, *args: Any, **kwargs: Any
        ) -> Any:
            is_usual_call = len(args) == 1 and not kwargs
            output = mixed_linear(module, args[0], transposed, self.cast) if is_usual_call else None
            return known_forward(module, usual_forward, *args, **kwargs) if output is None else output

        def overridden_forward(_: nn.Module, usual_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self._can_share_now():
                return usual_forward(*args, **kwargs)
            with _CastsInMatmuls(self._can_share_now, self.cast):
                return usual_forward(*args, **kwargs)

        changed = []
        for module in layer.modules():
            if has_users_forward(module):
                continue
            origin = forward_origin(type(module))
            adds_in_place = isinstance(module.forward, FastForward)
            if adds_in_place and origin in (LINEAR, GPT2_LINEAR):
                replace_forward(module, large_forward, module.forward, origin == LINEAR)
                changed.append(module)
            elif _has_known_forward(type(module)):
                replace_forward(module, known_forward, module.forward)
                changed.append(module)
            elif any(map(_has_known_forward, type(module).__mro__)):
                replace_forward(module, overridden_forward, module.forward)
                changed.append(module)
        return changed

    def cast(self, weight: Any) -> Any:
        """Return the shared cast of a float32 parameter on this device, and anything else as it is."""
        if type(weight) is not nn.Parameter:
            return weight
        state = version_of(weight), weight.requires_grad, weight.dtype
        cast = self._casts.get(id(weight))
        if cast is None or cast.made_from != state:
            if weight.dtype != torch.float32 or weight.device.type != self._device_type:
                return weight
            if torch.is_inference_mode_enabled():  # A cast made in that mode could never get a gradient.
                return weight
            cast = _Cast(_to_bf16(weight), weight, state)
            self._casts[id(weight)] = cast
        return cast.tensor

    def drop_stale(self, data_uses: DataUses) -> None:
        """Before a forward, drop the casts of weights whose `.data` is in use, since those may have changed."""
        if self._casts:
            for weight_id in data_uses.parameter_ids:
                self._casts.pop(weight_id, None)

    def clear(self) -> None:
        self._casts.clear()

    def _can_share_now(self) -> bool:
        if torch.compiler.is_compiling() or is_within_transform():
            return False
        device = self._device_type
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


class _WithCasts:
    """Stands in for a module as the `self` of its forward, and gives out casts for `weight` and `bias`."""

    def __init__(self, module: nn.Module, cast: Callable[[Any], Any]) -> None:
        self._module = module
        self._cast = cast

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return self._cast(value) if name in ("weight", "bias") else value


class _CastsInMatmuls(TorchFunctionMode):
    """Puts casts in the place of the parameters that a matrix multiplication or a convolution is called with.

    It serves a subclass with a forward of its own, which may need the float32 weight for something else. It takes
    longer than `_WithCasts`, since it sees every call into torch.
    """

    _MATMULS = (nn.functional.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d)

    def __init__(self, can_share_now: Callable[[], bool], cast: Callable[[Any], Any]) -> None:
        super().__init__()
        self._can_share_now = can_share_now
        self._cast = cast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._MATMULS and self._can_share_now():
            args = [self._cast(argument) for argument in args]
        return func(*args, **(kwargs or {}))


def _has_known_forward(kind: type) -> bool:
    origin = forward_origin(kind)
    if origin in _CONVOLUTIONS:  # A subclass may do more with the weight in the method that the forward hands it to.
        return convolution_of(kind) is convolution_of(_CONVOLUTIONS[origin])
    return origin in (LINEAR, GPT2_LINEAR) or kind in SPLIT_LINEARS


def _to_bf16(weight: nn.Parameter) -> torch.Tensor:
    with torch.enable_grad():
        cast = weight.to(torch.bfloat16)
    if cast.grad_fn:
        # The cast's node is older than the graphs that use it, so autograd would run it last, and no gradient bucket
        # could be summed early.
        run_early(cast.grad_fn)
    return cast
