"""Compares the steps that a recovery runs again with what was recorded of them the first time."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from stageward_proto import control_pb2 as pb

_GROWTH = 30
"""Rounding errors grow as training goes on. A step may be this many times further off than those before it were."""
_MAX_TOLERANCE = 0.1
_NORM_COMPARED_STEPS = 10
"""For how many steps the gradient's norm is still compared, once rounding has set the weights apart. In a spike it
moves by far more than the loss does."""


class ReplayDiffers(Exception):
    """A finished step has come out differently, by more than the kernels' rounding explains."""


def tolerance_for(device_type: str, precision: str) -> float:
    """Return the relative error that rounding may cause between two runs of the same work.

    A GPU's kernels may add in another order each time, and so may a CPU with another number of threads.
    """
    if precision == "bf16":
        return 1e-2
    if device_type == "cuda":
        return 1e-3
    return 1e-5


class ReplayCheck:
    """Compares each commit with the line of `metrics.jsonl` for its step, if there is one."""

    def __init__(self, recorded: Mapping[int, Mapping[str, Any]], tolerance: float) -> None:
        self._recorded = recorded
        self._initial_tolerance = tolerance
        self._tolerance = tolerance
        self._inexact_steps = 0
        """How many steps have been checked since the first that was not exactly equal, including that one."""
        losses = [abs(line["loss"] or 0) for line in recorded.values()]
        self._usual_loss = fmean(losses) if losses else 0.0
        """Once steps are inexact, a loss near zero is compared on this scale."""

    def check(self, commit: pb.Commit) -> None:
        """Raise `ReplayDiffers`, unless the commit is as it was the first time."""
        line = self._recorded.get(commit.step)
        if line is None:
            return
        _compare("count", line["tokens"], commit.count, self._initial_tolerance)
        loss_scale = self._usual_loss if self._inexact_steps else 0
        error = _compare("loss", line["loss"] or 0, commit.loss, self._tolerance, loss_scale)
        if self._inexact_steps < _NORM_COMPARED_STEPS:
            norm_error = _compare("gradient's norm", line["grad_norm"], commit.grad_norm, self._tolerance)
            error = max(error, norm_error)
        if error or self._inexact_steps:
            self._inexact_steps += 1
        self._tolerance = min(_MAX_TOLERANCE, max(self._tolerance, _GROWTH * error))


def _compare(what: str, first: float, again: float, tolerance: float, scale: float = 0) -> float:
    """Return the relative error, or raise if it is beyond the tolerance."""
    error = abs(first - again) / max(abs(first), abs(again), scale, 1e-12)
    if error > tolerance:
        raise ReplayDiffers(f"its {what} is {again:.8g}, where it was {first:.8g} the first time")
    return error
