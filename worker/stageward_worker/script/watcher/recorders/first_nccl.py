"""Reads the Flight Recorder of `ProcessGroupNCCL`, the back end of torch up to 2.14."""

import ctypes
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from stageward_worker.script.watcher.groups import Groups
from stageward_worker.script.watcher.marks import spare_captures
from stageward_worker.script.watcher.recorders.flight import UNNAMED, Entry, FlightReader, RecordedOp, Status

_DRIVER_S = 0.4


class FirstNcclReader(FlightReader):
    """A reader that does not wait for the GPU's driver, which a full launch queue may block.

    The recorder's dump queries CUDA events, so a thread of its own makes it, without the GIL.
    Whatever the entries lack is then still known from each group's count of collectives.
    """

    def __init__(self, c10d: Any, groups: Groups) -> None:
        super().__init__(lambda with_entries: c10d._dump_nccl_trace_json(with_entries, False))
        self._groups = groups
        self._requests: queue.SimpleQueue[Future[list[Entry]]] = queue.SimpleQueue()
        self._last_request: Future[list[Entry]] | None = None
        dump = _dump_without_the_gil()
        threading.Thread(target=self._serve, args=[dump], name="stageward recorder", daemon=True).start()

    def status(self) -> Status:
        """A group is counted before it has connected, and has a status only afterwards."""
        status = super().status()
        counts = tuple(group.collectives_issued() for group in self._groups.on_gpu().values())
        return status._replace(issued=status.issued + counts, finished=status.finished + counts)

    def entries(self) -> list[RecordedOp]:
        recorded = self._recorded()
        entries = [self._entry(*each) for each in zip(recorded or [], _batch_states(recorded or []), strict=True)]
        return [*entries, *self._counted(entries, is_driver_blocked=recorded is None)]

    def _recorded(self) -> list[Entry] | None:
        """Return None while the driver is blocked."""
        if self._last_request and not self._last_request.done():
            return None
        request = self._last_request = Future()
        self._requests.put(request)
        is_done = wait([request], _DRIVER_S).done
        return request.result() if is_done else None

    def _counted(self, entries: list[RecordedOp], *, is_driver_blocked: bool) -> Iterator[RecordedOp]:
        """The newest collective of each group, if it has no entry: it is connecting, or the entries cannot be read."""
        statuses = self._statuses()
        recorded = {(entry.group, entry.number) for entry in entries}
        for name, group in self._groups.on_gpu().items():
            number = group.collectives_issued()
            if not number or (name, number) in recorded:
                continue
            if status := statuses.get(str(getattr(group.on_gpu(), "uid", ""))):
                issued, finished = status
                yield RecordedOp(name, UNNAMED, number, is_finished=issued == finished or not is_driver_blocked)
            elif number == 1:
                yield RecordedOp(name, UNNAMED, number, is_finished=False, is_connecting=True)
            else:
                yield RecordedOp(name, UNNAMED, number, is_finished=None)

    def _serve(self, dump: Callable[[], list[Entry]]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They have to wake the main thread.
        while request := self._requests.get():
            try:
                spare_captures()
                request.set_result(dump())
            except Exception as error:
                request.set_exception(error)


def _batch_states(entries: list[Entry]) -> list[bool]:
    """Whether each has finished. Those of a batch are never updated, and end with its `coalesced` entry.

    An entry's `state` is no use: it comes from an event that may not have been recorded yet, or be another op's by now.
    """
    states: list[bool] = []
    batches: dict[object, bool] = {}
    for entry in reversed(entries):
        batch = entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]
        is_finished = bool(entry["retired"])
        if entry["profiling_name"] == "nccl:coalesced":
            batches[batch] = is_finished
        states.append(batches.get(batch, is_finished))
    return states[::-1]


class _CppString(ctypes.Structure):
    """A `std::string` that is too long to be stored within itself."""

    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


def _dump_without_the_gil() -> Callable[[], list[Entry]]:
    """Torch's binding of the dump keeps the GIL, so this calls `c10d::dump_nccl_trace` itself."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    dump_nccl_trace, delete = library["_ZN4c10d15dump_nccl_traceB5cxx11Ebbb"], library["_ZdlPv"]
    dump_nccl_trace.restype, dump_nccl_trace.argtypes = _CppString, [ctypes.c_bool] * 3
    delete.restype, delete.argtypes = None, [ctypes.c_void_p]

    def dump() -> list[Entry]:
        with_entries, with_stacks, only_active = True, False, False
        result = dump_nccl_trace(with_entries, with_stacks, only_active)
        pickled = ctypes.string_at(result.start, result.size)
        delete(result.start)
        return list(pickle.loads(pickled).get("entries", []))

    return dump
