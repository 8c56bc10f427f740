"""Lets the two factors of a weight's gradient out of a compiled backward, and multiplies them outside of it.

A compiled graph can only return a gradient, and not add it to the step's sum. So for each use of a large weight, the
graph gets two more inputs, the *taps*, which take no memory and are never read. As their gradients it returns the use's
input, and the gradient of its output. `WeightTaps` has made the taps, and so receives both.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from stageward_worker.private_torch import is_within_transform
from stageward_worker.rank.speed.in_place_gradients.functions import lookup_gradient, product_gradient


class WeightLayout(Enum):
    """What the rows of a weight stand for."""

    OUTPUTS = auto()
    INPUTS = auto()
    INDICES = auto()


class WeightUse(NamedTuple):
    """One product with a weight, or one lookup in it."""

    layout: WeightLayout
    weight_shape: torch.Size
    output_elements: int
    dtype: torch.dtype
    """That of the output, which under autocast is not the weight's."""
    device: torch.device
    padding_index: int | None = None

    def new_taps(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tap for the input, and that for the output's gradient. Each has a row for each token."""
        inputs, outputs = reversed(self.weight_shape) if self.layout is WeightLayout.OUTPUTS else self.weight_shape
        rows = self.output_elements // outputs
        gradient_tap = self._hollow(rows, outputs, self.dtype)
        if self.layout is WeightLayout.INDICES:  # A gradient cannot be an integer, but float64 holds any index.
            return self._hollow(rows, 1, torch.float64), gradient_tap
        return self._hollow(rows, inputs, self.dtype), gradient_tap

    def _hollow(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided((rows, columns), (0, 0), dtype=dtype, device=self.device)


class WeightTaps(torch.autograd.Function):
    """Runs before the graph and makes the taps of one use. Its backward computes the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, use: WeightUse) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.use = use
        return use.new_taps()

    @staticmethod
    def backward(ctx: Any, input: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if gradient is None:
            return None, None
        use = ctx.use
        node = ctx.next_functions[0][0]
        if use.layout is WeightLayout.INDICES:
            return lookup_gradient(node, use.weight_shape, input.flatten().long(), gradient, use.padding_index), None
        factors = (gradient.T, input) if use.layout is WeightLayout.OUTPUTS else (input.T, gradient)
        return product_gradient(node, *factors), None


def without_gradient(weight: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """Within the graph, this comes before the use."""
    return weight.detach() if _can_tap(input) else weight


def tapped(output: torch.Tensor, input: torch.Tensor, input_tap: torch.Tensor, gradient_tap: torch.Tensor) -> Any:
    """Within the graph, this comes after the use."""
    if not _can_tap(input):
        return output
    rows = input.detach().to(input_tap.dtype).reshape(input_tap.shape)
    return _Tapped.apply(output, rows, input_tap, gradient_tap)  # type: ignore[no-untyped-call]


def _can_tap(input: torch.Tensor) -> bool:
    """A derivative that the graph itself takes depends on the weight in a way that the taps would miss."""
    return not is_within_transform() and unpack_dual(input, level=0).tangent is None


class _Tapped(torch.autograd.Function):
    """Passes an output on, and gives the taps their gradients. The compiler traces it, and leaves no kernel of it."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, rows: torch.Tensor, _: Any, gradient_tap: torch.Tensor) -> Any:
        ctx.save_for_backward(rows)
        ctx.shape = gradient_tap.shape
        return output.clone()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, None, ctx.saved_tensors[0], gradient.reshape(ctx.shape)
