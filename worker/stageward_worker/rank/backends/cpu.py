"""The CPU back end: each side stream is a thread, and gloo's sends block until their receive is posted.

The default stream runs on the training thread, once the host has issued everything and drains. So, as on a
GPU, an op that blocks one stream keeps no later op from another.
"""

import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from stageward.plan import DEFAULT_STREAM
from stageward_worker.rank.backends.base import Task
from stageward_worker.rank.backends.hosts import Hosts
from stageward_worker.rank.cancellation import Aborted

Bell = SimpleQueue[None]


class CpuTask:
    __slots__ = ("after", "bytes", "ended_at", "finished", "listeners", "started_at", "work")

    def __init__(self, work: Callable[[], None], after: Sequence[Any]) -> None:
        self.work, self.after = work, after
        self.finished = False
        self.started_at = self.ended_at = 0.0
        self.bytes = 0
        self.listeners: list[Bell] = []

    def query(self) -> tuple[bool, bool]:
        return self.started_at > 0, self.finished

    def span(self) -> tuple[float, float]:
        return self.started_at, self.ended_at


class _Stream:
    def __init__(self) -> None:
        self.queue: SimpleQueue[CpuTask | None] = SimpleQueue()
        self.bell: Bell = SimpleQueue()
        self.last: CpuTask | None = None


class CpuBackend:
    device = torch.device("cpu")

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.tasks: list[Task] = []
        self._streams = {DEFAULT_STREAM: _Stream()}
        self._failure: BaseException | None = None
        self._wires: Counter[tuple[int, int]] = Counter()
        hosts.cancellation.on_cancel(lambda: self._fail(Aborted()))

    def begin(self) -> None:
        self.tasks = []

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Task] = ()) -> Task:
        if stream not in self._streams:
            self._streams[stream] = _Stream()
            threading.Thread(target=self._serve, args=(stream,), name=f"stream {stream}", daemon=True).start()
        queued = self._streams[stream]
        task = queued.last = CpuTask(work, after)
        self.tasks.append(task)
        queued.queue.put(task)
        return task

    def drain(self) -> None:
        default = self._streams[DEFAULT_STREAM]
        while not default.queue.empty() and (task := default.queue.get()):
            self._run(task, default.bell)
        self._await([stream.last for stream in self._streams.values() if stream.last], default.bell)

    def wire(self, name: str, sender: int, receiver: int) -> "GlooWire":
        pair = min(sender, receiver), max(sender, receiver)
        self._wires[pair] += 1
        return GlooWire(self.hosts, sender + receiver - self.hosts.rank, tag=self._wires[pair])

    def group(self, name: str, members: Sequence[int]) -> "GlooGroup":
        with self.hosts.progress.meet(name, f"connecting {name}", members):
            return GlooGroup(self.hosts, self.hosts.new_group(name, members))

    def upload(self, batch: Any) -> Any:
        return batch

    def peak_memory_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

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
        task.after = ()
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
        self._failure = self._failure or error
        for stream in list(self._streams.values()):
            stream.queue.put(None)
            stream.bell.put(None)


class GlooWire:
    def __init__(self, hosts: Hosts, peer: int, tag: int) -> None:
        self._hosts, self._peer, self._tag = hosts, peer, tag

    def send(self, data: torch.Tensor) -> None:
        self._hosts.wait(lambda: self._hosts.world.send([data], self._peer, self._tag).wait())

    def receive(self, data: torch.Tensor) -> None:
        self._hosts.wait(lambda: self._hosts.world.recv([data], self._peer, self._tag).wait())


class GlooGroup:
    def __init__(self, hosts: Hosts, group: Any) -> None:
        self._hosts, self._group = hosts, group

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._hosts.wait(lambda: self._group.allreduce([tensor]).wait())
