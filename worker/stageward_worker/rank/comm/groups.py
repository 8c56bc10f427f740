"""A group of ranks whose collectives the diagnosis can follow, and whose cost to compute is measured."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from stageward.streams import DEFAULT_STREAM, CollectiveKind
from stageward_worker.rank.comm.backends.base import Backend, Task
from stageward_worker.rank.monitoring.progress import Collective, CollectiveTask, Progress

Pending = tuple[Collective, Task]


class MonitoredGroup:
    """All members start its collectives in the same order, from the default stream."""

    def __init__(self, backend: Backend, progress: Progress, name: str, members: Sequence[int]) -> None:
        self._backend, self._progress, self._name, self._members = backend, progress, name, members
        self.communicator = backend.group(name, members)
        self.index, self.size = members.index(backend.rank), len(members)
        self._number = self._progress.joined[name]

    def start(
        self,
        kind: CollectiveKind,
        purpose: str,
        call: Callable[[torch.Tensor], None],
        tensor: torch.Tensor,
        stream: str,
    ) -> Pending:
        """Queue `call(tensor)` on `stream`, behind what the default stream holds so far."""
        self._number += 1
        collective = Collective(kind, purpose, self._name, self._members, self._number, tensor.nbytes, stream)
        watch = partial(self._log, collective, True, stream == DEFAULT_STREAM)
        return collective, self._backend.aside(stream, partial(call, tensor), watch)

    def wait(self, pending: Pending) -> None:
        """Make the default stream wait for it."""
        collective, task = pending
        if collective.stream != DEFAULT_STREAM:
            watch = partial(self._log, collective, False, True)
            self._backend.aside(DEFAULT_STREAM, partial(self._backend.join, task), watch)

    def run(
        self, kind: CollectiveKind, purpose: str, call: Callable[[torch.Tensor], None], tensor: torch.Tensor
    ) -> None:
        self.start(kind, purpose, call, tensor, DEFAULT_STREAM)

    def settle(self) -> None:
        """Outside an op list: make the host wait for the device, before it reads a result."""
        self._backend.drain()

    def _log(self, collective: Collective, runs: bool, blocks: bool, task: Task) -> None:
        self._progress.collectives.listed.append(CollectiveTask(collective, runs, blocks, task))
