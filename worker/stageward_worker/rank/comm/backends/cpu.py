"""The CPU back end: each side stream is a thread.

The default stream runs on the training thread, once the host has issued everything and drains. So, as on a GPU, an op
that blocks one stream does not keep a later op from starting on another.

Waking a thread costs more than sending a small message, which the kernel buffers and delivers by itself. So while
messages are small, `launch` holds all tasks back in one list, and `drain` runs them on the training thread, whatever
their stream. It puts each receive off until a later task cannot go on without it, so that the data has time to arrive.

One thread that runs every stream could deadlock where real streams would not. So the only thing that it waits for while
it holds tasks is the earliest receive. Before any other wait (a send that finds the socket full, or a collective) it
lets go: it hands the held tasks to their own streams. That keeps a `safe` plan from deadlocking.

`lockstep` turns off both the holding and the buffering, so that a plan which is not `safe` does just what its verdict
says.
"""

import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from stageward.streams import DEFAULT_STREAM
from stageward_worker.rank.comm.backends.base import Task
from stageward_worker.rank.comm.backends.gloo import GlooGroup
from stageward_worker.rank.comm.backends.sockets import SocketWire, accept, connect
from stageward_worker.rank.comm.cancellation import Aborted, Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress

SMALL_BYTES = 64 << 10
"""A message up to this size fits a new connection's window."""

Bell = SimpleQueue[None]
"""What a stream's thread sleeps on. A task that it waits for rings it on finishing, and so does a failure."""


class CpuTask:
    """A function that runs once the tasks in `after` have finished. It then rings the bells in `listeners`."""

    __slots__ = ("after", "bytes", "ended_at", "finished", "lazy", "listeners", "started_at", "stream", "work")
    issued = True

    def __init__(self, stream: str, work: Callable[[], None], after: Sequence[Any] = (), *, lazy: bool = False) -> None:
        self.stream, self.work, self.after, self.lazy = stream, work, after, lazy
        self.finished = False
        self.started_at = self.ended_at = 0.0
        self.bytes = 0
        self.listeners: list[Bell] = []

    def query(self) -> tuple[bool, bool]:
        return self.started_at > 0, self.finished

    def span(self) -> tuple[float, float]:
        return self.started_at, self.ended_at


def _nothing() -> None:
    pass


