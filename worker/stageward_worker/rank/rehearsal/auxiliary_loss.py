"""Tells whether an auxiliary loss, whose gradient a layer adds in its backward, is scaled as a sum, or as a mean.

A job divides every gradient by the step's count, so a mean would nearly vanish. A sum shows in one of two ways. Its
gradient grows when the micro-batch is repeated, or when a number that equals the loss's count is made larger.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from stageward_worker.private_torch import tree_leaves, tree_map, tree_map_only
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.rehearsal.trial import NO_GRADIENT, LayerTrial, TrialResult, Variation
from stageward_worker.rank.state.objects import Change
from stageward_worker.tensors.fingerprints import distance

_TIMES = 4
_LEAST_GROWTH = 1.4
"""The norm of a sum's gradient grows by 2 to 4, depending on how alike its terms are, and a mean's by 1 at most."""
_MOST_NUMBERS = 16
"""How many attributes that equal the loss's count are made larger, one at a time."""


def is_scaled_as_sum(trial: LayerTrial, count: float, given: Sequence[Change]) -> bool:
    """Whether the layer's auxiliary loss grows with the micro-batch.

    `count` is what the loss returns for micro-batch 0, and `given` is what the layer needs of the earlier layers.
    """
    usual = trial.run("F0 B0", scale=0, given=given)

    def grows(variation: Variation) -> bool | None:
        try:
            return _has_grown(usual, trial.run("F0 B0", scale=0, given=given, variation=variation), trial.tolerance)
        except Exception as error:  # The layer cannot take such a micro-batch.
            raise_if_internal(error)
            return None

    for repeat in _ways_to_repeat():
        has_grown = grows(Variation(repeat))
        if has_grown:
            return True
        if has_grown is not None:  # The first way that the layer can take decides.
            break

    def enlarge_count(value: Any) -> Any:
        return value * _TIMES if _equals(value, count) else value

    if grows(Variation(partial(tree_map, enlarge_count))):
        return True
    attributes = (change for change in trial.values_in_reach() if _equals(change.new, count))
    for attribute in islice(attributes, _MOST_NUMBERS):
        if grows(Variation(changes=[attribute.with_value(attribute.new * _TIMES)])):
            return True
    return False


def _has_grown(usual: TrialResult, larger: TrialResult, tolerance: float) -> bool:
    """Whether the gradients have grown on the whole, and none has stayed as it was, as that of a second loss may."""
    total_norm = math.hypot(*usual.gradient_norms())
    for name, gradient in usual.gradients.items():
        norm, *_ = gradient
        if norm > tolerance * total_norm and distance(gradient, larger.gradients.get(name, NO_GRADIENT)) <= tolerance:
            return False
    return math.hypot(*larger.gradient_norms()) > _LEAST_GROWTH * total_norm


def _ways_to_repeat() -> Iterator[Callable[[Any], Any]]:
    """Yield guesses at how to repeat the rows. They lie along the first or second dimension, and not in all tensors."""
    yield partial(_repeated, dimension=0, only_like_first=False)
    yield partial(_repeated, dimension=0, only_like_first=True)
    yield partial(_repeated, dimension=1, only_like_first=True)


def _repeated(value: Any, dimension: int, *, only_like_first: bool) -> Any:
    tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf) and leaf.ndim > dimension]
    if only_like_first:
        tensors = tensors[:1]
    sizes = [tensor.shape[dimension] for tensor in tensors]

    def repeat(tensor: torch.Tensor) -> torch.Tensor:
        has_rows = tensor.ndim > dimension and tensor.shape[dimension] in sizes
        return torch.cat([tensor] * _TIMES, dimension) if has_rows else tensor

    return tree_map_only(torch.Tensor, repeat, value)


def _equals(value: object, count: float) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.requires_grad and value.item() == count
    return isinstance(value, int | float) and value == count
