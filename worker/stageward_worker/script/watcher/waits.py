"""Decides whether a rank waits, and for which of its ops. An op that is only under way is no wait.

On gloo, a wait within a wrapped call is certain. DDP and DTensor wait in C++, which is inferred from where a thread
sleeps while a collective is under way. On a GPU it is a stream that waits, and the host joins it at whatever line next
needs a value or finds the launch queue full. So there a rank waits if it has such an op and stands still. Outside
torch's own waiting code, that looks just like one long computation on the host, and the report says that it may be.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stageward_worker.script.watcher.calls import BATCH, SPLIT, Call, Calls
from stageward_worker.script.watcher.frames import Stack, expression_at, in_torch
from stageward_worker.script.watcher.gpu_ops import GpuOps
from stageward_worker.script.watcher.ops import CommOp, OpState, transfer_op
from stageward_worker.script.watcher.recorders.flight import GLOO, plain_name

_WAITING_CODE = ("autograd/", "nn/parallel/", "distributed/", "futures/", "cuda/", "_ops.py")
_NOT_WAITING_CODE = ("distributed/checkpoint/", "distributed/elastic/")


class ThreadState(NamedTuple):
    """One look at a thread that could communicate."""

    stack: Stack
    call: Call | None
    """The wrapped call that it is inside of."""
    is_asleep: bool
    """Whether it has used next to no processor time since the last look. One that waits for its GPU spins."""
    has_moved: bool
    joining: CommOp | None = None
    """The making of a group, if it is at that."""
    is_parked: bool = False
    """Whether it only waits for another thread."""


class Waiting(NamedTuple):
    """What a rank waits for. Any of the ops may let it go on."""

    ops: list[CommOp]
    may_act: bool
    may_be_computing: bool = False
    """Whether it is only sure that its GPU waits."""


def seems_to_wait_on_host(thread: ThreadState, *, is_gloo_busy: bool) -> bool:
    """A cheap guess, which leaves out what the GPU waits for."""
    if (thread.call and not thread.call.on_gpu) or thread.joining:
        return True
    return is_gloo_busy and _is_at_a_wait(thread.stack)


def find_waits(threads: Sequence[ThreadState], calls: Calls, on_gloo: list[CommOp], on_gpu: GpuOps) -> Waiting:
    """The first thread is the main one. The rank waits if that does, itself or through another thread."""
    found = [_waits_of(thread, calls, on_gloo, on_gpu) for thread in threads]
    if not (found[0].ops or threads[0].is_parked):
        return Waiting([], may_act=True)
    is_free = (waiting.may_act and not thread.is_parked for thread, waiting in zip(threads, found, strict=True))
    awaited = list(dict.fromkeys(op for waiting in found for op in waiting.ops))
    may_act = any(is_free) or _may_be_called_back(calls, on_gloo, awaited)
    return Waiting(awaited, may_act, any(waiting.may_be_computing for waiting in found))


def failed_in(calls: Calls, ops: list[CommOp], call: Call | None) -> list[CommOp]:
    """Return the op that has raised, as well as can be told: the last collective of its group, or of each group."""
    if call and call.form:
        return [transfer_op(calls.groups, call, OpState.PENDING)]
    last: dict[object, CommOp] = {}
    for op in ops:
        if op.lane not in ("", SPLIT) and not op.is_transfer and (not call or op.group == call.group):
            last[op.sequence] = max(op, last.get(op.sequence, op), key=lambda each: each.number)
    return list(last.values())


def _may_be_called_back(calls: Calls, on_gloo: list[CommOp], awaited: list[CommOp]) -> bool:
    """Whether an op of another group is under way, whose future may have a callback."""
    under_way = {op.group for op in on_gloo if op.state is OpState.PENDING}
    return not calls.handed_over.isdisjoint(under_way - {op.group for op in awaited})


def _waits_of(thread: ThreadState, calls: Calls, on_gloo: list[CommOp], on_gpu: GpuOps) -> Waiting:
    call = thread.call
    if thread.has_moved or not thread.stack:
        return Waiting([], may_act=True)
    if call and call.method == SPLIT and (parent := calls.groups.known.get(call.group)):
        return Waiting(
            [CommOp(call.group, SPLIT, SPLIT, parent.splits, OpState.PENDING, connecting=True)], may_act=False
        )
    if thread.joining:
        return Waiting([thread.joining], may_act=False)
    if call and not call.on_gpu and (awaited := _within(call, calls, on_gloo)):
        return Waiting(awaited, call.has_time_out)

    is_in_torch = bool(call) or _is_at_a_wait(thread.stack)
    is_held_up = is_in_torch or not thread.is_asleep
    # Asleep in torch's own code, it may be waiting for gloo as well as for its GPU.
    collectives = _oldest(on_gloo) if thread.is_asleep and is_in_torch and not (call and call.on_gpu) else []
    # A collective under way may be one that the script has issued, and does not need yet.
    may_be_early = bool(collectives) and any(not (each.form or each.on_gpu) for each in list(calls.unwaited.values()))
    if on_gpu.needed:
        may_act = may_be_early or not is_held_up or bool(call and call.has_time_out)
        return Waiting(collectives + on_gpu.needed, may_act, may_be_computing=not is_in_torch)
    if collectives:
        return Waiting(collectives, may_be_early)
    return Waiting(on_gpu.unsure if is_held_up else [], may_act=True)


def _within(call: Call, calls: Calls, on_gloo: list[CommOp]) -> list[CommOp]:
    """The op of a call on gloo."""
    if call.form:
        return [replace(transfer_op(calls.groups, call, OpState.PENDING), connecting=not call.is_issued)]
    own = [op for op in on_gloo if op.group == call.group and not op.is_transfer]
    under_way = _oldest(own)
    if not call.group or call.method == BATCH:
        return under_way
    name = plain_name(call.method)
    if call.method == "monitored_barrier":  # The recorder has no entry for it.
        number = 1 + max((op.number for op in own), default=0)
        return under_way or [CommOp(call.group, GLOO, name, number, OpState.PENDING)]
    if [op.name for op in own if op.state is OpState.PENDING] == [name]:
        return [replace(under_way[0], peer=calls.groups.global_rank(call.group, call.peer))]
    return under_way


def _oldest(ops: list[CommOp]) -> list[CommOp]:
    """Of each sequence's ops that are under way, the first."""
    first: dict[object, CommOp] = {}
    for op in ops:
        if op.state is OpState.PENDING:
            first.setdefault(op.sequence, op)
    return list(first.values())


def _is_at_a_wait(stack: Stack) -> bool:
    if not stack:
        return False
    if file := in_torch(stack[0].file):
        return file.startswith(_WAITING_CODE) and not file.startswith(_NOT_WAITING_CODE)
    return expression_at(stack[0]).endswith(".wait()")
