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
from stageward_worker.rank.backends.base import Task, as_real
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


def _nothing() -> None:
    pass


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
        queued = self._stream(stream)
        task = queued.last = CpuTask(work, after)
        self.tasks.append(task)
        queued.queue.put(task)
        return task

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        watch(task := CpuTask(work, ()))
        if stream == DEFAULT_STREAM:
            self._run(task, self._streams[DEFAULT_STREAM].bell)
        else:
            self._stream(stream).queue.put(task)
        return task

    def join(self, task: Any) -> None:
        self._await([task], self._streams[DEFAULT_STREAM].bell)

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
        self._hosts.wait(lambda: self._group.allreduce([as_real(tensor)]).wait())

    def reduce(self, tensor: torch.Tensor, root: int) -> None:
        self._hosts.wait(lambda: self._group.reduce(as_real(tensor), root).wait())

    def reduce_scatter(self, flat: torch.Tensor) -> None:
        """As an exchange of shares. gloo's own is an all-reduce, which moves twice as much."""
        shares = as_real(flat).view(self._group.size(), -1)
        arrived = torch.empty_like(shares)
        self._hosts.wait(lambda: self._group.alltoall_base(arrived, shares, [], []).wait())
        torch.sum(arrived, dim=0, dtype=shares.dtype, out=shares[self._group.rank()])

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self._hosts.wait(lambda: self._group.broadcast(as_real(tensor), root).wait())

    def all_gather(self, flat: torch.Tensor) -> None:
        """As broadcasts, which work in place, where gloo's own goes through two copies."""
        shares = as_real(flat).chunk(self._group.size())
        self._hosts.wait(
            lambda: [work.wait() for work in [self._group.broadcast(s, root) for root, s in enumerate(shares)]]
        )
