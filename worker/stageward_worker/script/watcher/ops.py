"""Joins the script's calls and Flight Recorder's entries into the ops of a report. It is pure, and imports no torch."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stageward_worker.script.watcher.calls import Call, Calls, tag_counted
from stageward_worker.script.watcher.flight import Entry

Op = dict[str, Any]
"""A `CommOp`, as JSON. Its `group` is the generation, the name and the back end, with slashes between."""

_KEPT = 8
"""How many finished and how many unfinished collectives of each group are reported."""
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


def plain_name(name: str) -> str:
    """One name for all the forms of a collective that are the same on the wire."""
    name = re.sub(r"^all(?=reduce|gather)", "all_", name.rpartition(":")[2].strip("_")).replace(
        "alltoall", "all_to_all"
    )
    return re.sub(r"(_(base|single|oop|into|tensor|coalesced))+$", "", name).replace("all_reduce_barrier", "barrier")


def group_key(calls: Calls, name: str, backend: str) -> str:
    return f"{calls.generation}/{name}/{backend}"


def group_name(op: Op) -> str:
    return str(op["group"].split("/")[1])


def all_ops(calls: Calls, entries: Mapping[str, list[Entry]]) -> list[Op]:
    """Return what another rank needs in order to tell whether this one has come to its op. None is `waited` yet."""
    ops: list[Op] = [{"group": f"{calls.generation}/{name}", "name": "new_group"} for name in list(calls.groups)]
    transfers = {id(call): transfer_op(calls, call, "DONE") for call in list(calls.last.values()) if not call.on_gpu}
    for backend, recorded in entries.items():
        for name, own in _by_group(recorded, calls.generation_ns).items():
            states = _states(own, backend)
            ops += _newest(_collectives(own, states, group_key(calls, name, backend)))
            ops += _gpu_transfers(calls, name, own, states) if backend == "nccl" else []
    wildcards = [call for call in list(calls.unwaited.values()) if call.method == "recv" and call.peer is None]
    return [*ops, *transfers.values(), *(transfer_op(calls, call, "PENDING") for call in wildcards)]


def transfer_op(calls: Calls, call: Call, state: str) -> Op:
    assert call.form
    dtype, shape, size = call.form
    return {
        "kind": "SEND" if call.method == "send" else "RECEIVE",
        "state": state,
        "group": group_key(calls, call.group, "nccl" if call.on_gpu else "gloo"),
        "name": call.method,
        "number": call.number,
        "peer": global_rank(calls, call),
        "tag": tag_counted(call.tag),
        "shape": f"{str(dtype).removeprefix('torch.')}{list(shape)}",
        "bytes": size,
    }


def global_rank(calls: Calls, call: Call) -> int | None:
    if call.peer is None or call.group not in calls.groups:
        return call.peer
    return calls.groups[call.group][0][call.peer]


def _by_group(entries: Iterable[Entry], since_ns: int) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry["time_created_ns"] >= since_ns:
            groups.setdefault(entry["process_group"][0], []).append(entry)
    return groups


def _states(entries: list[Entry], backend: str) -> list[str]:
    """How far each entry has got.

    Only NCCL with `TORCH_NCCL_ENABLE_TIMING` tells what has started. The ops of a batch are never updated there, and
    share the state of the `coalesced` entry that follows them.
    """
    has_starts = backend == "nccl" and any(entry["time_discovered_started_ns"] for entry in entries)
    states, batch = [], None
    for entry in reversed(entries):
        is_done = entry["retired"] or entry["state"] == "completed"
        state = "DONE" if is_done else "QUEUED" if has_starts and entry["state"] == "scheduled" else "PENDING"
        numbers = entry["collective_seq_id"], entry["p2p_seq_id"]
        if entry["profiling_name"] == "nccl:coalesced":
            batch = numbers, state
        elif batch and batch[0] == numbers:
            state = batch[1]
        states.append(state)
    return states[::-1]


def _collectives(entries: list[Entry], states: list[str], group: str) -> Iterator[Op]:
    by_number: dict[int, tuple[Entry, str]] = {}
    for entry, state in zip(entries, states, strict=True):
        if not entry["is_p2p"] and (number := entry["collective_seq_id"]):
            by_number.setdefault(number, (entry, state))
    for number, (entry, state) in sorted(by_number.items()):
        forms = [_DTYPES.get(dtype, (dtype.lower(), 1)) for dtype in entry["input_dtypes"]]
        tensors = list(zip(forms, entry["input_sizes"], strict=False))
        yield {
            "state": state,
            "group": group,
            "name": (name := plain_name(entry["profiling_name"])),
            "number": number,
            "shape": ", ".join(f"{dtype}{shape}" for (dtype, _), shape in tensors[:3]) * (name != "barrier"),
            "bytes": sum(item_size * math.prod(shape) for (_, item_size), shape in tensors),
        }


def _gpu_transfers(calls: Calls, name: str, entries: list[Entry], states: list[str]) -> list[Op]:
    """The recorder has an entry for each call, in the same order. Its own peers are not the group's ranks."""
    recorded = [
        state
        for entry, state in zip(entries, states, strict=True)
        if entry["profiling_name"].startswith(("nccl:send", "nccl:recv"))
    ]
    issued = [call for call in list(calls.on_gpu.get(name, ())) if call.is_issued]
    states = ["DONE"] * (len(issued) - len(recorded)) + recorded[-len(issued) :]
    channels: dict[tuple[str, int | None], list[tuple[Call, str]]] = {}
    for call, state in zip(issued, states, strict=False):
        channels.setdefault((call.method, call.peer), []).append((call, state))
    return [op for sent in channels.values() for op in _newest(transfer_op(calls, *each) for each in sent)]


def _newest(sequence: Iterable[Op]) -> list[Op]:
    """Keep the last few that have finished, the oldest and the newest that are under way, and the first to queue."""
    ops = list(sequence)
    done, pending, queued = ([op for op in ops if op["state"] == state] for state in ("DONE", "PENDING", "QUEUED"))
    return [*done[-_KEPT:], *pending[:_KEPT], *pending[_KEPT:][-1:], *queued[:1]]
