"""Works out how far each op on a GPU has got, and which of them the GPU is waiting for. It is pure.

The recorder knows which ops there are, and learns late when they have finished. A stream's marks tell whether it has
come to an op, and whether it is through with waiting for one. And NCCL runs the ops of one communicator in order.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from typing import NamedTuple

from stageward_worker.script.watcher.calls import Call, Calls
from stageward_worker.script.watcher.marks import Gap, Stream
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
    """None for an op of C++ code, in the releases of torch that do not show those calls."""

    @property
    def launch(self) -> Call | None:
        """The call that gives the op to the GPU: its own, or the one that ends its batch."""
        return self.call and (self.call.batch or self.call)


def gpu_ops(calls: Calls, group: str, entries: Sequence[RecordedOp], *, has_one_communicator: bool) -> GpuOps:
    """Return the ops of one group, whose `entries` these are."""
    history = _GroupHistory(calls, group, entries)
    in_order = sorted([*history.collectives(), *history.transfers()], key=lambda issued: issued.issued_ns)
    by_communicator: dict[int | None, list[_Issued]] = {}
    for issued in in_order:
        op = issued.op
        has_communicator_per_peer = op.is_transfer and not (has_one_communicator or op.in_batch)
        by_communicator.setdefault(op.peer if has_communicator_per_peer else None, []).append(issued)
    result = GpuOps([], [], [])
    for ordered in by_communicator.values():
        _add_communicator(ordered, calls, result)
    result.all.sort(key=lambda op: op.number)
    return result


class _GroupHistory:
    """Pairs each of a group's entries with the call during which it was recorded."""

    def __init__(self, calls: Calls, group: str, entries: Sequence[RecordedOp]) -> None:
        self._calls = calls
        self._group = group
        self._entries = entries
        self._group_calls = list(calls.on_gpu.get(group, ()))
        self._began_ns = [call.began_ns for call in self._group_calls]
        self._blocks_host = calls.groups.known[group].blocks_host

    def collectives(self) -> Iterator[_Issued]:
        """Yield the recorded collectives, and those that only a call knows of."""
        numbered = {call.number: call for call in self._group_calls if call.number and not call.is_transfer}
        of_calls = [RecordedOp(self._group, UNNAMED, number, None, call.began_ns) for number, call in numbered.items()]
        for entry in first_of_each_number([*self._entries, *of_calls]):
            yield self._collective(entry, numbered.get(entry.number) or self._call_of(entry))

    def transfers(self) -> Iterator[_Issued]:
        """Yield the sends and receives. Only their calls know their numbers."""
        is_finished = {self._call_of(entry): entry.is_finished for entry in self._entries if not entry.number}
        newest_of_channels = [call for call in list(self._calls.last.values()) if call.group == self._group]
        for call in dict.fromkeys([*newest_of_channels, *self._group_calls]):
            if call.is_transfer and call.on_gpu:
                op = self._with_facts_of_call(transfer_op(self._calls.groups, call, OpState.PENDING), call)
                yield _Issued(op, call.began_ns, None if self._blocks_host else is_finished.get(call), call)

    def _collective(self, entry: RecordedOp, call: Call | None) -> _Issued:
        op = self._with_facts_of_call(collective_op(entry, GPU, OpState.PENDING), call)
        if call and op.name == UNNAMED:
            op = replace(op, name=plain_name(call.method))
        if call and call.method == op.name and op.name in _ROOTED:
            op = replace(op, peer=self._calls.groups.global_rank(self._group, call.peer))
        if entry.is_connecting:
            op = replace(op, connecting=True)
        is_finished = None if self._blocks_host and not entry.is_connecting else entry.is_finished
        # An op that is only counted has no time. It goes first if it has finished, and otherwise last.
        issued_ns = entry.created_ns or (0 if entry.is_finished else inf)
        return _Issued(op, issued_ns, is_finished, call)

    def _call_of(self, entry: RecordedOp) -> Call | None:
        """Return the last call to have begun before the entry was made, unless that had returned by then."""
        created_ns = entry.created_ns or inf
        earlier_calls = bisect_right(self._began_ns, created_ns)
        if not earlier_calls:
            return None
        call = self._group_calls[earlier_calls - 1]
        had_returned = 0 < call.returned_ns < created_ns
        return None if had_returned else call

    def _with_facts_of_call(self, op: CommOp, call: Call | None) -> CommOp:
        if not call:
            return replace(op, may_be_queued=True)
        launch = call.batch or call
        is_connecting = self._is_connecting(call)
        return replace(op, connecting=is_connecting, in_batch=bool(call.batch), may_be_queued=not launch.start)

    def _is_connecting(self, call: Call) -> bool:
        """A call returns as soon as NCCL has connected its ranks, unless it is one that waits for the op."""
        launch = call.batch if call.batch and call.is_issued else call
        if launch.returned_ns or not launch.began_ns:
            return False
        if call.method == "barrier":
            return len(self._entries) <= 1
        if not self._blocks_host:
            return True
        return all(earlier.method != call.method for earlier in self._group_calls if earlier.returned_ns)


