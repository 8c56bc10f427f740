"""The faults that a job file can ask for in a drill. They wrap a back end, and nothing else knows of them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch

from stageward.spec.job import Fault
from stageward.streams import DEFAULT_STREAM
from stageward_worker.rank.comm.backends.base import Backend, Task, Wire
from stageward_worker.rank.monitoring.progress import Progress

_current_stream = ContextVar("stream", default=DEFAULT_STREAM)


def with_faults(backend: Backend, faults: Sequence[Fault], progress: Progress) -> Backend:
    if not faults:
        return backend
    return cast(Backend, _FaultyBackend(backend, faults, progress))


class _FaultyBackend:
    """Passes calls on to a real back end, and adds the faults that are active for this rank and step.

    Under `one_queue` each task waits for the one before, whatever their streams. For `side_stream_recv` see
    `_FaultyWire`.
    """

    def __init__(self, backend: Backend, faults: Sequence[Fault], progress: Progress) -> None:
        self._backend = backend
        self._faults = faults
        self._progress = progress

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def is_active(self, kind: str) -> bool:
        return any(
            fault.kind == kind and fault.rank in (None, self._backend.rank) and self._progress.step >= fault.step
            for fault in self._faults
        )

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Task] = (), *, lazy: bool = False) -> Task:
        def work_on_stream() -> None:
            _current_stream.set(stream)
            work()

        if self.is_active("one_queue"):
            after = [*after, *self._backend.tasks[-1:]]
        return self._backend.launch(stream, work_on_stream, after, lazy=lazy)

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        if self.is_active("one_queue"):
            stream = DEFAULT_STREAM
        return self._backend.aside(stream, work, watch)

    def wire(self, name: str, sender: int, receiver: int) -> Wire:
        wire = self._backend.wire(name, sender, receiver)
        if any(fault.kind == "side_stream_recv" and fault.rank in (None, receiver) for fault in self._faults):
            return _FaultyWire(self, wire, self._backend.wire(f"{name} (silent)", sender, receiver))
        return wire


class _FaultyWire:
    """Posts a side stream's receive on a wire that nobody sends on, where it really hangs."""

    def __init__(self, backend: _FaultyBackend, wire: Wire, silent: Wire) -> None:
        self._backend = backend
        self._wire = wire
        self._silent = silent

    def send(self, data: torch.Tensor) -> None:
        self._wire.send(data)

    def receive(self, data: torch.Tensor) -> None:
        if _current_stream.get() != DEFAULT_STREAM and self._backend.is_active("side_stream_recv"):
            self._silent.receive(data)
        else:
            self._wire.receive(data)
