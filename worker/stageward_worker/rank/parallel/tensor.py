"""Linear layers split by column or by row over a tensor group."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.streams import DEFAULT_STREAM, CollectiveKind
from stageward_worker.private_torch import in_place_gradients, own_parameters, version_of
from stageward_worker.rank.comm.groups import MonitoredGroup
from stageward_worker.rank.speed.in_place_gradients.functions import (
    MixedLinear,
    is_wanted,
    parameter_gradients,
    rows_of,
    saved_factors,
)
from stageward_worker.rank.speed.in_place_gradients.kernels import matmul
from stageward_worker.rank.speed.in_place_gradients.modules import linear


class TensorGroup:
    """A rank's place in its tensor group. Split layers outlive an attempt, so each attempt sets `peers` anew."""

    peers: MonitoredGroup

    def __init__(self, index: int = 0, size: int = 1) -> None:
        self.index = index
        self.size = size
        self.backward_stream = DEFAULT_STREAM
        self.shared_inputs: dict[object, tuple[torch.Tensor, torch.Tensor, _InputGradient]] = {}
        """The inputs that column splits have read since the last row split, each with what its readers share."""


@dataclass
class Splits:
    """How tensor parallelism treats a rank's parameters, by their names."""

    dimensions: dict[str, int] = field(default_factory=dict)
    """For each parameter that is split, the dimension along which it is cut."""
    partial: set[str] = field(default_factory=set)
    """Parameters that every rank has whole but applies only to its slice, so that their gradients have to be summed."""

    def update(self, other: "Splits") -> None:
        self.dimensions |= other.dimensions
        self.partial |= other.partial


def matches(index: int, layer: nn.Module, rules: Mapping[str, str]) -> Iterator[tuple[str, nn.Module, str]]:
    """For each module of the layer that a pattern names, yield its path, the module, and the first such pattern."""
    for path, module in list(layer.named_modules()):
        name = f"{index}.{path}".rstrip(".")
        patterns = [pattern for pattern in rules if fnmatchcase(name, pattern)]
        if patterns:
            yield path, module, patterns[0]


def split_layer(index: int, layer: nn.Module, rules: Mapping[str, str], group: TensorGroup) -> Splits:
    """Replace the layer's matching linear modules, in place, with this rank's slices. Return what was split."""
    splits = Splits()
    for path, module, pattern in matches(index, layer, rules):
        name = f"{index}.{path}".rstrip(".")
        kind = rules[pattern]
        if kind == "partial":
            splits.partial.update(key for key, _ in module.named_parameters(prefix=name))
            continue
        if not isinstance(module, nn.Linear) or not path:
            raise BadInput(
                f"workload: tensor_parallel names {name}, which is no nn.Linear within a layer. Narrow '{pattern}'."
            )
        part = _ColumnLinear(module, group, name) if kind == "column" else _RowLinear(module, group, name)
        layer.set_submodule(path, part)
        splits.dimensions[f"{name}.weight"] = part.dimension
        if kind == "column" and module.bias is not None:
            splits.dimensions[f"{name}.bias"] = 0
    return splits


class _SplitLinear(nn.Linear):
    """This rank's slice of an `nn.Linear`, cut along the `dimension` of the weight that a subclass sets."""

    dimension: int

    def __init__(self, whole: nn.Linear, group: TensorGroup, name: str) -> None:
        width = whole.weight.shape[self.dimension]
        if width % group.size:
            features = "outputs" if self.dimension == 0 else "inputs"
            raise BadInput(
                f"tensor_parallel.ranks: {name} has {width} {features}, which {group.size} ranks do not divide. "
                "Choose a count that does."
            )
        self._group = group
        self._name = name
        weight = self._slice(whole.weight, self.dimension)
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self.bias = whole.bias
        if self.dimension == 0 and whole.bias is not None:
            self.bias = self._slice(whole.bias, 0)

    def _slice(self, whole: torch.Tensor, dimension: int) -> nn.Parameter:
        own = whole.detach().chunk(self._group.size, dimension)[self._group.index]
        piece = nn.Parameter(own.clone(memory_format=torch.contiguous_format), whole.requires_grad)
        vars(piece).update(vars(whole))  # Optimizers read marks such as `_no_weight_decay`.
        return piece


