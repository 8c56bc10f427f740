"""The CUDA back end: work is issued at once, on a CUDA stream, and the host waits for the device only in `drain`."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from stageward.streams import DEFAULT_STREAM
from stageward_worker.private_torch import raw_parts, tree_map_only
from stageward_worker.rank.comm.backends.base import Task
from stageward_worker.rank.comm.backends.counters import Counter
from stageward_worker.rank.comm.backends.nccl import WARM_UP_ELEMENTS, Communicators, NcclGroup, NcclWire
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.host_delays import NO_DELAYS, host_delays
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.tensors.host_to_device import pinned

RUN_AHEAD_TASKS = 16
"""No task starts before those this far back in the list have ended. That bounds the send buffers in use."""
_UPLOAD_STREAM = "batches"
_DOWNLOAD_STREAM = "snapshots"
_HELD_UPLOADS = 32
_HIGH_PRIORITY = -1  # So that compute which fills the GPU cannot keep a transfer's kernel from starting.


@cache
def _side_stream(device: torch.device, rank: int, name: str) -> torch.cuda.Stream:
    """Return the same stream to each of a rank's attempts. Torch keeps freed memory for the stream that has used it."""
    return torch.cuda.Stream(device, _HIGH_PRIORITY)


class _Stream:
    """A CUDA stream, and what the back end keeps about it."""

    def __init__(self, cuda: torch.cuda.Stream) -> None:
        self.cuda = cuda
        self.counter = Counter(cuda)
        self.tasks_awaited = 0
        """How many of the list's first tasks it has been made to wait for."""


class _Origin(NamedTuple):
    """An event that the host has waited for, and when that wait ended. It turns events' times into the host's."""

    event: torch.cuda.Event
    host_s: float


class CudaTask:
    """Work between two marks of its stream's counter, which tell its progress, and two events, which time it."""

    def __init__(self, stream: _Stream, start: torch.cuda.Event, end: torch.cuda.Event) -> None:
        """Mark the task's start on `stream`, which has to be the current one. `close` marks its end."""
        self.stream = stream
        self.start = start
        self.end = end
        self.issued = False
        self.finished = False
        """Whether a drain has waited for it. Its events may then be another task's."""
        self.bytes = 0
        self.delays = NO_DELAYS
        self.times: tuple[float, float] | None = None
        start.record(stream.cuda)
        self._start_mark = stream.counter.mark()
        self._end_mark = self._start_mark

    def close(self) -> None:
        self.end.record(self.stream.cuda)
        self._end_mark = self.stream.counter.mark()
        self.issued = True

    def query(self) -> tuple[bool, bool]:
        passed = self.stream.counter.passed()
        started = passed >= self._start_mark
        finished = self.issued and passed >= self._end_mark
        return started, finished

    def span(self) -> tuple[float, float]:
        assert self.times
        return self.times


