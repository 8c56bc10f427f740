"""Puts the state back to how a step or an evaluation found it, so that it can be run again."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from stageward_worker.private_torch import data_of, version_of
from stageward_worker.rank.state.data_uses import DataUses
from stageward_worker.rank.state.objects import Change, Saved
from stageward_worker.rank.state.training_state import Captured, Part, TrainingState, Use


class _Point(NamedTuple):
    """A moment to go back to."""

    captured: Captured
    weights: dict[str, torch.Tensor]
    """Copies of the parameters that layers are known to change."""
    versions: list[int]
    """The version of every parameter, by which a change to any other is noticed."""


class Replay:
    """Keeps copies of what may change between two commits, and notices changes that it could not undo.

    An evaluation's changes last, as they do in a plain loop. But a recovery may have to evaluate again, so they can be
    undone too, until the next commit.
    """

    def __init__(
        self,
        state: TrainingState,
        data_uses: DataUses,
        in_forward: Iterable[str] = (),
        in_evaluation: Iterable[str] = (),
    ) -> None:
        """The names are those of the parameters that layers change. Others are added once they are seen to change."""
        self._state = state
        self._data_uses = data_uses
        self._parameters = state.sharding.parameters
        self.weights_changed_in_forward = set(in_forward) & self._parameters.keys()
        self._in_evaluation = set(in_evaluation) & self._parameters.keys()
        self._step: _Point | None = None
        self._evaluation: _Point | None = None
        self._evaluating = False
        self._lost_in_evaluation: list[str] = []

    def begin_step(self) -> None:
        self._step = self._mark(self.weights_changed_in_forward)

    def weights_before(self) -> dict[str, torch.Tensor]:
        """Return the copies of the changing parameters, as the step or the evaluation under way found them."""
        point = self._evaluation if self._evaluating else self._step
        assert point
        return point.weights

    def undo_step(self) -> None:
        """Go back to the start of the step under way, if there is one."""
        self._go_back(self._step)
        self._step = None

    def begin_evaluation(self) -> None:
        self._evaluation = self._mark(self.weights_changed_in_forward | self._in_evaluation)
        self._evaluating = True

    def end_evaluation(self) -> None:
        self._lost_in_evaluation = self._lost_since(self._evaluation)
        self._evaluating = False
        self._in_evaluation.update(self._lost_in_evaluation)

    def undo_evaluation(self) -> None:
        """Go back to the start of the evaluation since the last commit, if there was one. Undo the step first."""
        self._go_back(self._evaluation)
        if self._state.late:
            self._state.late.undo_evaluation()
        self._evaluation = None
        self._evaluating = False

    def forget(self) -> None:
        """Give up going back, as the state is about to be updated or loaded."""
        self.weights_changed_in_forward.update(self._lost_since(self._step))
        if self._state.late:
            self._state.late.forget()
        self._step = None
        self._evaluation = None
        self._evaluating = False
        self._lost_in_evaluation = []

    def irreversible_in_step(self) -> list[str]:
        """Return what a layer may have changed in this step with no copy having been made."""
        return self._lost_since(self._step)

    def changes(self) -> list[Change]:
        """Return what the step or the evaluation since the last commit has changed in the layers' attributes."""
        point = self._step or self._evaluation
        all_saved = point.captured[Part.ATTRIBUTES].values() if point else ()
        return [change for saved in all_saved for change in saved.changes()]

    def reaches_iterator(self) -> bool:
        """Whether a layer may have advanced an iterator in this step, which nothing could notice or undo."""
        if self._step is None:
            return False
        return any(saved.has_iterator for saved in self._step.captured[Part.ATTRIBUTES].values())

    def can_go_back(self) -> bool:
        """Whether all that has happened since the last commit can be undone."""
        lost = self._lost_since(self._evaluation) if self._evaluating else self._lost_in_evaluation
        return not (lost or self.irreversible_in_step())

    @contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undo what the forwards within this change, such as a batch norm's statistics."""
        point = self._copy_state(self.weights_changed_in_forward)
        yield
        self._go_back(point)

    def _mark(self, changing: set[str]) -> _Point:
        """Copy the state, and start afresh to notice uses of `.data`."""
        point = self._copy_state(changing)
        self._data_uses.clear()
        return point

    def _copy_state(self, changing: set[str]) -> _Point:
        captured = {}
        for part, values in self._state.capture(Use.REPLAY).items():
            captured[part] = {name: _copy(value) for name, value in values.items()}
        weights = {name: data_of(self._parameters[name]).clone() for name in changing}
        return _Point(captured, weights, [version_of(parameter) for parameter in self._parameters.values()])

    def _go_back(self, point: _Point | None) -> None:
        if point:
            self._state.restore(point.captured, Use.REPLAY)
            for name, value in point.weights.items():
                data_of(self._parameters[name]).copy_(value)

    def _lost_since(self, point: _Point | None) -> list[str]:
        """Return the names of what may have changed since that point, and has no copy there."""
        if point is None:
            return []
        names = []
        for (name, parameter), version in zip(self._parameters.items(), point.versions, strict=True):
            may_have_changed = version_of(parameter) != version or parameter in self._data_uses
            if may_have_changed and name not in point.weights:
                names.append(name)
        for name, saved in point.captured[Part.ATTRIBUTES].items():
            if saved.has_lost():
                names.append(name)
        return names


def _copy(value: Any) -> Any:
    if isinstance(value, Saved):  # It is a copy already.
        return value
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
