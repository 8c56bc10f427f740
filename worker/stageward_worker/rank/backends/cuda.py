"""The CUDA back end: work is issued at once, on a CUDA stream, between two events."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from stageward.plan import DEFAULT_STREAM
from stageward_worker.rank.backends.base import Task
from stageward_worker.rank.backends.hosts import Hosts
from stageward_worker.rank.backends.nccl import Communicators, NcclGroup, NcclWire

RUN_AHEAD_TASKS = 16
"""How far the host may be ahead of the device. It bounds the send buffers in use."""
ABORT_DEADLINE_S = 10
_COPY_STREAM = "batches"
_WARM_UP_BYTES = 1 << 24  # Large enough for NCCL to connect all of its channels.


class CudaTask:
    def __init__(self, backend: "CudaBackend") -> None:
        self.finished = False
        self.bytes = 0
        self.start: torch.cuda.Event | None = None
        self.end: torch.cuda.Event | None = None
        self._backend = backend

    def query(self) -> tuple[bool, bool]:
        if self.finished:
            return True, True
        torch.cuda.set_device(self._backend.device)  # It is called from another thread, which would start on GPU 0.
        return bool(self.start and self.start.query()), bool(self.end and self.end.query())

    def span(self) -> tuple[float, float]:
        assert self.start
        assert self.end
        return self._backend.host_time(self.start), self._backend.host_time(self.end)


class CudaBackend:
    def __init__(self, hosts: Hosts, device: torch.device) -> None:
        self.hosts, self.device = hosts, device
        self.tasks: list[Task] = []
        self._streams = {DEFAULT_STREAM: torch.cuda.default_stream(device)}
        self._events: list[torch.cuda.Event] = []
        self._events_used = 0
        self._communicators = Communicators(hosts, device)
        hosts.cancellation.on_cancel(self._abort)
        torch.cuda.synchronize(device)  # What the last attempt left queued.
        self.begin()

    def begin(self) -> None:
        self.tasks = []
        self._events_used = 0
        self._origin = self._record(self._streams[DEFAULT_STREAM]), time.perf_counter()

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Any] = (), *, lazy: bool = False) -> Task:
        if len(self.tasks) >= RUN_AHEAD_TASKS:
            self._retire(self.tasks[-RUN_AHEAD_TASKS])
        self.hosts.cancellation.check()
        queue = self._stream(stream)
        for earlier in after:
            if not earlier.finished:
                queue.wait_event(earlier.end)
        task = CudaTask(self)
        task.start = self._record(queue)
        self.tasks.append(task)
        with torch.cuda.stream(queue):
            work()
        task.end = self._record(queue)
        return task

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        self.hosts.cancellation.check()
        queue, task = self._stream(stream), CudaTask(self)
        if stream != DEFAULT_STREAM:
            queue.wait_stream(self._streams[DEFAULT_STREAM])
        task.start = queue.record_event(torch.cuda.Event(enable_timing=True))  # Not pooled: it may outlast a `begin`.
        watch(task)
        with torch.cuda.stream(queue):
            work()
        task.end = queue.record_event(torch.cuda.Event(enable_timing=True))
        return task

    def join(self, task: Any) -> None:
        self._streams[DEFAULT_STREAM].wait_event(task.end)

    def drain(self) -> None:
        for task in self.tasks[-RUN_AHEAD_TASKS:]:
            self._retire(task)
        self.hosts.cancellation.check()
        self._communicators.check()

    def wire(self, name: str, sender: int, receiver: int) -> NcclWire:
        with self.hosts.progress.meet(name, f"connecting {name}", (sender, receiver)):
            wire = NcclWire(self._communicators, self._communicators.open(name, (sender, receiver)))
            self._warm_up(wire.send if self.hosts.rank == sender else wire.receive)
        return wire

    def group(self, name: str, members: Sequence[int]) -> NcclGroup:
        with self.hosts.progress.meet(name, f"connecting {name}", members):
            communicator = self._communicators.open(name, members)
            group = NcclGroup(self._communicators, communicator, members.index(self.hosts.rank), len(members))
            self._warm_up(group.all_reduce)
        return group

    def upload(self, batch: Any) -> Any:
        """A copy from pageable memory would block the host. Torch's host allocator reuses the pinned buffers."""
        default, copying = self._streams[DEFAULT_STREAM], self._stream(_COPY_STREAM)

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                return tensor
            with torch.cuda.stream(copying):
                uploaded = tensor.pin_memory().to(self.device, non_blocking=True)
            uploaded.record_stream(default)
            return uploaded

        batch = tree_map_only(torch.Tensor, upload, batch)
        default.wait_stream(copying)
        return batch

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def host_time(self, event: torch.cuda.Event) -> float:
        origin, at = self._origin
        return at + float(origin.elapsed_time(event)) / 1000

    def _stream(self, name: str) -> torch.cuda.Stream:
        if name not in self._streams:
            self._streams[name] = torch.cuda.Stream(self.device)
        return self._streams[name]

    def _warm_up(self, use: Callable[[torch.Tensor], None]) -> None:
        """A communicator's first use blocks the host until the peer comes, so it must not fall inside a step."""
        data = torch.zeros(_WARM_UP_BYTES, dtype=torch.uint8, device=self.device)
        self.launch(DEFAULT_STREAM, lambda: use(data))
        self.drain()

    def _record(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        if self._events_used == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        event = self._events[self._events_used]
        self._events_used += 1
        event.record(stream)
        return event

    def _retire(self, task: Any) -> None:
        if not task.finished:
            task.end.synchronize()  # An abort ends this too: the kernels exit and their events fire.
            task.finished = True

    def _abort(self) -> None:
        # A process whose abort hangs cannot be saved. Ending it makes the coordinator replace the rank.
        deadline = threading.Timer(ABORT_DEADLINE_S, os._exit, (os.EX_SOFTWARE,))
        deadline.start()
        self._communicators.abort()
        deadline.cancel()
