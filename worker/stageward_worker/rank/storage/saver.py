"""Writes checkpoints in the background, and publishes one only when every rank's part is whole."""

import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from stageward.checkpoint_names import CHECKPOINTS, checkpoint_name, checkpoints_in
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.monitoring.storage_problems import StorageProblems, root_cause
from stageward_worker.rank.state.training_state import TrainingState
from stageward_worker.rank.storage import checkpoints
from stageward_worker.rank.storage.output import Output
from stageward_worker.rank.storage.parts import part_after_step
from stageward_worker.rank.storage.results import ResultFiles
from stageward_worker.rank.storage.settings import Settings

_FIRST_RETRY_S = 2.0
_LONGEST_RETRY_S = 120.0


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

    def __init__(
        self,
        output: Output,
        results: ResultFiles | None,
        hosts: HostGroup,
        progress: Progress,
        problems: StorageProblems,
        keep: int,
    ) -> None:
        """Only rank 0 has `results`. `keep` is how many checkpoints stay in the folder."""
        self._output = output
        self._results = results
        self._hosts = hosts
        self._keep = keep
        self._progress = progress
        self._problems = problems
        self.last_step = 0
        """The step of the last checkpoint that was begun, or that the attempt found when it started."""
        self.part = PartStatus.PENDING
        self._writer: threading.Thread | None = None
        self._retry_s = _FIRST_RETRY_S
        self._retry_at = time.monotonic()

    @property
    def has_failed(self) -> bool:
        """Whether the last checkpoint failed on this rank."""
        return pb.StorageProblem.CHECKPOINT in self._problems.current

    @property
    def wants_retry(self) -> bool:
        return self.has_failed and self._writer is None and time.monotonic() >= self._retry_at

    def begin(self, state: TrainingState, settings: Settings) -> None:
        """Copy the state to the host, and start to write it. This first waits for any earlier checkpoint."""
        self.finish()
        self.last_step = state.committed.step
        self._progress.saving_step = self.last_step
        part = part_after_step(state, settings)
        self._manifest = part.manifest
        entries = part.on_host()
        self._writer = threading.Thread(target=self._write, args=(entries,), name="checkpoint")
        self._writer.start()

    def finish(self) -> None:
        """Wait for the checkpoint under way, on all ranks."""
        if self._writer is None:
            return
        self._hosts.wait(self._writer.join)
        parts = self._hosts.gather("finishing a checkpoint", torch.tensor([int(self.part)]))
        self.settle(parts.flatten().tolist())

    def settle(self, parts: Sequence[float]) -> None:
        """End the checkpoint once no rank's `PartStatus` is pending. Rank 0 then publishes it, unless a part failed."""
        if PartStatus.PENDING in parts:
            return
        self._writer = None
        self.part = PartStatus.PENDING
        if PartStatus.FAILED not in parts:
            try:
                self._publish()
            except OSError as error:
                self._fail(error)
            else:
                self._problems.clear(pb.StorageProblem.CHECKPOINT)
                self._retry_s = _FIRST_RETRY_S
                self.report_checkpoints()
        if self._results:
            shutil.rmtree(self._staged_checkpoint(), ignore_errors=True)

    def report_checkpoints(self) -> None:
        if self._results:
            report_checkpoints(self._output, self._progress)

    def _staged_checkpoint(self) -> Path:
        return self._output.staging / checkpoint_name(self.last_step)

    def _publish(self) -> None:
        if self._results:
            self._results.write(durably=True)  # No checkpoint may be ahead of the metrics after a power cut.
            checkpoints.publish(self._output, self._manifest, self._hosts.size, self._keep)

    def _write(self, entries: dict[str, Any]) -> None:
        try:
            checkpoints.write_part(entries, self._staged_checkpoint(), self._hosts.rank)
        except (Exception, CheckpointException) as error:
            self._fail(error)
            outcome = PartStatus.FAILED
        else:
            outcome = PartStatus.WHOLE
        self._progress.saving_step = 0
        self.part = outcome

    def _fail(self, error: BaseException) -> None:
        text = f"The checkpoint of step {self.last_step} could not be written: {root_cause(error)}"
        self._problems.note(pb.StorageProblem.CHECKPOINT, text)
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)


def report_checkpoints(output: Output, progress: Progress) -> None:
    with suppress(OSError):
        steps = list(checkpoints_in(output.folder / CHECKPOINTS))
        progress.note(checkpoints=pb.CheckpointList(steps=steps))
