"""A group of ranks whose collectives the diagnosis can follow, and whose cost to compute is measured."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from stageward.streams import DEFAULT_STREAM, CollectiveKind
from stageward_worker.rank.comm.backends.base import Backend, Task
from stageward_worker.rank.monitoring.progress import Collective, CollectiveTask, Progress

Pending = tuple[Collective, Task]
"""A collective that has been started, and the task that runs it."""


def group_name(role: str, members: Sequence[int]) -> str:
    """Return a group's name. It lists every member, as it is the key of the group in the store and in the diagnosis."""
    return f"{role} of ranks {', '.join(map(str, members))}"


class MonitoredGroup:
    """Runs a group's collectives as tasks, and logs each in `Progress` for the reports and the step's times.

    All members start its collectives in the same order, from the default stream. So a collective has the same number on
    every member, which is how the diagnosis sees who has not joined it.
    """

    def __init__(self, backend: Backend, progress: Progress, role: str, members: Sequence[int]) -> None:
        """`role` tells the group from others with the same members, as "the data group" does."""
        name = group_name(role, members)
        self._backend = backend
        self._progress = progress
        self._name = name
        self._members = members
        self.communicator = backend.group(name, members)
        self.index = members.index(backend.rank)
        self.size = len(members)
        self._last_number = progress.joined[name]

    def start(
        self,
        kind: CollectiveKind,
        purpose: str,
        call: Callable[[torch.Tensor], None],
        tensor: torch.Tensor,
        stream: str,
    ) -> Pending:
        """Queue `call(tensor)` on `stream`, behind what the default stream holds so far."""
        self._last_number += 1
        collective = Collective(kind, purpose, self._name, self._members, self._last_number, tensor.nbytes, stream)
        watch = partial(self._log, collective, runs=True, blocks=stream == DEFAULT_STREAM)
        return collective, self._backend.aside(stream, partial(call, tensor), watch)

    def wait(self, pending: Pending) -> None:
        """Make the default stream wait for a collective that `start` has queued."""
        collective, task = pending
        if collective.stream != DEFAULT_STREAM:
            watch = partial(self._log, collective, runs=False, blocks=True)
            self._backend.aside(DEFAULT_STREAM, partial(self._backend.join, task), watch)

    def run(
        self, kind: CollectiveKind, purpose: str, call: Callable[[torch.Tensor], None], tensor: torch.Tensor
    ) -> None:
        """Queue `call(tensor)` on the default stream itself, so that it needs no `wait`."""
        self.start(kind, purpose, call, tensor, DEFAULT_STREAM)

    def settle(self) -> None:
        """Make the host wait for the device, so that it can read a result. This is for use outside an op list."""
        self._backend.drain()

    def _log(self, collective: Collective, task: Task, *, runs: bool, blocks: bool) -> None:
        self._progress.collectives.listed.append(CollectiveTask(collective, runs, blocks, task))
