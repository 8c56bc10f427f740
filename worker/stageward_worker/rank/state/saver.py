"""Writes checkpoints in the background, and publishes one only when every rank's part is whole."""

import shutil
import threading
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.state import checkpoints
from stageward_worker.rank.state.output import CHECKPOINTS, Output
from stageward_worker.rank.state.training_state import TrainingState


class PartStatus(IntEnum):
    """How far a rank's part of the checkpoint under way has got. It is `PENDING` too when none is under way."""

    PENDING = 0
    WHOLE = 1
    FAILED = 2


class Saver:
    """Writes this rank's part of one checkpoint at a time, on a thread. Rank 0 also publishes and prunes them.

    The ranks learn how each other's parts fare from their votes at each commit, so training waits for a write only in
    `finish`.
    """

    def __init__(self, output: Output, hosts: HostGroup, progress: Progress, keep: int, last_step: int) -> None:
        self._output, self._hosts, self._progress, self._keep = output, hosts, progress, keep
        self.last_step = last_step
        """The step of the last checkpoint that was begun, or that the attempt found when it started."""
        self.part = PartStatus.PENDING
        self._writer: threading.Thread | None = None
        self._data_position: dict[str, Any] = {}

    def begin(self, state: TrainingState) -> None:
        self.finish()
        self.last_step = self._progress.saving_step = state.committed.step
        entries, self._data_position = checkpoints.entries_of(state)
        self._writer = threading.Thread(target=self._write, args=(entries,), name="checkpoint")
        self._writer.start()

    def finish(self) -> None:
        """Wait for the checkpoint under way, on all ranks."""
        if writer := self._writer:
            self._hosts.wait(writer.join)
            self.settle(self._hosts.gather("finishing a checkpoint", torch.tensor([int(self.part)]))[:, 0].tolist())

    def settle(self, parts: Sequence[float]) -> None:
        """End the checkpoint once no rank's `PartStatus` is pending. Rank 0 then publishes it, unless a part failed."""
        if PartStatus.PENDING in parts:
            return
        self._writer, self.part = None, PartStatus.PENDING
        if self._hosts.rank != 0:
            return
        name = checkpoints.checkpoint_name(self.last_step)
        if PartStatus.FAILED not in parts:
            try:
                self._publish(name)
            except OSError as error:
                self._fail(error)
        shutil.rmtree(self._output.staging / name, ignore_errors=True)

    def _write(self, entries: dict[str, Any]) -> None:
        progress = self._progress
        try:
            folder = self._output.staging / checkpoints.checkpoint_name(self.last_step)
            checkpoints.write_part(entries, folder, self._hosts.rank)
        except (Exception, CheckpointException) as error:
            self._fail(error)
            outcome = PartStatus.FAILED
        else:
            progress.save_error = ""
            outcome = PartStatus.WHOLE
        progress.saving_step = 0
        self.part = outcome

    def _publish(self, name: str) -> None:
        output = self._output
        checkpoints.seal(output.staging / name, self.last_step, self._hosts.size, self._data_position)
        (output.folder / CHECKPOINTS).mkdir(exist_ok=True)
        output.publish(f"{CHECKPOINTS}/{name}")
        for old in checkpoints.whole_checkpoints(output.folder)[: -self._keep]:
            shutil.rmtree(old.rename(output.staging / old.name))  # Moved first, so that none is seen half gone.

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, CheckpointException):
            error = next(iter(error.failures.values()))[0]
        while error.__context__ and not isinstance(error, OSError):
            error = error.__context__
        self._progress.save_error = f"The checkpoint of step {self.last_step} could not be written: {error}"