class CudaBackend:
    """The `Backend` for `device: cuda`: CUDA streams and events, and an NCCL communicator for each wire and group."""

    def __init__(
        self, device: torch.device, hosts: HostGroup, progress: Progress, cancellation: Cancellation, max_ctas: int
    ) -> None:
        self.device = device
        self.rank = hosts.rank
        self._max_ctas = max_ctas
        self._progress = progress
        self._cancellation = cancellation
        self.tasks: list[Any] = []
        self._communicators = Communicators(device, hosts, cancellation)
        self._default = _Stream(torch.cuda.default_stream(device))
        self._streams = {DEFAULT_STREAM: self._default}
        self._undrained: list[CudaTask] = []
        self._spare_events: list[torch.cuda.Event] = []
        self._uploads: deque[torch.Tensor] = deque(maxlen=_HELD_UPLOADS)
        """The pinned copies of this step's batches. If each were freed when its upload ends, the memory that a step
        needs would depend on timing, and any step might allocate more, which can wait for the whole device."""
        self._origin = self._synchronize(self._default.cuda.record_event(self._event()))

    def begin(self) -> None:
        self.tasks = []
        for stream in self._streams.values():
            stream.tasks_awaited = 0

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Any] = (), *, lazy: bool = False) -> Task:
        self._cancellation.check()
        target = self._stream(stream)
        # Enforce `RUN_AHEAD_TASKS`, on which `is_behind` relies. Waiting for each stream's last such task is enough.
        far_back_count = max(0, len(self.tasks) + 1 - RUN_AHEAD_TASKS)
        far_back = self.tasks[target.tasks_awaited : far_back_count]
        target.tasks_awaited += len(far_back)
        last_of_each_stream = {task.stream: task for task in far_back}
        for earlier in (*after, *last_of_each_stream.values()):
            self._make_wait(target, earlier)
        return self._issue(target, work, self.tasks.append)

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        self._cancellation.check()
        return self._aside(self._stream(stream), work, watch)

    def join(self, task: Any) -> None:
        self._make_wait(self._default, task)

    def is_behind(self, position: int) -> bool:
        return position < len(self.tasks) - RUN_AHEAD_TASKS

    def flush(self) -> None:
        pass

    def drain(self) -> None:
        for stream in self._streams.values():
            if stream is not self._default:
                self._default.cuda.wait_stream(stream.cuda)
        end = self._default.cuda.record_event(self._event())
        self._read_times()  # Most can be read now, while the device still has work. It is idle after the wait.
        origin = self._synchronize(end)  # An abort ends this too: the kernels exit and their events fire.
        self._uploads.clear()
        self._cancellation.check()
        self.check_links()
        self._read_times()
        self._spare_events.append(self._origin.event)
        self._origin = origin
        self._retire_issued_tasks()

    def check_links(self) -> None:
        self._communicators.check()

    def wire(self, name: str, sender: int, receiver: int) -> NcclWire:
        with self._progress.waiting_for_peers(name, f"connecting {name}", (sender, receiver)):
            wire = NcclWire(self._communicators.add(name, (sender, receiver), self._max_ctas))
            self._connect(wire)
        return wire

    def group(self, name: str, members: Sequence[int]) -> NcclGroup:
        with self._progress.waiting_for_peers(name, f"connecting {name}", members):
            group = NcclGroup(self._communicators.add(name, members))
            self._connect(group)
        return group

    def upload(self, batch: Any) -> Any:
        default_stream = self._default.cuda
        upload_stream = self._stream(_UPLOAD_STREAM).cuda

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                return tensor
            source = pinned(tensor)
            self._uploads.append(source)
            with torch.cuda.stream(upload_stream):
                uploaded = source.to(self.device, non_blocking=True)
            dense_parts = raw_parts(uploaded) if uploaded.is_sparse else (uploaded,)
            for part in dense_parts:
                part.record_stream(default_stream)
            return uploaded

        batch = tree_map_only(torch.Tensor, upload, batch)
        default_stream.wait_stream(upload_stream)
        return batch

    def download(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Task:
        """Unlike `aside`, this ignores an abort. A snapshot cut short would leave the ranks with different steps."""
        stream = self._stream(_DOWNLOAD_STREAM)

        def copy() -> None:
            for source, target in copies:
                target.copy_(source, non_blocking=True)
                if source.is_cuda:
                    source.record_stream(stream.cuda)

        return self._aside(stream, copy, lambda task: None)

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def _stream(self, name: str) -> _Stream:
        if name not in self._streams:
            self._streams[name] = _Stream(_side_stream(self.device, self.rank, name))
        return self._streams[name]

    def _aside(self, stream: _Stream, work: Callable[[], None], watch: Callable[[Task], None]) -> CudaTask:
        if stream is not self._default:
            stream.cuda.wait_stream(self._default.cuda)
        return self._issue(stream, work, watch)

    def _issue(self, stream: _Stream, work: Callable[[], None], watch: Callable[[Task], None]) -> CudaTask:
        outer = torch.cuda.current_stream(self.device.index)
        torch.cuda.set_stream(stream.cuda)  # `torch.cuda.stream` looks up the device three times.
        try:
            task = CudaTask(stream, self._event(), self._event())
            self._undrained.append(task)
            watch(task)
            before = host_delays()
            work()
            task.close()
            task.delays = host_delays().since(before)
        finally:
            torch.cuda.set_stream(outer)
        return task

    def _make_wait(self, stream: _Stream, task: CudaTask) -> None:
        if not task.finished and task.stream is not stream:
            stream.cuda.wait_event(task.end)

    def _connect(self, link: NcclWire | NcclGroup) -> None:
        """Connect a communicator and warm it up.

        Its first use blocks the host until the peer comes, so that must not fall inside a step.
        """
        data = torch.zeros(WARM_UP_ELEMENTS, dtype=torch.float32, device=self.device)
        link.communicator.connect(lambda: link.warm_up(data))
        self.drain()

    def _retire_issued_tasks(self) -> None:
        """Mark the tasks that a drain has just waited for as finished, and take their events back for reuse."""
        for task in self._undrained:
            if task.issued:
                task.finished = True
                self._spare_events += [task.start, task.end]
        self._undrained = [task for task in self._undrained if not task.finished]

    def _event(self) -> torch.cuda.Event:
        if self._spare_events:
            return self._spare_events.pop()
        return torch.cuda.Event(enable_timing=True)

    def _synchronize(self, event: torch.cuda.Event) -> _Origin:
        event.synchronize()
        return _Origin(event, time.perf_counter())

    def _read_times(self) -> None:
        """Work out the times of the tasks that have ended.

        All streams share one origin, which came before any of those tasks was issued.
        """
        origin, origin_s = self._origin
        for task in self._undrained:
            if task.times is not None:
                continue
            _, finished = task.query()
            if finished:
                start_s = origin_s + origin.elapsed_time(task.start) / 1000
                end_s = origin_s + origin.elapsed_time(task.end) / 1000
                task.times = start_s, end_s
