"""Finds the rank and the layer in which a step's first value that is not finite arose.

By the commit such a value has spread everywhere, and a faulty GPU would not make it again in a replay. So every step
keeps the sum of each layer's output and of that output's gradient. On a GPU they are read only if the step is spoiled.
"""

import cmath
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from stageward.topology import Topology
from stageward_worker.private_torch import hook_first, tree_leaves
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.workloads.contract import layer_of

_SUMMED = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_Sums = list[tuple[int, int, torch.Tensor]]


class Origin(NamedTuple):
    """The rank to blame, and the sentence that says why."""

    rank: int
    cause: str


class _Spoiled(NamedTuple):
    """A layer's output, or its gradient, that is not finite. Of several, the least is the first."""

    layer: int
    microbatch: int
    is_nan: bool
    rank: int


class LayerSums:
    """One step's sums on this rank, each with its layer and its micro-batch."""

    def __init__(self) -> None:
        self._outputs: _Sums = []
        self._gradients: _Sums = []

    def clear(self) -> None:
        self._outputs.clear()
        self._gradients.clear()

    def follow(self, microbatch: int, layer: int, inputs: Sequence[Any], output: Any) -> None:
        def note_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None and _is_summed(gradient):
                _add_sum(self._gradients, layer, microbatch, gradient)

        for tensor in _results(inputs, output):
            _add_sum(self._outputs, layer, microbatch, tensor)
            if tensor.grad_fn:  # What the layer's own hooks do to the gradient is its doing, so they come later.
                hook_first(tensor, note_gradient)

    def find_origin(
        self,
        hosts: HostGroup,
        topology: Topology,
        step: int,
        layers: Collection[int],
        names: Sequence[str],
        suspects: Sequence[str],
    ) -> Origin:
        """All ranks call this together.

        Each gives its `layers`, and the `names` of its gradients that are not finite. Replicas have summed those,
        so each also gives the `suspects` that it may have spoiled itself.
        """
        spoiled = [
            [(layer, number, bool(total.isnan()), hosts.rank) for layer, number, total in sums if not total.isfinite()]
            for sums in (self._outputs, self._gradients)
        ]
        everyone = hosts.gather_json("finding what is not finite", (list(layers), *spoiled, names, suspects))
        held, outputs, gradients, named, suspected = zip(*everyone, strict=True)
        loss = max(map(max, held)) + 1
        if origin := _in_forward([_Spoiled(*each) for own in outputs for each in own], step, loss):
            return origin

        # A backward spreads the damage from later layers to earlier ones, so the last one affected has made it.
        layer, name, rank = max(((layer_of(n), n, r) for r, own in enumerate(named) for n in own), default=(-1, "", 0))
        rank = next((r for r in topology.data_group(rank) if name in suspected[r]), rank)
        last = max((_Spoiled(*each) for own in gradients for each in own), default=None)
        if last and last.layer + 1 >= layer:
            name, layer = name * (last.layer + 1 == layer), last.layer + 1
            replica = (r for r in range(hosts.size) if topology.data(r) == topology.data(last.rank))
            rank = next(r for r in replica if min(layer, loss - 1) in held[r])
        if layer < 0:
            return Origin(hosts.size - 1, f"The loss, its count or the gradients' norm is not finite in step {step}.")
        maker = "the loss" if layer >= loss else f"layer {layer}"
        gradient = f"The gradient of {name}" if name else "A gradient"
        return Origin(rank, f"{gradient} is not finite in step {step}. It first arose in the backward of {maker}.")


def _in_forward(spoiled: list[_Spoiled], step: int, loss: int) -> Origin | None:
    """Go back from the first NaN over the layers with infinities. Others may be meant, like those of a mask."""
    if not (last := min((each for each in spoiled if each.layer == loss), default=None)):
        return None
    by_layer = {each.layer: each for each in reversed(spoiled) if each.microbatch == last.microbatch}
    layer = min((each.layer for each in spoiled if each.microbatch == last.microbatch and each.is_nan), default=loss)
    while layer - 1 in by_layer:
        layer -= 1
    maker = {0: "the output of layer 0, or in its data,", loss: "loss() itself,"}.get(
        layer, f"the output of layer {layer},"
    )
    text = f"The loss of step {step} is not finite. It first arose in {maker} for micro-batch {last.microbatch}."
    return Origin(by_layer[layer].rank, text)


def _results(inputs: Sequence[Any], output: Any) -> list[torch.Tensor]:
    """Return the tensors that a layer has computed: those that need gradients, or else the first of its numbers."""
    if isinstance(output, torch.Tensor):
        return [output] if _is_summed(output) else []
    passed_on = set(map(id, inputs))
    tensors = [
        t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and _is_summed(t) and id(t) not in passed_on
    ]
    return [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]


def _is_summed(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _SUMMED and tensor.layout == torch.strided and not tensor.is_nested


def _add_sum(sums: _Sums, layer: int, microbatch: int, tensor: torch.Tensor) -> None:
    """On the CPU a finite sum is dropped at once. Kept, it would split the gap that the next activation could fill."""
    total = tensor.detach().sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None)
    if not (total.is_cpu and cmath.isfinite(total.item())):
        sums.append((layer, microbatch, total))
