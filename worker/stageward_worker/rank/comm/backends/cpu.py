"""The CPU back end: each side stream is a thread.

The default stream runs on the training thread, once the host has issued everything and drains. So, as on a GPU, an op
that blocks one stream does not keep a later op from starting on another.

Waking a thread costs more than sending a small message, which the kernel buffers and delivers by itself. So while
messages are small, `launch` holds all tasks back in one list, and `drain` runs them on the training thread, whatever
their stream. It defers each receive until a later task cannot go on without it, so that the data has time to arrive.

One thread that runs every stream could deadlock where real streams would not. So the only thing that it waits for while
it holds tasks is the earliest receive. Before any other wait (a send that finds the socket full, or a collective) it
releases the held tasks to their own streams. That keeps a `safe` plan from deadlocking.

`lockstep` turns off both the holding and the buffering, so that a plan which is not `safe` does just what its verdict
says.
"""

import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import torch

from stageward.streams import DEFAULT_STREAM
from stageward_worker.rank.comm.backends.base import Task
from stageward_worker.rank.comm.backends.gloo import GlooGroup
from stageward_worker.rank.comm.backends.sockets import SocketWire, accept, connect
from stageward_worker.rank.comm.cancellation import Aborted, Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.host_delays import NO_DELAYS, HostDelays, host_delays
from stageward_worker.rank.monitoring.progress import Progress

SMALL_BYTES = 64 << 10
"""A message up to this size fits a new connection's window."""

Wakeup = SimpleQueue[None]
"""The queue on which a stream's thread sleeps. It gets an item when an awaited task finishes, and on a failure."""


class CpuTask:
    """A function that runs once the tasks in `after` have finished. It then wakes its `waiters`."""

    __slots__ = ("after", "bytes", "delays", "ended_at", "finished", "lazy", "started_at", "stream", "waiters", "work")
    issued = True

    def __init__(self, stream: str, work: Callable[[], None], after: Sequence[Any] = (), *, lazy: bool = False) -> None:
        self.stream = stream
        self.work = work
        self.after = after
        self.lazy = lazy
        self.finished = False
        self.started_at = 0.0
        self.ended_at = 0.0
        self.bytes = 0
        self.delays = NO_DELAYS
        self.waiters: list[Wakeup] = []

    def run(self, before: HostDelays) -> HostDelays:
        """Do the work, given the thread's delays so far. Return what they are afterwards."""
        self.started_at = time.perf_counter()
        self.work()
        self.ended_at = time.perf_counter()
        delays = host_delays()
        if delays != before:
            self.delays = delays.since(before)
        self.finished = True
        # A task is kept for its times. The tensors that it refers to can be freed now.
        self.after = ()
        self.work = _nothing
        for waiter in self.waiters:
            waiter.put(None)
        return delays

    def query(self) -> tuple[bool, bool]:
        return self.started_at > 0, self.finished

    def span(self) -> tuple[float, float]:
        return self.started_at, self.ended_at


def _nothing() -> None:
    pass


_stream_of = attrgetter("stream")


class _Stream:
    """A stream's queue of tasks, the queue that wakes its thread, and the last task launched on it."""

    def __init__(self) -> None:
        self.queue: SimpleQueue[CpuTask | None] = SimpleQueue()
        self.wakeup: Wakeup = SimpleQueue()
        self.last: CpuTask | None = None


