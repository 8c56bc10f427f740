"""Training state in memory that the agent owns, so that it outlives the rank.

There are two slots. The older is overwritten only after a later commit, by which time every rank has finished
the newer one; so some step is always whole everywhere.
"""

import os
import struct
import time
from collections.abc import Sequence

import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.model import Model

TIME_SHARE = 0.03
_FIRST_GUESS_BYTES_PER_S = 1e9
_INDEX = struct.Struct("2Q")  # The step in each slot, or 0.


class Snapshots:
    def __init__(self, descriptors: Sequence[int]) -> None:
        self._index, *self._slots = descriptors
        self._cost_s: float | None = None
        self._last_at = time.perf_counter()

    def steps(self) -> list[int]:
        return [step for step in self._read_index() if step]

    def affordable(self, model: Model) -> bool:
        """Whether one more now would keep snapshots within their share of the time."""
        if self._cost_s is None:
            weights = sum(parameter.nbytes for parameter in model.trainable.values())
            self._cost_s = 3 * weights / _FIRST_GUESS_BYTES_PER_S  # With Adam's two moments.
            self._last_at = time.perf_counter()
        return (time.perf_counter() - self._last_at) * TIME_SHARE >= self._cost_s

    def take(self, model: Model) -> None:
        began = time.perf_counter()
        steps = self._read_index()
        slot = steps.index(min(steps))
        self._mark(slot, 0)
        state = {
            "commit": model.committed.SerializeToString(),
            "weights": model.weights(),
            "volatile": model.volatile_buffers(),
            "optimizer": model.optimizer and model.optimizer.state_dict(),
            "scheduler": model.scheduler and model.scheduler.state_dict(),
        }
        checksums = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(False)
        with open(self._slots[slot], "r+b", closefd=False) as file:
            file.seek(0)
            torch.save(state, file)
            file.truncate()
        torch.serialization.set_crc32_options(checksums)
        self._mark(slot, model.committed.step)
        self._last_at = time.perf_counter()
        self._cost_s = self._last_at - began

    def restore(self, model: Model, step: int) -> None:
        slot = self._read_index().index(step)
        with open(self._slots[slot], "rb", closefd=False) as file:
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=False)  # Only this rank ever wrote it.
        model.discard_step()
        model.load_weights(state["weights"], state["volatile"])
        if model.optimizer:
            model.load_optimizer(state["optimizer"])
        if model.scheduler:
            model.scheduler.load_state_dict(state["scheduler"])
        model.committed = pb.Commit.FromString(state["commit"])

    def forget_after(self, step: int) -> None:
        """Drop what is not whole on every rank."""
        for slot, held in enumerate(self._read_index()):
            if held > step:
                self._mark(slot, 0)

    def _read_index(self) -> list[int]:
        return list(_INDEX.unpack(os.pread(self._index, _INDEX.size, 0).ljust(_INDEX.size, b"\0")))

    def _mark(self, slot: int, step: int) -> None:
        steps = self._read_index()
        steps[slot] = step
        os.pwrite(self._index, _INDEX.pack(*steps), 0)
