"""Linear layers split by column or by row over a tensor group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stageward.errors import BadInput
from stageward.streams import DEFAULT_STREAM, CollectiveKind
from stageward_worker.rank.comm.groups import MonitoredGroup


class TensorGroup:
    """A rank's place in its tensor group. Split layers outlive an attempt, so each attempt sets `peers` anew."""

    peers: MonitoredGroup

    def __init__(self, index: int = 0, size: int = 1) -> None:
        self.index, self.size = index, size
        self.backward_stream = DEFAULT_STREAM


@dataclass
class Splits:
    """How tensor parallelism treats a rank's parameters, by their names."""

    dimensions: dict[str, int] = field(default_factory=dict)
    """For each parameter that is split, the dimension along which it is cut."""
    partial: set[str] = field(default_factory=set)
    """Parameters that every rank has whole but applies only to its slice, so that their gradients have to be summed."""


def matches(index: int, layer: nn.Module, rules: Mapping[str, str]) -> Iterator[tuple[str, nn.Module, str]]:
    """For each module of the layer that a pattern names, yield its path, the module, and the first such pattern."""
    for path, module in list(layer.named_modules()):
        if pattern := next((pattern for pattern in rules if fnmatchcase(f"{index}.{path}".rstrip("."), pattern)), None):
            yield path, module, pattern


def split_layer(index: int, layer: nn.Module, rules: Mapping[str, str], group: TensorGroup) -> Splits:
    """Replace the layer's matching linear modules, in place, with this rank's slices. Return what was split."""
    splits = Splits()
    for path, module, pattern in matches(index, layer, rules):
        name, kind = f"{index}.{path}".rstrip("."), rules[pattern]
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
        if (width := whole.weight.shape[self.dimension]) % group.size:
            raise BadInput(
                f"tensor_parallel.ranks: {name} has {width} {('outputs', 'inputs')[self.dimension]}, which "
                f"{group.size} ranks do not divide. Choose a count that does."
            )
        self._group, self._name = group, name
        weight = self._slice(whole.weight, self.dimension)
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self.bias = whole.bias if self.dimension or whole.bias is None else self._slice(whole.bias, 0)

    def _slice(self, whole: torch.Tensor, dimension: int) -> nn.Parameter:
        own = whole.detach().chunk(self._group.size, dimension)[self._group.index]
        piece = nn.Parameter(own.clone(memory_format=torch.contiguous_format), whole.requires_grad)
        vars(piece).update(vars(whole))  # Optimizers read marks such as `_no_weight_decay`.
        return piece


class _ColumnLinear(_SplitLinear):
    """Each rank has some of the outputs. The gradient of the input is summed over the group."""

    dimension = 0

    def forward(self, input: torch.Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if torch.is_autocast_enabled(kind := input.device.type) and weight.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
            input, weight, bias = input.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)  # type: ignore[assignment]
        return _ColumnProduct.apply(input, weight, bias, self._group, self._name)  # type: ignore[no-untyped-call]


class _ColumnProduct(torch.autograd.Function):
    """A linear function whose backward starts the input gradient's all-reduce before it computes the weight's.

    With `backward_stream: side`, the all-reduce and the weight gradient therefore overlap.
    """

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, group: TensorGroup, name: str) -> Any:
        ctx.save_for_backward(input, weight)
        ctx.group, ctx.layer_name = group, name
        return functional.linear(input, weight, bias).detach()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (input, weight), peers = ctx.saved_tensors, ctx.group.peers
        wants_input, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        rows, of_input = gradient.reshape(-1, gradient.shape[-1]), None
        if wants_input:
            of_input = (rows @ weight).view(input.shape)
            purpose = f"the backward all-reduce of {ctx.layer_name}"
            summing = peers.start(
                CollectiveKind.TENSOR_BACKWARD,
                purpose,
                peers.communicator.all_reduce,
                of_input,
                ctx.group.backward_stream,
            )
        of_weight = rows.T @ input.reshape(-1, input.shape[-1]) if wants_weight else None
        of_bias = rows.sum(0) if wants_bias else None
        if wants_input:
            peers.wait(summing)
        return of_input, of_weight, of_bias, None, None


class _RowLinear(_SplitLinear):
    """Each rank has some of the inputs. The output is summed over the group."""

    dimension = 1

    def forward(self, input: torch.Tensor) -> Any:
        output, peers = functional.linear(input, self.weight), self._group.peers
        # The gradient of a sum is that of each term, so autograd need not know of it.
        peers.run(
            CollectiveKind.TENSOR_FORWARD,
            f"the forward all-reduce of {self._name}",
            peers.communicator.all_reduce,
            output.data,
        )
        return output if self.bias is None else output + self.bias.to(output.dtype)


SPLIT_LINEARS = _ColumnLinear, _RowLinear
