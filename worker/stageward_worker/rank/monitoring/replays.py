"""Holds the steps that a recovery runs again against what was recorded of them the first time."""

from collections.abc import Mapping
from typing import Any

from stageward_proto import control_pb2 as pb

_GROWTH = 30
"""Rounding errors grow as training goes on. A step may be this many times further off than those before it were."""


def tolerance_for(device_type: str, precision: str) -> float:
    """A GPU's kernels may add in another order each time, and so may a CPU with another number of threads."""
    return 1e-2 if precision == "bf16" else 1e-3 if device_type == "cuda" else 1e-5


class ReplayCheck:
    """Compares each commit with the line of `metrics.jsonl` for its step, if there is one."""

    def __init__(self, recorded: Mapping[int, Mapping[str, Any]], tolerance: float) -> None:
        self._recorded, self._tolerance = dict(recorded), tolerance

    def mismatch(self, commit: pb.Commit) -> pb.ReplayMismatch | None:
        """Return only the first, since all later steps are bound to differ too."""
        if (line := self._recorded.get(commit.step)) is None:
            return None
        values = {
            "count": (line["tokens"], commit.count),
            "loss": (line["loss"] or 0, commit.loss),
            "gradient's norm": (line["grad_norm"], commit.grad_norm),
        }
        errors = {what: abs(a - b) / max(abs(a), abs(b), 1e-12) for what, (a, b) in values.items()}
        for what, (first, again) in values.items():
            if errors[what] > self._tolerance:
                self._recorded.clear()
                difference = f"its {what} is {again:.8g}, where it was {first:.8g} the first time"
                return pb.ReplayMismatch(step=commit.step, difference=difference)
        self._tolerance = max(self._tolerance, _GROWTH * max(errors.values()))
        return None
