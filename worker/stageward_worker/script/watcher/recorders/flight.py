"""Reads a Flight Recorder whose dump never blocks: gloo's, and those that torch 2.15 and later fill through hooks."""

import json
import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from stageward_worker.script.watcher.private_torch import JsonDump

GLOO = "gloo"
UNNAMED = "collective"
"""The name of a collective that is only counted, and not recorded."""

_SHOWN_INPUTS = 3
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

    def __init__(self, dump: JsonDump) -> None:
        self._dump = dump

    def status(self) -> Status:
        groups = self._statuses().values()
        issued = tuple(number for number, _ in groups)
        finished = tuple(number for _, number in groups)
        return Status(issued, finished, is_recorded=any(number >= 0 for number in issued))

    def entries(self) -> list[RecordedOp]:
        """Return the recorded ops, the oldest first."""
        entries = json.loads(self._dump(True)).get("entries", [])
        return [self._entry(entry, self._is_finished(entry)) for entry in entries]

    def _statuses(self) -> dict[str, tuple[int, int]]:
        """Return the last collective issued and the last finished, by the id of each group's back end."""
        return {
            backend_id: (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for backend_id, status in json.loads(self._dump(False))["pg_status"].items()
        }

    def _is_finished(self, entry: Entry) -> bool | None:
        return bool(entry["retired"] or entry["state"] == "completed")

    def _entry(self, entry: Entry, is_finished: bool | None) -> RecordedOp:
        name = plain_name(entry["profiling_name"])
        number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
        op = RecordedOp(entry["process_group"][0], name, number, is_finished, entry["time_created_ns"])
        if name == "barrier":
            return op
        shapes = [f"{tensor.dtype}{tensor.shape}" for tensor in _tensors(entry, "input")[:_SHOWN_INPUTS]]
        size = sum(tensor.bytes for tensor in _tensors(entry, self._side_alike(name)))
        return op._replace(shape=", ".join(shapes), bytes=size)

    def _side_alike(self, name: str) -> str:
        """Return which of a collective's tensors, `input` or `output`, have to be of one size on all members."""
        return "input"


class HookReader(FlightReader):
    """Reads `ProcessGroupNCCL2`, and any other back end for GPUs that torch 2.15 and later record through hooks."""

    def __init__(self, dump: JsonDump, backend: str) -> None:
        super().__init__(dump)
        self.has_one_communicator = backend == "nccl2"

    def _is_finished(self, entry: Entry) -> bool | None:
        # An op that cannot tell of its end is retired as soon as it is issued.
        if entry["state"] == "completed":
            return True
        return None if entry["retired"] else False

    def _side_alike(self, name: str) -> str:
        # NCCL gathers parts of different sizes too.
        return "output" if name == "all_gather" else "input"


@lru_cache(256)
def plain_name(name: str) -> str:
    """Return one name for all the forms of a collective that are the same on the wire."""
    name = name.rpartition(":")[2]  # Drops a back end, as in `nccl:send 0->1`.
    name = name.partition(" ")[0].strip("_")
    name = re.sub(r"^all(?=reduce|gather)", "all_", name).replace("alltoall", "all_to_all")
    name = re.sub(r"(_(base|single|oop|into|tensor|coalesced))+$", "", name)
    return name.replace("all_reduce_barrier", "barrier")


class _Tensor(NamedTuple):
    """One input or output of a recorded op."""

    dtype: str
    shape: list[int]
    bytes: int


def _tensors(entry: Entry, side: str) -> list[_Tensor]:
    tensors = []
    for cpp_dtype, shape in zip(entry[f"{side}_dtypes"], entry[f"{side}_sizes"], strict=False):
        dtype, item_bytes = _DTYPES.get(cpp_dtype, (cpp_dtype.lower(), 1))
        tensors.append(_Tensor(dtype, shape, item_bytes * math.prod(shape)))
    return tensors
