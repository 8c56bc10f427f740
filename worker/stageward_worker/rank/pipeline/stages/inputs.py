"""Turns the message that a stage has received into the start of its autograd graph."""

from typing import Any

import torch

from stageward_worker.private_torch import version_of
from stageward_worker.rank.comm.messages import Buffer, put_together

InputGradients = list[torch.Tensor | None]
"""One for each received tensor that requires a gradient. The backward fills them in."""


class StageInputs:
    """The values in a received buffer, as the arguments of a stage's first layer."""

    def __init__(self, source: Buffer, anchor: torch.Tensor, *, copy: bool) -> None:
        """`anchor` is any tensor that requires a gradient. With `copy`, the values do not lie in the buffer."""
        slots = source.layout.slots
        tensors = [view.detach() for view in source.views]
        if copy:
            tensors = [tensor.clone() for tensor in tensors]

        differentiable = [position for position, slot in enumerate(slots) if slot.requires_grad]
        self.gradients: InputGradients = [None] * len(differentiable)
        if differentiable:
            detached = [tensors[position] for position in differentiable]
            attached = _Arrival.apply(anchor, detached, self.gradients)  # type: ignore[no-untyped-call]
            for position, tensor in zip(differentiable, attached, strict=True):
                tensors[position] = tensor

        self._aliases = [(t, version_of(t)) for t, slot in zip(tensors, slots, strict=True) if slot.aliased]
        self.values = put_together(source.layout.structure, iter(tensors))

    def has_changed_alias(self) -> bool:
        """Whether a tensor that shared memory with another before it was sent has since been changed in place."""
        return any(version_of(tensor) != version for tensor, version in self._aliases)


class _Arrival(torch.autograd.Function):
    """Starts a graph at the received tensors, and writes their gradients into a list.

    Unlike leaves, its outputs may be changed in place, and may get no gradient. Autograd tracks them because of
    `anchor`, which is not used otherwise.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], gradients: InputGradients) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.gradients[:] = gradients
        return None, None, None
