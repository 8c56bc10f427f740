"""Runs the last layer and the loss on a few tokens at a time, so that a language model's logits never exist whole.

Each chunk's backward follows its forward at once. So nothing is computed twice, and the stage's own backward starts at
the last layer's inputs.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stageward.errors import BadInput
from stageward_worker.private_torch import tree_leaves, tree_map_only

_WRONG_SHAPES = (
    "workload: with loss_chunk_tokens, the target has to be one tensor, and the shape of the last layer's first input "
    "has to begin with the target's, such as [rows, positions, width] and [rows, positions]."
)


def in_chunks(
    run: Callable[[tuple[Any, ...], Any], None], arguments: tuple[Any, ...], target: Any, tokens: int
) -> list[torch.Tensor]:
    """Call `run(arguments, target)`, a forward and its backward, for each chunk. Only the first argument is cut.

    Return what the stage's backward is to start from in place of the loss: one number, whose gradient with respect to
    the arguments is that of the loss, or nothing if they need none.
    """
    hidden, *others = arguments
    other_leaves = tree_map_only(torch.Tensor, _as_leaf, others)
    chunks = []
    for piece, chunk_target in _cut(hidden, target, tokens):
        chunk = _as_leaf(piece)
        chunks.append(chunk)
        copies = tree_map_only(torch.Tensor, torch.clone, (chunk, *other_leaves))  # A leaf cannot be changed in place.
        run(copies, chunk_target)
        if chunk.grad is not None:
            chunk.grad = chunk.grad.clone()  # A parameter may have adopted a view of it, which the next chunk adds to.

    gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
    for argument, leaf in zip(tree_leaves(others), tree_leaves(other_leaves), strict=True):
        if isinstance(leaf, torch.Tensor) and leaf.grad is not None:
            gradients.append((argument, leaf.grad))
    if any(chunk.grad is not None for chunk in chunks):
        pieces = [torch.zeros_like(chunk) if chunk.grad is None else chunk.grad for chunk in chunks]
        gradients.append((hidden, torch.cat(pieces, target.ndim - 1)))
    if not gradients:
        return []
    terms = [(argument * gradient).sum().float() for argument, gradient in gradients]
    return [torch.stack(terms).sum()]


def chunk_count(target: Any, tokens: int) -> int:
    """Return how many chunks of about `tokens` tokens the target makes. Each has at least one position."""
    if not (isinstance(target, torch.Tensor) and target.ndim):
        raise BadInput(_WRONG_SHAPES)
    positions = target.shape[-1]
    return max(1, min(math.ceil(target.numel() / tokens), positions))


def _cut(hidden: Any, target: Any, tokens: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cut along the target's last dimension, into chunks of about the same size."""
    count = chunk_count(target, tokens)
    if not (isinstance(hidden, torch.Tensor) and hidden.shape[: target.ndim] == target.shape):
        raise BadInput(_WRONG_SHAPES)
    targets = (piece.contiguous() for piece in target.tensor_split(count, -1))
    return zip(hidden.tensor_split(count, target.ndim - 1), targets, strict=True)


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
