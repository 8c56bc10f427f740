"""Reads PyTorch's Flight Recorder, which sees the collectives that C++ code issues too, such as DDP's.

Each back end has a recorder of its own, and a reader here that yields the same facts. A recorder's status is cheap to
read. All its entries take some 80 ms.
"""

import ctypes
import json
import math
import pickle
import queue
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from stageward_worker.script.watcher.groups import FIRST_NCCL, Groups
from stageward_worker.script.watcher.marks import spare_captures

GLOO = "gloo"
UNNAMED = "collective"
"""The name of a collective that is only counted, and not recorded."""

_DRIVER_S = 0.4
_DTYPES = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}

_Json = dict[str, Any]


class RecordedOp(NamedTuple):
    """One op that a back end has recorded."""

    group: str
    name: str
    number: int
    """Its place among the collectives of its group, or 0 for a send or a receive."""
    is_finished: bool | None
    """None if the back end will never tell."""
    created_ns: int = 0
    """0 for an op that is counted and not recorded."""
    shape: str = ""
    bytes: int = 0
    is_connecting: bool = False


class Status(NamedTuple):
    """Numbers for each of a back end's groups, which change whenever an op is issued, or is seen to finish."""

    issued: tuple[int, ...] = ()
    finished: tuple[int, ...] = ()
    is_recorded: bool = False
    """Whether the recorder has seen any op at all."""

    @property
    def is_busy(self) -> bool:
        return self.issued != self.finished


class FlightReader:
    """Reads gloo's recorder, and is the base of the others."""

    has_one_communicator = True
    """Whether a group's sends and receives are in one order with its collectives."""

    def __init__(self, dump: Callable[[bool], bytes]) -> None:
        """`dump` is told whether to include the entries."""
        self._dump = dump

    def status(self) -> Status:
        groups = self._statuses().values()
        issued, finished = tuple(number for number, _ in groups), tuple(number for _, number in groups)
        return Status(issued, finished, is_recorded=any(number >= 0 for number in issued))

    def entries(self) -> list[RecordedOp]:
        """The oldest comes first."""
        return [self._entry(each, self._is_finished(each)) for each in json.loads(self._dump(True)).get("entries", [])]

    def _statuses(self) -> dict[str, tuple[int, int]]:
        groups = json.loads(self._dump(False))["pg_status"].items()
        return {id: (int(its["last_enqueued_collective"]), int(its["last_completed_collective"])) for id, its in groups}

    def _is_finished(self, entry: _Json) -> bool | None:
        return bool(entry["retired"] or entry["state"] == "completed")

    def _entry(self, entry: _Json, is_finished: bool | None) -> RecordedOp:
        name = plain_name(entry["profiling_name"])
        number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
        shape, size = _form(entry, self._side_alike(name)) if name != "barrier" else ("", 0)
        return RecordedOp(entry["process_group"][0], name, number, is_finished, entry["time_created_ns"], shape, size)

    def _side_alike(self, name: str) -> str:
        """Which of a collective's tensors have to be of one size on all members."""
        return "input"


class HookReader(FlightReader):
    """Reads `ProcessGroupNCCL2`, and any other back end for GPUs that torch 2.15 and later record through hooks."""

    def _is_finished(self, entry: _Json) -> bool | None:
        """An op that cannot tell of its end is retired as soon as it is issued."""
        if entry["state"] == "completed":
            return True
        return None if entry["retired"] else False

    def _side_alike(self, name: str) -> str:
        """NCCL gathers parts of different sizes too."""
        return "output" if name == "all_gather" else "input"


