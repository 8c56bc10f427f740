"""Finds the rank and the layer in which a step's first value that is not finite arose.

By the commit such a value has reached every layer, and a faulty GPU would not make it again in a replay. So every
step keeps the sum of each layer's output and of that output's gradient. On a GPU they are read only if the loss or a
gradient is not finite.
"""

import cmath
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stageward.topology import Topology
from stageward.wording import describe_layer
from stageward_worker.private_torch import hook_first, tree_leaves
from stageward_worker.workloads.contract import layer_of

_SUMMED = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


class Origin(NamedTuple):
    """The rank to blame, and the sentence that says why."""

    rank: int
    cause: str


class _Sum(NamedTuple):
    """The sum of the elements of a layer's output, or of that output's gradient."""

    layer: int
    microbatch: int
    total: torch.Tensor


class _NonFinite(NamedTuple):
    """A layer's output, or its gradient, that is not finite. Sorts in the forward's order, so `min` gives the first."""

    layer: int
    microbatch: int
    is_nan: bool
    rank: int


class RankEvidence(NamedTuple):
    """What one rank knows of a step that is not finite."""

    layers: list[int]
    """The layers that the rank holds."""
    outputs: list[_NonFinite]
    output_gradients: list[_NonFinite]
    parameter_gradients: list[str]
    """The parameters whose gradients are not finite, after the replicas have summed them."""
    before_sum: list[str]
    """The parameters whose gradients may not have been finite on this rank before that sum."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "RankEvidence":
        layers, outputs, output_gradients, parameter_gradients, before_sum = fields
        outputs = [_NonFinite(*output) for output in outputs]
        output_gradients = [_NonFinite(*gradient) for gradient in output_gradients]
        return cls(layers, outputs, output_gradients, parameter_gradients, before_sum)


class LayerSums:
    """One step's sums on this rank."""

    def __init__(self) -> None:
        self._outputs: list[_Sum] = []
        self._gradients: list[_Sum] = []

    def clear(self) -> None:
        self._outputs.clear()
        self._gradients.clear()

    def follow(self, microbatch: int, layer: int, inputs: Sequence[Any], output: Any) -> None:
        """Sum a layer's output now, and that output's gradient in the backward."""

        def note_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None and _is_summed(gradient):
                _add_sum(self._gradients, layer, microbatch, gradient)

        for tensor in _results(inputs, output):
            _add_sum(self._outputs, layer, microbatch, tensor)
            if tensor.grad_fn:  # What the layer's own hooks do to the gradient is its doing, so they come later.
                hook_first(tensor, note_gradient)

    def non_finite_outputs(self, rank: int) -> list[_NonFinite]:
        return _non_finite(self._outputs, rank)

    def non_finite_gradients(self, rank: int) -> list[_NonFinite]:
        return _non_finite(self._gradients, rank)


def find_origin(ranks: Sequence[RankEvidence], topology: Topology, step: int, names: Sequence[str] = ()) -> Origin:
    """Say where a step's first value that is not finite arose, from what all ranks know. `names` are the layers'."""
    loss_layer = max(max(rank.layers) for rank in ranks) + 1
    outputs = [output for rank in ranks for output in rank.outputs]
    in_forward = _origin_in_forward(outputs, step, loss_layer, names)
    return in_forward or _origin_in_backward(ranks, topology, step, loss_layer, names)


def _origin_in_forward(outputs: list[_NonFinite], step: int, loss_layer: int, names: Sequence[str]) -> Origin | None:
    """Go back from the first NaN over the layers with infinities. Other infinities may be meant, like a mask's."""
    losses = [output for output in outputs if output.layer == loss_layer]
    if not losses:
        return None
    microbatch = min(losses).microbatch
    outputs = [output for output in outputs if output.microbatch == microbatch]
    by_layer = {output.layer: output for output in reversed(outputs)}
    layer = min((output.layer for output in outputs if output.is_nan), default=loss_layer)
    while layer - 1 in by_layer:
        layer -= 1
    if layer == loss_layer:
        place = "loss() itself"
    elif layer == 0:
        place = f"the output of {describe_layer(0, names)}, or in its data"
    else:
        place = f"the output of {describe_layer(layer, names)}"
    cause = f"The loss of step {step} is not finite. It first arose in {place}, for micro-batch {microbatch}."
    return Origin(by_layer[layer].rank, cause)


def _origin_in_backward(
    ranks: Sequence[RankEvidence], topology: Topology, step: int, loss_layer: int, names: Sequence[str]
) -> Origin:
    """A backward passes the damage from later layers to earlier ones, so the last layer affected has made it."""
    parameters = [
        (layer_of(name), name, rank) for rank, evidence in enumerate(ranks) for name in evidence.parameter_gradients
    ]
    layer, name, rank = max(parameters, default=(-1, "", 0))
    for replica in topology.data_group(rank):
        if name in ranks[replica].before_sum:
            rank = replica
            break

    # The gradient of a layer's output is made by the backward of the next layer.
    last = max((gradient for evidence in ranks for gradient in evidence.output_gradients), default=None)
    if last and last.layer + 1 >= layer:
        if last.layer + 1 > layer:
            name = ""
        layer = last.layer + 1
        same_replica = [other for other in range(len(ranks)) if topology.data(other) == topology.data(last.rank)]
        rank = next(other for other in same_replica if min(layer, loss_layer - 1) in ranks[other].layers)

    if layer < 0:
        return Origin(len(ranks) - 1, f"The loss, its count or the gradients' norm is not finite in step {step}.")
    place = "the loss" if layer >= loss_layer else describe_layer(layer, names)
    gradient = f"The gradient of {name}" if name else "A gradient"
    return Origin(rank, f"{gradient} is not finite in step {step}. It first arose in the backward of {place}.")


def _non_finite(sums: list[_Sum], rank: int) -> list[_NonFinite]:
    return [
        _NonFinite(layer, microbatch, bool(total.isnan()), rank)
        for layer, microbatch, total in sums
        if not total.isfinite()
    ]


def _results(inputs: Sequence[Any], output: Any) -> list[torch.Tensor]:
    """Return the tensors that a layer has computed: those that need gradients, or else the first of its numbers."""
    if isinstance(output, torch.Tensor):
        return [output] if _is_summed(output) else []
    passed_on = set(map(id, inputs))
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    tensors = [tensor for tensor in tensors if _is_summed(tensor) and id(tensor) not in passed_on]
    return [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]


def _is_summed(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _SUMMED and tensor.layout == torch.strided and not tensor.is_nested


def _add_sum(sums: list[_Sum], layer: int, microbatch: int, tensor: torch.Tensor) -> None:
    """On the CPU a finite sum is dropped at once. Kept, it would split the gap that the next activation could fill."""
    total = tensor.detach().sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)
    if not (total.is_cpu and cmath.isfinite(total.item())):
        sums.append(_Sum(layer, microbatch, total))
