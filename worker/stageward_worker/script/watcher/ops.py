"""The ops of a report, and how those on gloo follow from the script's calls and the recorder's entries. It is pure."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from stageward_worker.script.watcher.calls import SPLIT, Call, Calls, tag_counted
from stageward_worker.script.watcher.groups import Groups
from stageward_worker.script.watcher.recorders.flight import GLOO, RecordedOp

GPU = "gpu"

_KEPT = 8
"""How many finished and how many unfinished ops of each sequence are reported."""
_SENT_AS_THEY_ARE = (
    *("name", "number", "state", "kind", "peer", "tag", "shape", "bytes"),
    *("connecting", "in_batch", "may_be_queued"),
)


class OpState(StrEnum):
    """The values of `CommOp.State`."""

    DONE = "DONE"
    PENDING = "PENDING"
    QUEUED = "QUEUED"
    HELD = "HELD"


@dataclass(frozen=True)
class CommOp:
    """One collective, send or receive. Most of its fields are those of `CommOp` in `control.proto`."""

    group: str
    """Torch's name for it."""
    lane: str
    """Which of the group's sequences it is numbered in: `GLOO`, `GPU` or `SPLIT`, or none for the group's making."""
    name: str
    number: int = 0
    state: OpState = OpState.DONE
    kind: str = "COLLECTIVE"
    peer: int | None = None
    tag: int = 0
    shape: str = ""
    bytes: int = 0
    connecting: bool = False
    in_batch: bool = False
    may_be_queued: bool = False
    is_of_next_generation: bool = False
    """Whether it makes a default group that does not exist yet."""
    members: tuple[int, ...] = ()
    """The members of a group that is still being made."""
    issued_ns: int = 0
    """When a collective was recorded."""

    @property
    def is_transfer(self) -> bool:
        return self.kind != "COLLECTIVE"

    @property
    def sequence(self) -> tuple[object, ...]:
        """What it is numbered within."""
        peer = self.peer if self.is_transfer else None
        return self.is_of_next_generation, self.group, self.lane, self.kind, peer, self.tag

    def group_key(self, groups: Groups) -> str:
        """Return the `group` of its message, which is the same on all members."""
        if self.is_of_next_generation:
            generation = groups.generation + 1
            key = self.group
        else:
            generation = groups.generation
            key = groups.key(self.group)
        whole_group = f"{generation}/{key or '-'}"
        return f"{whole_group}/{self.lane}" if self.lane else whole_group

    def as_json(self, groups: Groups) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _SENT_AS_THEY_ARE}
        return values | {"group": self.group_key(groups), "on_gpu": self.lane == GPU}


def group_ops(groups: Groups) -> Iterator[CommOp]:
    """Yield the making of each group, and its latest split."""
    for name, group in list(groups.known.items()):
        yield CommOp(name, "", "new_group")
        if group.splits:
            yield CommOp(name, SPLIT, SPLIT, group.splits)


def gloo_ops(calls: Calls, entries: Iterable[RecordedOp]) -> list[CommOp]:
    """Return the recorded collectives, and the newest transfer of each channel, of which only the number is known."""
    collectives = [
        collective_op(entry, GLOO, OpState.DONE if entry.is_finished else OpState.PENDING)
        for entry in first_of_each_number(entries)
    ]
    transfers = [transfer_op(calls.groups, call, OpState.DONE) for call in list(calls.last.values()) if not call.on_gpu]
    wildcards = [call for call in list(calls.unwaited.values()) if call.method == "recv" and call.peer is None]
    return [*collectives, *transfers, *(transfer_op(calls.groups, call, OpState.PENDING) for call in wildcards)]


def first_of_each_number(entries: Iterable[RecordedOp]) -> list[RecordedOp]:
    """Return one entry for each collective's number. Those that have been launched as a batch may share one."""
    collectives: dict[tuple[str, int], RecordedOp] = {}
    for entry in entries:
        if entry.number:
            collectives.setdefault((entry.group, entry.number), entry)
    return [collectives[key] for key in sorted(collectives)]


def collective_op(entry: RecordedOp, lane: str, state: OpState) -> CommOp:
    return CommOp(
        entry.group,
        lane,
        entry.name,
        entry.number,
        state,
        shape=entry.shape,
        bytes=entry.bytes,
        issued_ns=entry.created_ns,
    )


def transfer_op(groups: Groups, call: Call, state: OpState) -> CommOp:
    assert call.form
    dtype, shape, size = call.form
    return CommOp(
        group=call.group,
        lane=GPU if call.on_gpu else GLOO,
        name=call.method,
        number=call.number,
        state=state,
        kind="SEND" if call.method == "send" else "RECEIVE",
        peer=groups.global_rank(call.group, call.peer),
        tag=tag_counted(call.tag),
        shape=f"{str(dtype).removeprefix('torch.')}{list(shape)}",
        bytes=size,
    )


def worth_telling(ops: Iterable[CommOp]) -> list[CommOp]:
    """Of each sequence, keep the last few ops that have finished, and the first few and the last that have not."""
    sequences: dict[object, list[CommOp]] = {}
    for op in ops:
        sequences.setdefault(op.sequence, []).append(op)
    reported = []
    for sequence in sequences.values():
        done = [op for op in sequence if op.state is OpState.DONE]
        unfinished = [op for op in sequence if op.state is not OpState.DONE]
        reported += done[-_KEPT:] + unfinished[:_KEPT]
        if len(unfinished) > _KEPT:
            reported.append(unfinished[-1])
    return reported
