"""Finds a layer that reads what another leaves in the outside state, though that makes no difference to it yet.

That is so for a mask that hides nothing, a term whose weight warms up from zero, or a total that is still below a
threshold. The layer is given other values, and its output is compared.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch

from stageward_worker.private_torch import tree_leaves, tree_map, tree_map_only
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.rehearsal.trial import LayerTrial, TrialResult
from stageward_worker.rank.state.objects import Change
from stageward_worker.tensors.fingerprints import differ, fingerprints
from stageward_worker.tensors.placeholders import Placeholder

MOST_SUSPECTS = 16
"""How many changes are tried one by one, to name the one that is read."""
_LATE_COUNT = 10**9 + 7
"""A count that is past any warm-up, and at which nothing periodic is due."""
_EXTREMES = (math.nan, math.inf, -math.inf)


class IdleReads:
    """Those of one layer, which gives the `expected` result after the `given` changes."""

    def __init__(self, trial: LayerTrial, given: Sequence[Change], expected: TrialResult, alone: TrialResult) -> None:
        """`alone` is its result without the changes that are to be searched."""
        self._trial = trial
        self._given = given
        self._expected = expected
        self._left = {change.place: change.new for change in expected.outside_changes}
        self._left_alone = {change.place: change.new for change in alone.outside_changes}

    def among_others_tensors(self, changes: Sequence[Change]) -> Change | None:
        """Return one that the layer does not write itself, and whose tensors reach its output."""
        with_tensors = [change for change in changes if any(map(torch.is_tensor, tree_leaves(change.new)))]
        suspects = [change for change in with_tensors if change.place not in self._left_alone]
        if not suspects or not self._reach_output(suspects):
            return None
        return next((one for one in suspects[-MOST_SUSPECTS:] if self._reach_output([one])), suspects[0])

    def among_joint(self, changes: Sequence[Change]) -> Change | None:
        """Return one that the layer writes too. Its stage has its own value of that, and no stand-in."""
        joint = [change for change in changes if change.place in self._left_alone and change.can_be_undone]
        suspects = [(change, values) for change in joint for values in [self._other_values(change)] if values]
        for change, values in suspects[-MOST_SUSPECTS:]:
            if any(self._has_effect(change.with_value(value)) for value in values):
                return change
        return None

    def _other_values(self, change: Change) -> list[Any]:
        """Return none for a cache, for its key, or for a table of which each layer uses its own part."""
        left = self._left.get(change.place, change.new)
        left_alone = self._left_alone[change.place]
        if type(change.new) is int:
            is_count = type(left) is int and left not in (change.new, left_alone)
            return [_LATE_COUNT, math.nan] if is_count else []
        if isinstance(change.new, float):
            return [] if change.new == left == left_alone else list(_EXTREMES)
        if not (any(map(_is_floating, tree_leaves(change.new))) and _differ(change.new, left)):
            return []
        if self._has_effect(change.with_value(_with_floats(_shifted, change.new))):
            return []
        return [_with_floats(partial(_filled, extreme), change.new) for extreme in _EXTREMES]

    def _has_effect(self, change: Change) -> bool:
        try:
            return self._differs_with([change])
        except Exception as error:  # It is an index, as into a log, or there is an assertion about it.
            raise_if_internal(error)
            return False

    def _reach_output(self, suspects: Sequence[Change]) -> bool:
        """A layer that only looks at the tensors, for a log or an assertion, may raise at a NaN but not at others."""
        # A trial run cannot undo a change to a tensor that was too large for it to copy.
        originals = [change.with_value(change.owner.clone()) for change in suspects if torch.is_tensor(change.owner)]
        for factor in (torch.nan, 0.5):
            spoil = partial(_spoiled, factor=factor)
            spoiled = [change.with_value(tree_map_only(torch.Tensor, spoil, change.new)) for change in suspects]
            try:
                return self._differs_with(spoiled)
            except Exception as error:
                raise_if_internal(error)
            finally:
                for change in originals:
                    change.redo()
        return True

    def _differs_with(self, changes: Sequence[Change]) -> bool:
        return self._trial.outputs_differ(self._trial.run("F0", given=[*self._given, *changes]), self._expected)


def _differ(one: Any, other: Any) -> bool:
    return differ(fingerprints(one), fingerprints(other), 0)


def _is_floating(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        is_plain = value.layout is torch.strided and not (value.is_nested or isinstance(value, Placeholder))
        return is_plain and value.is_floating_point()
    return isinstance(value, float | numpy.ndarray | numpy.generic) and numpy.asarray(value).dtype.kind == "f"


def _with_floats(change: Callable[[Any], Any], values: Any) -> Any:
    with torch.no_grad(), numpy.errstate(all="ignore"):
        return tree_map(lambda value: change(value) if _is_floating(value) else value, values)


def _shifted(value: Any) -> Any:
    return value * 1.5 + 0.5


def _filled(extreme: float, value: Any) -> Any:
    return value * 0 + extreme


def _spoiled(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """Return other values of the same shape and dtype. Indices stay within their range."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.detach() * factor
    every_other = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape) % 2 == 1
    if tensor.dtype == torch.bool:
        return tensor ^ every_other
    return tensor * every_other
