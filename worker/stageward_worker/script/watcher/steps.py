"""Counts and times a script's steps, by a hook that torch calls after every optimizer's."""

import mmap
import sys
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.weights import fingerprint


class FinishedStep(NamedTuple):
    """A step's number, and when it finished."""

    number: int
    at: float


class Steps:
    """Follows the first optimizer to step, for as long as that lives. A loop whose state is kept counts for itself."""

    def __init__(self) -> None:
        self._marker = memoryview(bytearray(8)).cast("Q")
        self.first: FinishedStep | None = None
        self.last: FinishedStep | None = None
        self.optimizer_steps = 0
        """How often any optimizer has stepped in this process."""
        self.resumed_after = 0
        """The step that the script has gone on from, if that is known, as from the state of Adam."""
        self.has_begun_anew = False
        """Whether the optimizer's own count has begun at 1, in a script that has loaded no weights."""
        self.first_weights = ""
        """A fingerprint of the weights before the first step."""
        self._optimizer: weakref.ref[Any] | None = None
        self._has_loaded_weights = False
        self._is_told = False
        """Whether the numbers come through `count_as`."""

    def install(self, marker_file: str) -> None:
        """Begin to count. Each step is written to `marker_file` at once, since a killed rank sends no last report."""
        with open(marker_file, "r+b") as file:
            self._marker = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        is_compiling = sys.modules["torch"].compiler.is_compiling

        def before_step(optimizer: Any, *_: object) -> None:
            if not (is_compiling() or self.optimizer_steps):
                self.first_weights = _fingerprint_of(optimizer)

        def after_step(optimizer: Any, *_: object) -> None:
            if not is_compiling():
                self._count(optimizer)

        private_torch.hide_from_dynamo(before_step)
        private_torch.hide_from_dynamo(after_step)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(before_step)
        optimizers.register_optimizer_step_post_hook(after_step)
        private_torch.patch_weight_loading(self._noting_load)

    def go_on_after(self, step: int) -> None:
        """Take note that the state of this step is being restored."""
        self._is_told = True
        self.resumed_after = step

    def count_as(self, step: int) -> None:
        """Take the number of a finished step from the training loop, until `count_by_optimizer` is called."""
        self._is_told = True
        if step and not (self.last and self.last.number == step):
            self._finish(step)

    def count_by_optimizer(self) -> None:
        self._is_told = False

    def _noting_load(self, load: private_torch.Function) -> private_torch.Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            self._has_loaded_weights = True
            return load(*args, **kwargs)

        return load_state_dict

    def _count(self, optimizer: Any) -> None:
        self.optimizer_steps += 1
        if self._is_told:
            return
        if self.last is None:
            own_count = _steps_in_state(optimizer)
            self.resumed_after = max(0, own_count - 1)
            self.has_begun_anew = own_count == 1 and not self._has_loaded_weights
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if self._optimizer() is optimizer:
            self._finish((self.last.number if self.last else self.resumed_after) + 1)

    def _finish(self, step: int) -> None:
        self.last = FinishedStep(step, time.monotonic())
        self.first = self.first or self.last
        self._marker[0] = step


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
        return {
            "step": last.number + 1,
            "result": result,
            "resumed_step": self._steps.resumed_after,
            "has_begun_anew": self._steps.has_begun_anew,
            "first_weights": self._steps.first_weights,
        }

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


def _fingerprint_of(optimizer: Any) -> str:
    """Return that of the weights which are about to be updated, or nothing if they cannot be read now."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and cuda.is_current_stream_capturing():
        return ""
    with suppress(Exception):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return fingerprint([parameter for parameter in parameters if parameter.grad is not None])
    return ""
