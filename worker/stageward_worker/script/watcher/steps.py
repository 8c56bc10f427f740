"""Counts a script's steps, by a hook that torch calls after every optimizer's."""

import mmap
import sys
import time
import weakref
from typing import Any

from stageward_worker.script.watcher.patching import hide_from_dynamo


class Steps:
    """Follows the first optimizer to step, for as long as that lives."""

    def __init__(self) -> None:
        self._marker = memoryview(bytearray(8)).cast("Q")
        self.last = (0, 0.0)
        """The last step to have finished, and when it did."""
        self.first: tuple[int, float] | None = None
        self.resumed_after = 0
        """The step that the script has gone on from, if its optimizer's state tells that, as Adam's does."""
        self._optimizer: weakref.ref[Any] | None = None

    def install(self, torch: Any, marker_file: str) -> None:
        """Each step is written to `marker_file` at once, since a rank that is killed sends no last report."""
        with open(marker_file, "r+b") as file:
            self._marker = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        is_compiling = torch.compiler.is_compiling

        def count(optimizer: Any, *_: object) -> None:
            if not is_compiling():
                self._count(optimizer)

        hide_from_dynamo(torch, count)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)

    def _count(self, optimizer: Any) -> None:
        if self._optimizer is None:
            self.resumed_after = max(0, _own_count(optimizer) - 1)
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = weakref.ref(optimizer)
        if self._optimizer() is optimizer:
            self.last = (self.last[0] or self.resumed_after) + 1, time.monotonic()
            self.first, self._marker[0] = self.first or self.last, self.last[0]


def _own_count(optimizer: Any) -> int:
    """If the count is on a GPU, this waits for it, once in the life of the process."""
    try:
        return int(next(iter(optimizer.state.values()))["step"])
    except Exception:
        return 0