class FirstNcclReader(FlightReader):
    """Reads `ProcessGroupNCCL`, the back end of torch up to 2.14.

    Its dump queries CUDA events, and so waits for the driver, which a full launch queue may block. A thread of its own
    makes it, without the GIL. Whatever the entries lack is then still known from each group's count of collectives.
    """

    has_one_communicator = False

    def __init__(self, c10d: Any, groups: Groups) -> None:
        super().__init__(lambda with_entries: c10d._dump_nccl_trace_json(with_entries, False))
        self._groups = groups
        self._requests: queue.SimpleQueue[Future[_Json]] = queue.SimpleQueue()
        self._last_request: Future[_Json] | None = None
        dump = _dump_without_the_gil()
        threading.Thread(target=self._serve, args=[dump], name="stageward recorder", daemon=True).start()

    def status(self) -> Status:
        """A group is counted before it has connected, and has a status only afterwards."""
        status, counts = super().status(), tuple(group.collectives_issued() for group in self._groups.on_gpu().values())
        return status._replace(issued=status.issued + counts, finished=status.finished + counts)

    def entries(self) -> list[RecordedOp]:
        recorded = self._recorded()
        entries = [self._entry(*each) for each in zip(recorded or [], _batch_states(recorded or []), strict=True)]
        return [*entries, *self._counted(entries, is_driver_blocked=recorded is None)]

    def _recorded(self) -> list[_Json] | None:
        """Return None while the driver is blocked."""
        if self._last_request and not self._last_request.done():
            return None
        request = self._last_request = Future()
        self._requests.put(request)
        is_done = wait([request], _DRIVER_S).done
        return request.result().get("entries", []) if is_done else None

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

    def _serve(self, dump: Callable[[], _Json]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They have to wake the main thread.
        while request := self._requests.get():
            try:
                spare_captures()
                request.set_result(dump())
            except Exception as error:
                request.set_exception(error)


class Recorders:
    """The readers of the back ends that the script uses, by their names."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._c10d: Any = None
        self.readers: dict[str, FlightReader] = {}

    def install(self, torch: Any) -> None:
        self._c10d = torch._C._distributed_c10d
        dump = self._c10d._dump_fr_trace_json
        self.readers[GLOO] = FlightReader(lambda with_entries: dump(with_entries, False))

    def add(self, backend: str) -> None:
        """A back end that this torch does not record gets no reader."""
        c10d = self._c10d
        if backend in self.readers or not c10d:
            return
        if backend == FIRST_NCCL and hasattr(c10d, "_dump_nccl_trace_json"):
            self.readers[backend] = FirstNcclReader(c10d, self._groups)
        elif hasattr(c10d, "FlightRecorderHook"):
            self.readers[backend] = HookReader(lambda entries: c10d._dump_fr_trace_json(entries, False, backend))

    def statuses(self) -> dict[str, Status]:
        return {backend: reader.status() for backend, reader in list(self.readers.items())}

    def entries(self) -> dict[str, list[RecordedOp]]:
        """Each back end's entries of the current generation of groups."""
        since_ns = self._groups.generation_ns
        return {
            backend: [entry for entry in reader.entries() if not 0 < entry.created_ns < since_ns]
            for backend, reader in list(self.readers.items())
        }


def plain_name(name: str) -> str:
    """One name for all the forms of a collective that are the same on the wire."""
    name = name.rpartition(":")[2].partition(" ")[0].strip("_")
    name = re.sub(r"^all(?=reduce|gather)", "all_", name).replace("alltoall", "all_to_all")
    return re.sub(r"(_(base|single|oop|into|tensor|coalesced))+$", "", name).replace("all_reduce_barrier", "barrier")


def _form(entry: _Json, side: str) -> tuple[str, int]:
    """The shapes of an entry's first few inputs, and the bytes of all its inputs or outputs."""

    def tensors(side: str) -> list[tuple[tuple[str, int], list[int]]]:
        dtypes = [_DTYPES.get(dtype, (dtype.lower(), 1)) for dtype in entry[f"{side}_dtypes"]]
        return list(zip(dtypes, entry[f"{side}_sizes"], strict=False))

    shapes = ", ".join(f"{dtype}{shape}" for (dtype, _), shape in tensors("input")[:3])
    return shapes, sum(item_size * math.prod(shape) for (_, item_size), shape in tensors(side))


def _batch_states(entries: list[_Json]) -> list[bool]:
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


def _dump_without_the_gil() -> Callable[[], _Json]:
    """Torch's binding of the dump keeps the GIL, so this calls `c10d::dump_nccl_trace` itself."""
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    dump_nccl_trace, delete = library["_ZN4c10d15dump_nccl_traceB5cxx11Ebbb"], library["_ZdlPv"]
    dump_nccl_trace.restype, dump_nccl_trace.argtypes = _CppString, [ctypes.c_bool] * 3
    delete.restype, delete.argtypes = None, [ctypes.c_void_p]

    def dump() -> _Json:
        with_entries, with_stacks, only_active = True, False, False
        result = dump_nccl_trace(with_entries, with_stacks, only_active)
        pickled = ctypes.string_at(result.start, result.size)
        delete(result.start)
        return dict(pickle.loads(pickled))

    return dump
