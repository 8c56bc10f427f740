"""Counts and times a script's steps, by a hook that torch calls after every optimizer's."""

import mmap
import sys
import time
import weakref
from typing import Any, NamedTuple

from stageward_worker.script.watcher.private_torch import hide_from_dynamo


class FinishedStep(NamedTuple):
    """A step's number, and when it finished."""

    number: int
    at: float


class Steps:
    """Follows the first optimizer to step, for as long as that lives."""

    def __init__(self) -> None:
        self._marker = memoryview(bytearray(8)).cast("Q")
        self.first: FinishedStep | None = None
        self.last: FinishedStep | None = None
        self.resumed_after = 0
        """The step that the script has gone on from, if its optimizer's state tells that, as Adam's does."""
        self._optimizer: weakref.ref[Any] | None = None

    def install(self, marker_file: str) -> None:
        """Begin to count. Each step is written to `marker_file` at once, since a killed rank sends no last report."""
        with open(marker_file, "r+b") as file:
            self._marker = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        is_compiling = sys.modules["torch"].compiler.is_compiling

        def count(optimizer: Any, *_: object) -> None:
            if not is_compiling():
                self._count(optimizer)

        hide_from_dynamo(count)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)

    def _count(self, optimizer: Any) -> None:
        if self._optimizer is None:
            self.resumed_after = max(0, _steps_in_state(optimizer) - 1)
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if self._optimizer() is optimizer:
            previous = self.last.number if self.last else self.resumed_after
            self.last = FinishedStep(previous + 1, time.monotonic())
            self.first = self.first or self.last
            self._marker[0] = self.last.number


class StepResults:
    """Makes a report's fields about steps. The time of a step is the mean of those since the last report."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._began_at = time.monotonic()
        self._reported: FinishedStep | None = None
        self._step_s = 0.0

    def report_fields(self) -> dict[str, Any]:
        last = self._steps.last
        if last is None:
            return {}
        if last != self._reported:
            earlier = self._timed_from(last)
            self._step_s = (last.at - earlier.at) / (last.number - earlier.number)
            self._reported = last
        result = {"commit": {"step": last.number}, "seconds": self._step_s}
        return {"step": last.number + 1, "result": result, "resumed_step": self._steps.resumed_after}

    def _timed_from(self, last: FinishedStep) -> FinishedStep:
        """The first step can only be timed from the start of the process, so it is left out of a mean."""
        for earlier in (self._reported, self._steps.first):
            if earlier and earlier.number < last.number:
                return earlier
        return FinishedStep(last.number - 1, self._began_at)


def _steps_in_state(optimizer: Any) -> int:
    """Return the optimizer's own count, or 0. If that is on a GPU, this waits for it, once in the process's life."""
    try:
        first_state = next(iter(optimizer.state.values()))
        return int(first_state["step"])
    except Exception:
        return 0
