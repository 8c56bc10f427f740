"""Holds the steps that a recovery runs again against what was recorded of them the first time."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from stageward_proto import control_pb2 as pb

_GROWTH = 30
"""Rounding errors grow as training goes on. A step may be this many times further off than those before it were."""
_WIDEST = 0.1
"""The tolerance never grows past this."""
_NORM_HELD_FOR = 10
"""For how many steps the gradient's norm is still compared, once rounding has set the weights apart. In a spike it
moves by far more than the loss does."""


class ReplayDiffers(Exception):
    """A finished step has come out differently, by more than the kernels' rounding explains."""


def tolerance_for(device_type: str, precision: str) -> float:
    """A GPU's kernels may add in another order each time, and so may a CPU with another number of threads."""
    return 1e-2 if precision == "bf16" else 1e-3 if device_type == "cuda" else 1e-5


class ReplayCheck:
    """Compares each commit with the line of `metrics.jsonl` for its step, if there is one."""

    def __init__(self, recorded: Mapping[int, Mapping[str, Any]], tolerance: float) -> None:
        self._recorded = recorded
        self._least_tolerance = tolerance
        self._tolerance = tolerance
        self._inexact_steps = 0
        self._usual_loss = fmean([abs(line["loss"] or 0) for line in recorded.values()] or [0])
        """A loss near zero is compared on this scale."""

    def check(self, commit: pb.Commit) -> None:
        """Raise `ReplayDiffers`, unless the commit is as it was the first time."""
        if (line := self._recorded.get(commit.step)) is None:
            return
        _compare("count", line["tokens"], commit.count, self._least_tolerance)
        error = _compare("loss", line["loss"] or 0, commit.loss, self._tolerance, self._loss_scale)
        if self._inexact_steps < _NORM_HELD_FOR:
            error = max(error, _compare("gradient's norm", line["grad_norm"], commit.grad_norm, self._tolerance))
        if error or self._inexact_steps:
            self._inexact_steps += 1
        self._tolerance = min(_WIDEST, max(self._tolerance, _GROWTH * error))

    @property
    def _loss_scale(self) -> float:
        return self._usual_loss if self._inexact_steps else 0


def _compare(what: str, first: float, again: float, tolerance: float, scale: float = 0) -> float:
    """Return the relative error, or raise if it is beyond the tolerance."""
    error = abs(first - again) / max(abs(first), abs(again), scale, 1e-12)
    if error > tolerance:
        raise ReplayDiffers(f"its {what} is {again:.8g}, where it was {first:.8g} the first time")
    return error
