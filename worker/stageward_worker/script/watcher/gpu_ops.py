"""Works out how far each op on a GPU has got, and which of them the GPU is waiting for. It is pure.

The recorder knows which ops there are, and learns late when they have finished. A stream's marks tell whether it has
come to an op, and whether it is through with waiting for one. And NCCL runs the ops of one communicator in order.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from stageward_worker.script.watcher.calls import Call, Calls
from stageward_worker.script.watcher.marks import Gap
from stageward_worker.script.watcher.ops import GPU, CommOp, OpState, collective_op, first_of_each_number, transfer_op
from stageward_worker.script.watcher.recorders.flight import UNNAMED, RecordedOp, plain_name

_ROOTED = ("broadcast", "reduce")


class GpuOps(NamedTuple):
    """A rank's ops on its GPU."""

    all: list[CommOp]
    needed: list[CommOp]
    """Those under way that a stream waits for, or that stand before one that it waits for."""
    unsure: list[CommOp]
    """Others that may be under way. If the host waits at all, it may be for these."""


@dataclass
class _Issued:
    """An op, with what is known of it before it is set against the others of its communicator."""

    op: CommOp
    issued_ns: float
    is_finished: bool | None
    """As the recorder has it."""
    call: Call | None
    """Older releases of torch do not show the calls that C++ code makes."""

    @property
    def launch(self) -> Call | None:
        return self.call and (self.call.batch or self.call)


def gpu_ops(calls: Calls, group: str, entries: Sequence[RecordedOp], *, has_one_communicator: bool) -> GpuOps:
    """Return the ops of one group, whose `entries` these are."""
    own_calls = list(calls.on_gpu.get(group, ()))
    issued = sorted(_issued(calls, group, own_calls, entries), key=lambda each: each.issued_ns)
    communicators: dict[int | None, list[_Issued]] = {}
    for each in issued:
        has_its_own = each.op.is_transfer and not (has_one_communicator or each.op.in_batch)
        communicators.setdefault(each.op.peer if has_its_own else None, []).append(each)
    result = GpuOps([], [], [])
    for ordered in communicators.values():
        _follow(ordered, list(calls.inside.values()), result)
    result.all.sort(key=lambda op: op.number)
    return result


def _issued(calls: Calls, group: str, own_calls: list[Call], entries: Sequence[RecordedOp]) -> Iterator[_Issued]:
    """Pair each entry with the call during which it was recorded. Only the calls know the numbers of transfers."""
    blocks_host = calls.groups.known[group].blocks_host
    began = [call.began_ns for call in own_calls]

    def call_of(entry: RecordedOp) -> Call | None:
        place = bisect_right(began, entry.created_ns) if entry.created_ns else len(began)
        call = own_calls[place - 1] if place else None
        return call if call and not 0 < call.returned_ns < (entry.created_ns or inf) else None

    def is_connecting(call: Call) -> bool:
        """A call returns as soon as NCCL has connected its ranks, unless it is one that waits for the op."""
        launch = call.batch if call.batch and call.is_issued else call
        if launch.returned_ns or not launch.began_ns:
            return False
        if call.method == "barrier":
            return len(entries) <= 1
        return not blocks_host or all(earlier.method != call.method for earlier in own_calls if earlier.returned_ns)

    def described(op: CommOp, call: Call | None) -> CommOp:
        if not call:
            return replace(op, may_be_queued=True)
        launch = call.batch or call
        return replace(op, connecting=is_connecting(call), in_batch=bool(call.batch), may_be_queued=not launch.start)

    numbered = {call.number: call for call in own_calls if call.number and not call.form}
    unrecorded = [RecordedOp(group, UNNAMED, number, None, call.began_ns) for number, call in numbered.items()]
    for entry in first_of_each_number([*entries, *unrecorded]):
        call = numbered.get(entry.number) or call_of(entry)
        op = described(collective_op(entry, GPU, OpState.PENDING), call)
        if call and op.name == UNNAMED:
            op = replace(op, name=plain_name(call.method))
        if call and call.method == op.name and op.name in _ROOTED:
            op = replace(op, peer=calls.groups.global_rank(group, call.peer))
        op = replace(op, connecting=op.connecting or entry.is_connecting)
        is_finished = None if blocks_host and not entry.is_connecting else entry.is_finished
        yield _Issued(op, entry.created_ns or (0 if entry.is_finished else inf), is_finished, call)

    finished = {call_of(entry): entry.is_finished for entry in entries if not entry.number}
    transfers = dict.fromkeys([*(call for call in list(calls.last.values()) if call.group == group), *own_calls])
    for call in transfers:
        if call.form and call.on_gpu:
            op = described(transfer_op(calls.groups, call, OpState.PENDING), call)
            yield _Issued(op, call.began_ns, None if blocks_host else finished.get(call), call)


def _follow(ordered: list[_Issued], inside: list[Call], result: GpuOps) -> None:
    """Add the ops of one communicator. The first that has not finished is under way, together with its batch."""
    states = [_own_state(each, inside, is_last=each is ordered[-1]) for each in ordered]
    proved = [place for place, each in enumerate(ordered) if _is_proved_finished(each)]
    over = proved[-1] + 1 if proved else 0
    states[:over] = [OpState.DONE] * over
    unfinished = [(each, state) for each, state in zip(ordered, states, strict=True) if state is not OpState.DONE]
    result.all.extend(
        replace(each.op, state=state, connecting=False)
        for each, state in zip(ordered, states, strict=True)
        if state is OpState.DONE
    )
    if not unfinished:
        return
    first, first_state = unfinished[0]
    under_way = []
    for each, state in unfinished:
        if each is first or (each.launch and each.launch is first.launch):
            under_way += [each.op] * (state is OpState.PENDING)
        elif state is OpState.PENDING:
            state = OpState.QUEUED if first_state is OpState.QUEUED else OpState.HELD
        result.all.append(replace(each.op, state=state))
    is_needed = any(state is OpState.PENDING and _is_needed(each, inside) for each, state in unfinished)
    (result.needed if is_needed else result.unsure).extend(under_way)


def _own_state(issued: _Issued, inside: list[Call], *, is_last: bool) -> OpState:
    """How far an op has got by its own stream's marks. It is `PENDING` if nothing there stands before it."""
    launch = issued.launch
    if issued.is_finished is None and not _may_be_unfinished(issued, inside, is_last=is_last):
        return OpState.DONE
    if launch and launch.start and not launch.start.is_passed():
        return OpState.HELD if launch.start.stream.next_gap() is Gap.WAIT else OpState.QUEUED
    return OpState.PENDING


def _may_be_unfinished(issued: _Issued, inside: list[Call], *, is_last: bool) -> bool:
    """For an op whose end the recorder will never tell. One that nothing waits for only counts as issued."""
    launch = issued.launch
    if not launch:
        return is_last
    is_queued = launch.start and not launch.start.is_passed()
    return bool(
        is_queued
        or launch.end
        or launch in inside
        or issued.call in inside
        or (launch.is_waited_for_unseen and is_last)
    )


def _is_proved_finished(issued: _Issued) -> bool:
    launch = issued.launch
    return bool(issued.is_finished or (launch and launch.end and launch.end.is_passed()))


def _is_needed(issued: _Issued, inside: list[Call]) -> bool:
    launch = issued.launch
    if launch in inside or issued.call in inside or (launch and launch.end):
        return True
    if launch and launch.start and launch.start.stream.next_gap() is Gap.WAIT:
        return False  # Its stream has gone on to wait for another op.
    return issued.is_finished is not None and (launch is None or launch.is_needed)
