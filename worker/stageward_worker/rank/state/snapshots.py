"""Training state in memory that the agent owns, so that it outlives the rank.

There are two slots. The older is overwritten only after a commit at which every rank had finished the newer one, so
some step is always whole everywhere.

On a GPU the state is first copied to pinned memory, on a stream of its own and under the next forward, and a thread
then writes it to the slot. A layer may change its own state, so it waits for its own copy. The optimizer's state, which
is most of the whole, has until the next commit.
"""

import os
import pickle
import struct
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from stageward_worker.rank.comm.backends.base import Backend, Task
from stageward_worker.rank.state.pickling import SplitPickler, unpickle_all
from stageward_worker.rank.state.training_state import OF_LAYERS, Captured, TrainingState, Use
from stageward_worker.workloads.contract import layer_of

TIME_SHARE = 0.03
_FIRST_GUESS_BYTES_PER_S = 1e9
_INDEX = struct.Struct("2Q")  # The step in each slot, or 0.
_LOOK_EVERY_S = 0.002


class Snapshots:
    """Takes and restores one rank's snapshots, in three memory files from the agent: an index, and the two slots."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._index, *self._slots = descriptors
        self._cost_s: float | None = None
        self._last_at = time.perf_counter()
        self._staged: list[torch.Tensor] = []
        """On a GPU, the pinned copies of the state's tensors. Each snapshot reuses those of the last."""
        self._copying: dict[int, tuple[Backend, Task]] = {}
        """By layer index, the copy to pinned memory that the layer has yet to wait for."""
        self._writer = ThreadPoolExecutor(1, "snapshot")
        self._writing: Future[None] | None = None

    def steps(self) -> list[int]:
        return [step for step in self._read_index() if step]

    def affordable(self, state: TrainingState) -> bool:
        """Whether the last snapshot is whole, and one more now would keep them within their share of the time."""
        if self._writing and not self._writing.done():
            return False
        if self._cost_s is None:
            weights = sum(parameter.nbytes for parameter in state.sharding.trainable.values())
            self._cost_s = 3 * weights / _FIRST_GUESS_BYTES_PER_S  # With Adam's two moments.
            self._last_at = time.perf_counter()
        return (time.perf_counter() - self._last_at) * TIME_SHARE >= self._cost_s

    def take(self, state: TrainingState, backend: Backend) -> None:
        """Overwrite the older slot, which counts as empty meanwhile. On a GPU this returns before it is written."""
        self.finish()
        began = time.perf_counter()
        steps = self._read_index()
        slot = steps.index(min(steps))
        self._mark(slot, 0)
        pickled, tensors_until = _pickle_state(state)
        if backend.device.type == "cpu":
            self._write(slot, state.committed.step, pickled.structure, pickled.tensors)
            self._note_cost(began)
            return
        copies = self._stage(pickled.tensors)
        first = 0
        for layer, end in tensors_until.items():
            self._copying[layer], first = (backend, backend.download(copies[first:end])), end
        last_copy = backend.download(copies[first:])
        self._writing = self._writer.submit(
            self._write_staged, last_copy, began, slot, state.committed.step, pickled.structure
        )

    def before_change(self, index: int) -> None:
        """Make the default stream wait until this layer has been copied. Call it before anything changes the layer."""
        if index in self._copying:
            backend, task = self._copying.pop(index)
            backend.join(task)

    def finish(self) -> None:
        """Wait until the snapshot under way, if any, is whole."""
        writing, self._writing, self._copying = self._writing, None, {}
        if writing:
            writing.result()

    def restore(self, state: TrainingState, step: int) -> None:
        slot = self._read_index().index(step)
        with open(self._slots[slot], "rb", closefd=False) as file:
            file.seek(0)
            sections = unpickle_all(*torch.load(file, weights_only=False))  # Only this rank ever wrote the file.
        captured: Captured = defaultdict(dict)
        for section in sections:
            for part, values in section.items():
                captured[part] |= values
        state.restore(captured, Use.SNAPSHOT)

    def forget_after(self, step: int) -> None:
        """Drop the snapshots of later steps than the one that the job goes on from. Not every rank has them whole."""
        for slot, held in enumerate(self._read_index()):
            if held > step:
                self._mark(slot, 0)

    def _stage(self, tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pair each tensor with its place in pinned memory, allocating anew only where a shape or dtype has changed."""
        for number, tensor in enumerate(tensors):
            if number >= len(self._staged) or _form(self._staged[number]) != _form(tensor):
                self._staged[number : number + 1] = [torch.empty_like(tensor, device="cpu", pin_memory=True)]
        del self._staged[len(tensors) :]
        return list(zip(tensors, self._staged, strict=True))

    def _write_staged(self, last_copy: Task, began: float, slot: int, step: int, structure: bytes) -> None:
        while not last_copy.query()[1]:
            time.sleep(_LOOK_EVERY_S)
        self._note_cost(began)  # Training cannot have waited for longer than the copies took.
        self._write(slot, step, structure, self._staged)

    def _write(self, slot: int, step: int, structure: bytes, tensors: list[torch.Tensor]) -> None:
        checksums = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(False)
        with open(self._slots[slot], "r+b", closefd=False) as file:
            file.seek(0)
            torch.save((structure, tensors), file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
            file.truncate()
        torch.serialization.set_crc32_options(checksums)
        self._mark(slot, step)

    def _note_cost(self, began: float) -> None:
        self._last_at = time.perf_counter()
        self._cost_s = self._last_at - began

    def _read_index(self) -> list[int]:
        return list(_INDEX.unpack(os.pread(self._index, _INDEX.size, 0).ljust(_INDEX.size, b"\0")))

    def _mark(self, slot: int, step: int) -> None:
        steps = self._read_index()
        steps[slot] = step
        os.pwrite(self._index, _INDEX.pack(*steps), 0)


def _pickle_state(state: TrainingState) -> tuple[SplitPickler, dict[int, int]]:
    """Pickle the layers in the order of the forward, and then the rest. Say where each layer's tensors end."""
    captured = state.capture(Use.SNAPSHOT)
    layers: dict[int, Captured] = {index: {} for index in sorted(state.layers)}
    for part in OF_LAYERS:
        for name, value in captured.pop(part, {}).items():
            layers[layer_of(name)].setdefault(part, {})[name] = value
    pickler, tensors_until = SplitPickler(), {}
    for index, layer in layers.items():
        pickler.dump(layer)
        tensors_until[index] = len(pickler.tensors)
    pickler.dump(captured)
    return pickler, tensors_until


def _form(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size]:
    return tensor.dtype, tensor.shape