class CpuBackend:
    """The `Backend` for `device: cpu`: threads for streams, TCP connections for wires, and gloo for groups."""

    device = torch.device("cpu")

    def __init__(self, hosts: HostGroup, progress: Progress, cancellation: Cancellation, *, lockstep: bool) -> None:
        self.rank = hosts.rank
        self._hosts = hosts
        self._progress = progress
        self._cancellation = cancellation
        self.tasks: list[Task] = []
        self._lockstep = lockstep
        self._default = _Stream()
        self._streams = {DEFAULT_STREAM: self._default}
        self._failure: BaseException | None = None
        self._wires: list[SocketWire] = []
        self._holding = False
        """Whether the training thread runs the tasks of all streams itself."""
        self._held: deque[CpuTask] = deque()
        """The held tasks that `drain` has not yet reached, in the order of their launch."""
        self._deferred: deque[CpuTask] = deque()
        """The held receives that `drain` has reached and skipped, oldest first."""
        cancellation.on_cancel(lambda: self._fail(Aborted()))

    def begin(self) -> None:
        self.tasks = []
        self._holding = not self._lockstep and all(wire.last_bytes <= SMALL_BYTES for wire in self._wires)

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Task] = (), *, lazy: bool = False) -> Task:
        target = self._stream(stream)
        if target.last:
            after = [*after, target.last]
        task = CpuTask(stream, work, after, lazy=lazy)
        target.last = task
        self.tasks.append(task)
        if self._holding:
            self._held.append(task)
        else:
            target.queue.put(task)
        return task

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        self._release_held()
        task = CpuTask(stream, work)
        watch(task)
        if stream == DEFAULT_STREAM:
            self._run(task, self._default.wakeup)
        else:
            self._stream(stream).queue.put(task)
        return task

    def join(self, task: Any) -> None:
        self._release_held()
        self._await([task], self._default.wakeup)

    def is_behind(self, position: int) -> bool:
        if position >= len(self.tasks):
            return False
        _, finished = self.tasks[position].query()
        return finished

    def flush(self) -> None:
        self.drain()

    def check_links(self) -> None:
        """There is nothing to check: on the CPU, a broken link always fails the call that uses it."""

    def drain(self) -> None:
        self._run_held()
        self._release_held()
        default = self._default
        while not default.queue.empty():
            task = default.queue.get()
            if task is None:  # `_fail` has put it there, and `_await` raises the failure.
                break
            self._run(task, default.wakeup)
        last_tasks = [stream.last for stream in self._streams.values() if stream.last]
        self._await(last_tasks, default.wakeup)

    def wire(self, name: str, sender: int, receiver: int) -> SocketWire:
        with self._progress.waiting_for_peers(name, f"connecting {name}", (sender, receiver)):
            open_connection = connect if self.rank == sender else accept
            connection = open_connection(self._hosts, name)
        wire = SocketWire(
            connection, self._hosts, self._cancellation, lockstep=self._lockstep, on_full=self._release_held
        )
        self._wires.append(wire)
        return wire

    def group(self, name: str, members: Sequence[int]) -> GlooGroup:
        with self._progress.waiting_for_peers(name, f"connecting {name}", members):
            return GlooGroup(self._hosts, self._hosts.new_group(name, members))

    def upload(self, batch: Any) -> Any:
        return batch

    def download(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Task:
        raise AssertionError("The CPU's tensors are on the host already.")

    def peak_memory_bytes(self) -> int:
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak_kib * 1024

    def _run_held(self) -> None:
        """Run the held tasks in order, and defer each receive until a later task may not pass it.

        A task that calls `_release_held` empties both lists, which ends the loop.
        """
        delays = host_delays()  # Nothing waits between these tasks, so each one's last reading is the next one's first.
        while self._held:
            task = self._held[0]
            if task.lazy:
                self._deferred.append(self._held.popleft())
                continue
            source = self._held if self._may_pass(task) else self._deferred
            if self._failure:
                raise self._failure
            delays = source.popleft().run(delays)

    def _may_pass(self, task: CpuTask) -> bool:
        """Whether `task` may run before the deferred receives.

        All that it waits for has to be finished. And if it blocks, those receives must be able to go on without the
        training thread, so none of them may be on the default stream.
        """
        for earlier in task.after:
            if not earlier.finished:
                return False
        return DEFAULT_STREAM not in map(_stream_of, self._deferred)

    def _release_held(self) -> None:
        """Hand the held tasks to their streams, and hold no more until the next `begin`."""
        if not self._holding:
            return
        self._holding = False
        for tasks in (self._deferred, self._held):
            while tasks:
                task = tasks.popleft()
                self._streams[task.stream].queue.put(task)

    def _stream(self, name: str) -> _Stream:
        if name not in self._streams:
            self._streams[name] = _Stream()
            threading.Thread(target=self._serve, args=(name,), name=f"stream {name}", daemon=True).start()
        return self._streams[name]

    def _serve(self, name: str) -> None:
        stream = self._streams[name]
        try:
            while not self._failure:
                task = stream.queue.get()
                if task is None:
                    return
                self._run(task, stream.wakeup)
        except BaseException as error:
            self._fail(error)

    def _run(self, task: CpuTask, wakeup: Wakeup) -> None:
        self._await(task.after, wakeup)
        task.run(host_delays())

    def _await(self, tasks: Sequence[CpuTask], wakeup: Wakeup) -> None:
        for task in tasks:
            if not task.finished:
                task.waiters.append(wakeup)
                while not (task.finished or self._failure):
                    wakeup.get()
        if self._failure:
            raise self._failure

    def _fail(self, error: BaseException) -> None:
        """Keep the first error, and wake every stream's thread so that it raises the error or ends."""
        self._failure = self._failure or error
        for stream in list(self._streams.values()):
            stream.queue.put(None)
            stream.wakeup.put(None)