def _add_communicator(ordered: list[_Issued], calls: Calls, result: GpuOps) -> None:
    """Add the ops of one communicator. The first that has not finished is under way, together with its batch."""
    inside = list(calls.inside.values())
    states = [_own_state(issued, inside, is_last=issued is ordered[-1]) for issued in ordered]
    proved = [index for index, issued in enumerate(ordered) if _is_proved_finished(issued)]
    proved += [index for index, pair in enumerate(pairwise(ordered)) if _has_been_waited_for(*pair)]
    last_proved = max(proved, default=-1)
    unfinished = []
    for index, (issued, state) in enumerate(zip(ordered, states, strict=True)):
        if index <= last_proved or state is OpState.DONE:
            result.all.append(replace(issued.op, state=OpState.DONE, connecting=False))
        else:
            unfinished.append((issued, state))
    if not unfinished:
        return

    first, first_state = unfinished[0]
    state_behind_first = OpState.QUEUED if first_state is OpState.QUEUED else OpState.HELD
    under_way = []
    for issued, state in unfinished:
        goes_with_first = issued is first or (issued.launch and issued.launch is first.launch)
        if state is OpState.PENDING and goes_with_first:
            under_way.append(issued.op)
        elif state is OpState.PENDING:
            state = state_behind_first
        result.all.append(replace(issued.op, state=state))
    streams = calls.marks.streams()
    if any(state is OpState.PENDING and _is_needed(issued, inside, streams) for issued, state in unfinished):
        result.needed.extend(under_way)
    else:
        result.unsure.extend(under_way)


def _own_state(issued: _Issued, inside: list[Call], *, is_last: bool) -> OpState:
    """Return how far an op has got by its own stream's marks. It is `PENDING` if nothing there stands before it."""
    launch = issued.launch
    if issued.is_finished is None and not _may_be_unfinished(issued, inside, is_last=is_last):
        return OpState.DONE
    if launch and launch.start and not launch.start.is_passed():
        return OpState.HELD if launch.start.stream.next_gap() is Gap.WAIT else OpState.QUEUED
    return OpState.PENDING


def _may_be_unfinished(issued: _Issued, inside: list[Call], *, is_last: bool) -> bool:
    """Judge an op whose end the recorder will never tell. One that nothing waits for counts as finished."""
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


def _has_been_waited_for(issued: _Issued, following: _Issued) -> bool:
    """Whether an op of C++ code, such as DDP's last, lies behind a stream that has gone on to wait for the next op.

    Behind a full launch queue, the recorder never sees it end. And the stream needs the next op in any case.
    """
    launch = issued.launch
    next_launch = following.launch
    is_unseen = launch is None or launch.is_waited_for_unseen
    return bool(is_unseen and next_launch and next_launch.end and next_launch.start and next_launch.start.is_passed())


def _is_needed(issued: _Issued, inside: list[Call], streams: list[Stream]) -> bool:
    """Whether a thread or a stream waits for the op."""
    launch = issued.launch
    if launch in inside or issued.call in inside or (launch and launch.end):
        return True
    # An op with no mark may be on any stream. It may also have ended long ago, unseen behind a full launch queue.
    candidates = [launch.start.stream] if launch and launch.start else streams
    if candidates and all(stream.next_gap() is Gap.WAIT for stream in candidates):
        return False  # Its stream has gone on to wait for another op.
    return issued.is_finished is not None and (launch is None or launch.is_needed)