class _Stream:
    """A stream's queue of tasks, the bell that wakes its thread, and the last task launched on it."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[CpuTask | None] = SimpleQueue()
        self.bell: Bell = SimpleQueue()
        self.last: CpuTask | None = None


class CpuBackend:
    """The `Backend` for `device: cpu`: threads for streams, TCP connections for wires, and gloo for groups."""

    device = torch.device("cpu")

    def __init__(self, hosts: HostGroup, progress: Progress, cancellation: Cancellation, *, lockstep: bool) -> None:
        self.rank = hosts.rank
        self._hosts, self._progress, self._cancellation = hosts, progress, cancellation
        self.tasks: list[Task] = []
        self._lockstep = lockstep
        self._streams = {DEFAULT_STREAM: _Stream()}
        self._failure: BaseException | None = None
        self._wires: list[SocketWire] = []
        self._holding = False
        """Whether the training thread runs the tasks of all streams itself."""
        self._held: deque[CpuTask] = deque()
        """The held tasks that `drain` has not yet reached, in the order of their launch."""
        self._put_off: deque[CpuTask] = deque()
        """The held receives that `drain` has reached and skipped, oldest first."""
        cancellation.on_cancel(lambda: self._fail(Aborted()))

    def begin(self) -> None:
        self.tasks = []
        self._holding = not self._lockstep and all(wire.last_bytes <= SMALL_BYTES for wire in self._wires)

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Task] = (), *, lazy: bool = False) -> Task:
        queued = self._stream(stream)
        task = queued.last = CpuTask(stream, work, [*after, queued.last] if queued.last else after, lazy=lazy)
        self.tasks.append(task)
        (self._held.append if self._holding else queued.queue.put)(task)
        return task

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        self._let_go()
        watch(task := CpuTask(stream, work))
        if stream == DEFAULT_STREAM:
            self._run(task, self._streams[DEFAULT_STREAM].bell)
        else:
            self._stream(stream).queue.put(task)
        return task

    def join(self, task: Any) -> None:
        self._let_go()
        self._await([task], self._streams[DEFAULT_STREAM].bell)

    def is_behind(self, position: int) -> bool:
        return position < len(self.tasks) and self.tasks[position].query()[1]

    def flush(self) -> None:
        self.drain()

    def check_links(self) -> None:
        """There is nothing to check: on the CPU, a broken link always fails the call that uses it."""

    def drain(self) -> None:
        default = self._streams[DEFAULT_STREAM]
        # Run the held tasks in order, skipping receives. When the next task may not pass the skipped ones, run the
        # oldest of those and try again. A task that calls `_let_go` empties both lists, which ends the loop.
        while self._held:
            if self._held[0].lazy:
                self._put_off.append(self._held.popleft())
            else:
                self._run((self._held if self._may_pass(self._held[0]) else self._put_off).popleft(), default.bell)
        self._let_go()
        while not default.queue.empty() and (task := default.queue.get()):
            self._run(task, default.bell)
        self._await([stream.last for stream in self._streams.values() if stream.last], default.bell)

    def wire(self, name: str, sender: int, receiver: int) -> SocketWire:
        with self._progress.waiting_for_peers(name, f"connecting {name}", (sender, receiver)):
            connection = (connect if self.rank == sender else accept)(self._hosts, name)
        self._wires.append(
            SocketWire(connection, self._hosts, self._cancellation, lockstep=self._lockstep, on_full=self._let_go)
        )
        return self._wires[-1]

    def group(self, name: str, members: Sequence[int]) -> GlooGroup:
        with self._progress.waiting_for_peers(name, f"connecting {name}", members):
            return GlooGroup(self._hosts, self._hosts.new_group(name, members))

    def upload(self, batch: Any) -> Any:
        return batch

    def download(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Task:
        raise AssertionError("The CPU's tensors are on the host already.")

    def peak_memory_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def _may_pass(self, task: CpuTask) -> bool:
        """Whether `task` may run before the receives that were put off.

        All that it waits for has to be finished. And if it blocks, those receives must be able to go on without the
        training thread, so none of them may be on the default stream.
        """
        return all(earlier.finished for earlier in task.after) and all(
            passed.stream != DEFAULT_STREAM for passed in self._put_off
        )

    def _let_go(self) -> None:
        """Hand the held tasks to their streams, and hold no more until the next `begin`."""
        if self._holding:
            self._holding = False
            for waiting in (self._put_off, self._held):
                while waiting:
                    self._streams[waiting[0].stream].queue.put(waiting.popleft())

    def _stream(self, name: str) -> _Stream:
        if name not in self._streams:
            self._streams[name] = _Stream()
            threading.Thread(target=self._serve, args=(name,), name=f"stream {name}", daemon=True).start()
        return self._streams[name]

    def _serve(self, name: str) -> None:
        stream = self._streams[name]
        try:
            while not self._failure and (task := stream.queue.get()):
                self._run(task, stream.bell)
        except BaseException as error:
            self._fail(error)

    def _run(self, task: CpuTask, bell: Bell) -> None:
        self._await(task.after, bell)
        task.started_at = time.perf_counter()
        task.work()
        task.ended_at = time.perf_counter()
        task.finished = True
        task.after, task.work = (), _nothing  # Its tensors need not last as long as its times.
        for listener in task.listeners:
            listener.put(None)

    def _await(self, tasks: Sequence[CpuTask], bell: Bell) -> None:
        for task in tasks:
            if not task.finished:
                task.listeners.append(bell)
                while not (task.finished or self._failure):
                    bell.get()
        if self._failure:
            raise self._failure

    def _fail(self, error: BaseException) -> None:
        """Keep the first error, and wake every stream's thread so that it raises the error or ends."""
        self._failure = self._failure or error
        for stream in list(self._streams.values()):
            stream.queue.put(None)
            stream.bell.put(None)
