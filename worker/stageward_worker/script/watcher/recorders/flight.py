"""Reads a Flight Recorder that needs no care: gloo's, and those that torch 2.15 and later fill through hooks."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

GLOO = "gloo"
UNNAMED = "collective"
"""The name of a collective that is only counted, and not recorded."""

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

Entry = dict[str, Any]
"""An op as Flight Recorder has it."""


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

    has_one_communicator = False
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

    def _is_finished(self, entry: Entry) -> bool | None:
        return bool(entry["retired"] or entry["state"] == "completed")

    def _entry(self, entry: Entry, is_finished: bool | None) -> RecordedOp:
        name = plain_name(entry["profiling_name"])
        number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
        shape, size = _form(entry, self._side_alike(name)) if name != "barrier" else ("", 0)
        return RecordedOp(entry["process_group"][0], name, number, is_finished, entry["time_created_ns"], shape, size)

    def _side_alike(self, name: str) -> str:
        """Which of a collective's tensors have to be of one size on all members."""
        return "input"


class HookReader(FlightReader):
    """Reads `ProcessGroupNCCL2`, and any other back end for GPUs that torch 2.15 and later record through hooks."""

    def __init__(self, c10d: Any, backend: str) -> None:
        super().__init__(lambda with_entries: c10d._dump_fr_trace_json(with_entries, False, backend))
        self.has_one_communicator = backend == "nccl2"

    def _is_finished(self, entry: Entry) -> bool | None:
        """An op that cannot tell of its end is retired as soon as it is issued."""
        if entry["state"] == "completed":
            return True
        return None if entry["retired"] else False

    def _side_alike(self, name: str) -> str:
        """NCCL gathers parts of different sizes too."""
        return "output" if name == "all_gather" else "input"


def plain_name(name: str) -> str:
    """One name for all the forms of a collective that are the same on the wire."""
    name = name.rpartition(":")[2].partition(" ")[0].strip("_")
    name = re.sub(r"^all(?=reduce|gather)", "all_", name).replace("alltoall", "all_to_all")
    return re.sub(r"(_(base|single|oop|into|tensor|coalesced))+$", "", name).replace("all_reduce_barrier", "barrier")


def _form(entry: Entry, side: str) -> tuple[str, int]:
    """The shapes of an entry's first few inputs, and the bytes of all its inputs or outputs."""

    def tensors(side: str) -> list[tuple[tuple[str, int], list[int]]]:
        dtypes = [_DTYPES.get(dtype, (dtype.lower(), 1)) for dtype in entry[f"{side}_dtypes"]]
        return list(zip(dtypes, entry[f"{side}_sizes"], strict=False))

    shapes = ", ".join(f"{dtype}{shape}" for (dtype, _), shape in tensors("input")[:3])
    return shapes, sum(item_size * math.prod(shape) for (_, item_size), shape in tensors(side))