class _ColumnLinear(_SplitLinear):
    """Each rank has some of the outputs. The gradient of the input is summed over the group."""

    dimension = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> Any:
        weight, cast = _weight_and_cast(self, input)
        bias = None if self.bias is None else self.bias.to(cast.dtype)
        if not in_place_gradients.holds:
            summed = _SummedInput.apply(input.to(cast.dtype), _InputGradient(self._group, self._name))  # type: ignore[no-untyped-call]
            return nn.functional.linear(summed, cast, bias)
        if not (input.requires_grad and torch.is_grad_enabled()):
            return MixedLinear.apply(input.to(cast.dtype), weight, bias, True, cast.detach())  # type: ignore[no-untyped-call]
        key = id(input), version_of(input), cast.dtype
        if key not in self._group.shared_inputs:
            total = _InputGradient(self._group, self._name)
            self._group.shared_inputs[key] = input, _SharedInput.apply(input.to(cast.dtype), total), total  # type: ignore[no-untyped-call]
        _, shared, total = self._group.shared_inputs[key]
        total.readers += 1
        return _ColumnMatmul.apply(shared, weight, bias, total, cast.detach())  # type: ignore[no-untyped-call]


def _weight_and_cast(module: _SplitLinear, input: torch.Tensor) -> tuple[Any, torch.Tensor]:
    """Return the weight that gets the gradient, and the same in the type that the product is computed in."""
    cast: torch.Tensor = module.weight  # Where a step shares its casts, this is one already.
    if torch.is_autocast_enabled(input.device.type) and cast.dtype != torch.float64:
        cast = cast.to(torch.get_autocast_dtype(input.device.type))
    return own_parameters(module)["weight"], cast


class _InputGradient:
    """Adds up the gradients that several column splits give one input, so that one all-reduce serves them all."""

    def __init__(self, group: TensorGroup, name: str) -> None:
        self._group = group
        self._name = name
        self.readers = 0
        self._added = 0
        self._sum: torch.Tensor | None = None

    def add(self, gradient: torch.Tensor) -> bool:
        """Return whether that was the last reader's."""
        self._sum = gradient if self._sum is None else self._sum.add_(gradient)
        self._added += 1
        return self._added == self.readers

    @contextmanager
    def summing(self) -> Iterator[torch.Tensor | None]:
        """Sum what has been added over the group, while the block runs. The result is there after the block."""
        gradient = self._sum
        self._sum = None
        self._added = 0
        if gradient is None:
            yield None
            return
        peers = self._group.peers
        purpose = f"the backward all-reduce of {self._name}"
        stream = self._group.backward_stream
        pending = peers.start(CollectiveKind.TENSOR_BACKWARD, purpose, peers.communicator.all_reduce, gradient, stream)
        yield gradient
        peers.wait(pending)


class _SharedInput(torch.autograd.Function):
    """Comes before the column splits of one input. If the output of one goes unused, this sums for the others."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, total: _InputGradient) -> Any:
        ctx.set_materialize_grads(False)
        ctx.total = total
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        with ctx.total.summing() as rest:
            return rest if gradient is None else gradient, None


class _SummedInput(_SharedInput):
    """Comes before one column split that torch's own `linear` computes, and sums the gradient of its input."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if gradient is not None:
            ctx.total.add(gradient.clone(memory_format=torch.contiguous_format))
        return _SharedInput.backward(ctx, None)


class _ColumnMatmul(MixedLinear):
    """The last of an input's readers starts the all-reduce before it computes its weight's gradient.

    With `backward_stream: side`, the two therefore overlap.
    """

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, total: Any, cast: Any) -> Any:  # type: ignore[override]
        ctx.total = total
        return MixedLinear.forward(ctx, input, weight, bias, True, cast)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, cast = saved_factors(ctx)
        rows = rows_of(gradient)
        is_last = is_wanted(ctx, 0) and ctx.total.add(matmul(rows, cast).view(ctx.shape))
        with ctx.total.summing() if is_last else nullcontext() as input_gradient:
            return input_gradient, *parameter_gradients(ctx, input, rows), None, None


class _RowLinear(_SplitLinear):
    """Each rank has some of the inputs. The output is summed over the group."""

    dimension = 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: torch.Tensor) -> Any:
        self._group.shared_inputs.clear()
        weight, cast = _weight_and_cast(self, input)
        output = linear(input.to(cast.dtype), weight, cast)
        peers = self._group.peers
        # The gradient of a sum is that of each term, so autograd need not know of it.
        peers.run(
            CollectiveKind.TENSOR_FORWARD,
            f"the forward all-reduce of {self._name}",
            peers.communicator.all_reduce,
            output.data,
        )
        return output if self.bias is None else output + self.bias.to(output.dtype)


SPLIT_LINEARS = _ColumnLinear, _RowLinear
