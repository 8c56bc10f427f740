"""The faults that a job file can ask for in a drill. They wrap a back end, and nothing else knows of them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch

from stageward.spec.job import Fault
from stageward.streams import DEFAULT_STREAM
from stageward_worker.rank.comm.backends.base import Backend, Task, Wire
from stageward_worker.rank.monitoring.progress import Progress

_stream = ContextVar("stream", default=DEFAULT_STREAM)


def with_faults(backend: Backend, faults: Sequence[Fault], progress: Progress) -> Backend:
    return cast(Backend, _FaultyBackend(backend, faults, progress)) if faults else backend


class _FaultyBackend:
    """Passes calls on to a real back end, and adds the faults that are active for this rank and step.

    Under `one_queue` each task waits for the one before, whatever their streams. For `side_stream_recv` see
    `_FaultyWire`.
    """

    def __init__(self, backend: Backend, faults: Sequence[Fault], progress: Progress) -> None:
        self._backend, self._faults, self._progress = backend, faults, progress

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def active(self, kind: str) -> bool:
        return any(
            fault.kind == kind and fault.rank in (None, self._backend.rank) and self._progress.step >= fault.step
            for fault in self._faults
        )

    def launch(self, stream: str, work: Callable[[], None], after: Sequence[Task] = (), *, lazy: bool = False) -> Task:
        def work_on_stream() -> None:
            _stream.set(stream)
            work()

        if self.active("one_queue"):
            after = [*after, *self._backend.tasks[-1:]]
        return self._backend.launch(stream, work_on_stream, after, lazy=lazy)

    def aside(self, stream: str, work: Callable[[], None], watch: Callable[[Task], None]) -> Task:
        return self._backend.aside(DEFAULT_STREAM if self.active("one_queue") else stream, work, watch)

    def wire(self, name: str, sender: int, receiver: int) -> Wire:
        wire = self._backend.wire(name, sender, receiver)
        if any(fault.kind == "side_stream_recv" and fault.rank in (None, receiver) for fault in self._faults):
            return _FaultyWire(self, wire, self._backend.wire(f"{name} (silent)", sender, receiver))
        return wire


class _FaultyWire:
    """Posts a side stream's receive on a wire that nobody sends on, where it really hangs."""

    def __init__(self, backend: _FaultyBackend, wire: Wire, silent: Wire) -> None:
        self._backend, self._wire, self._silent = backend, wire, silent

    def send(self, data: torch.Tensor) -> None:
        self._wire.send(data)

    def receive(self, data: torch.Tensor) -> None:
        hangs = _stream.get() != DEFAULT_STREAM and self._backend.active("side_stream_recv")
        (self._silent if hangs else self._wire).receive(data)
