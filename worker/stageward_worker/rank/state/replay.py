"""Puts the state back to how a step found it, so that the step can be run again."""

import copy
from typing import Any

import torch

from stageward_worker.rank.parallel import data_access
from stageward_worker.rank.state.training_state import Captured, TrainingState, Use, has_extra_state


class Replay:
    """Keeps a copy of what the step under way may change, and notices changes that it could not undo."""

    def __init__(self, state: TrainingState) -> None:
        self._state, self._parameters = state, state.sharding.parameters
        self._before: Captured | None = None
        self._versions_before = self._versions()

    def begin_step(self) -> None:
        self._before = {
            part: {name: _copy(value) for name, value in values.items()}
            for part, values in self._state.capture(Use.REPLAY).items()
        }
        self._versions_before = self._versions()
        data_access.touched.clear()

    def undo_step(self) -> None:
        """Put back the buffers and extra state that `begin_step` copied. This does nothing if no step is under way."""
        if self._before:
            self._state.restore(self._before, Use.REPLAY)
        self.end_step()

    def end_step(self) -> None:
        self._before = None

    def changed_weights(self) -> list[str]:
        """The parameters that a layer may have changed in this step, which `undo_step` cannot put back."""
        return [
            name
            for (name, parameter), before in zip(self._parameters.items(), self._versions_before, strict=True)
            if parameter._version != before or id(parameter) in data_access.touched
        ]

    def plain_numbers(self) -> list[object]:
        """The numbers among the modules' attributes, such as a count of calls, which `undo_step` cannot put back."""
        modules = (m for layer in self._state.layers.values() for m in layer.modules() if not has_extra_state(m))
        return [value for module in modules for value in vars(module).values() if type(value) in (bool, int, float)]

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters.values()]


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
