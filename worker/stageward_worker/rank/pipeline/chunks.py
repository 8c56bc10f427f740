"""Runs the last layer and the loss on a few tokens at a time, so that a language model's logits never exist whole.

Each chunk's backward follows its forward at once. So nothing is computed twice, and the stage's own backward starts at
the last layer's inputs.
"""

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
    shared, pieces = tree_map_only(torch.Tensor, _as_leaf, others), []
    for piece, own_target in _cut(hidden, target, tokens):
        pieces.append(leaf := _as_leaf(piece))
        run(tree_map_only(torch.Tensor, torch.clone, (leaf, *shared)), own_target)  # A leaf cannot be changed in place.
        if leaf.grad is not None:
            leaf.grad = leaf.grad.clone()  # A parameter may have adopted a view of it, which the next chunk adds to.
    both = zip(tree_leaves(others), tree_leaves(shared), strict=True)
    pairs = [(one, leaf.grad) for one, leaf in both if isinstance(leaf, torch.Tensor) and leaf.grad is not None]
    if any(leaf.grad is not None for leaf in pieces):
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in pieces]
        pairs.append((hidden, torch.cat(gradients, target.ndim - 1)))
    return [torch.stack([(one * gradient).sum().float() for one, gradient in pairs]).sum()] if pairs else []


def chunk_count(target: Any, tokens: int) -> int:
    if not (isinstance(target, torch.Tensor) and target.ndim):
        raise BadInput(_WRONG_SHAPES)
    return max(1, min(-(-target.numel() // tokens), target.shape[-1]))


def _cut(hidden: Any, target: Any, tokens: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Cut along the target's last dimension, into chunks of about the same size."""
    count = chunk_count(target, tokens)
    if not (isinstance(hidden, torch.Tensor) and hidden.shape[: target.ndim] == target.shape):
        raise BadInput(_WRONG_SHAPES)
    targets = (piece.contiguous() for piece in target.tensor_split(count, -1))
    return zip(hidden.tensor_split(count, target.ndim - 1), targets, strict=True)


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
