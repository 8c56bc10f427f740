"""Tells whether a loss that a layer injects in its backward is scaled as a sum, or as a mean.

A job divides every gradient by the step's count, so a mean would nearly vanish. A sum shows in one of two ways. Its
gradient grows when the micro-batch is repeated, or when a number that equals the loss's count is made larger.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from stageward_worker.private_torch import tree_leaves, tree_map, tree_map_only
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.rehearsal.trial import LayerTrial, Play, Variation
from stageward_worker.rank.state.objects import Change
from stageward_worker.tensors.fingerprints import distance

_TIMES = 4
_LEAST_GROWTH = 1.4
"""The norm of a sum's gradient grows by 2 to 4, depending on how alike its terms are, and a mean's by 1 at most."""
_MOST_NUMBERS = 16


def is_scaled_as_sum(trial: LayerTrial, count: float, given: Sequence[Change]) -> bool:
    """`count` is what the loss returns for micro-batch 0, and `given` is what the layer needs of earlier ones."""
    usual = trial.play("F0 B0", scale=0, given=given)

    def grows(variation: Variation) -> bool | None:
        try:
            return _has_grown(usual, trial.play("F0 B0", scale=0, given=given, variation=variation), trial.tolerance)
        except Exception as error:  # The layer cannot take such a micro-batch.
            raise_if_internal(error)
            return None

    repeated = (grows(Variation(repeat)) for repeat in _ways_to_repeat())
    if next((verdict for verdict in repeated if verdict is not None), False):
        return True
    if grows(Variation(partial(tree_map, lambda value: value * _TIMES if _equals(value, count) else value))):
        return True
    kept = (each for each in trial.values_in_reach() if _equals(each.new, count))
    larger = (each._replace(new=each.new * _TIMES) for each in islice(kept, _MOST_NUMBERS))
    return any(grows(Variation(changes=[change])) for change in larger)


def _has_grown(usual: Play, larger: Play, tolerance: float) -> bool:
    """Whether the gradients have grown on the whole, and none has stayed as it was, as that of a second loss may."""
    norm = _norm(usual)
    stayed = [
        name
        for name, gradient in usual.gradients.items()
        if gradient[0] > tolerance * norm and distance(gradient, larger.gradients.get(name, [0, 0, 0])) <= tolerance
    ]
    return _norm(larger) > _LEAST_GROWTH * norm and not stayed


def _norm(outcome: Play) -> float:
    return math.hypot(*(norm for norm, *_ in outcome.gradients.values()))


def _ways_to_repeat() -> Iterator[Callable[[Any], Any]]:
    """A micro-batch's rows lie along the first or the second dimension, and some tensors may have none."""
    yield partial(_repeated, dimension=0, only_like_first=False)
    yield partial(_repeated, dimension=0, only_like_first=True)
    yield partial(_repeated, dimension=1, only_like_first=True)


def _repeated(value: Any, dimension: int, *, only_like_first: bool) -> Any:
    tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf) and leaf.ndim > dimension]
    sizes: Collection[int] = [tensor.shape[dimension] for tensor in (tensors[:1] if only_like_first else tensors)]

    def repeat(tensor: torch.Tensor) -> torch.Tensor:
        has_rows = tensor.ndim > dimension and tensor.shape[dimension] in sizes
        return torch.cat([tensor] * _TIMES, dimension) if has_rows else tensor

    return tree_map_only(torch.Tensor, repeat, value)


def _equals(value: object, count: float) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.requires_grad and value.item() == count
    return isinstance(value, int | float) and value == count
