"""Decides whether a rank waits, and for which of its ops. An op that is only under way is no wait.

A wait within a wrapped call is certain. DDP, DTensor and NCCL wait elsewhere, in C++ or in the GPU's driver, and such a
wait is inferred from where a thread stands while a collective is under way.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stageward_worker.script.watcher.calls import Call, Calls
from stageward_worker.script.watcher.frames import Stack, expression_at, in_torch
from stageward_worker.script.watcher.ops import Op, global_rank, group_key, group_name, plain_name, transfer_op

_WAITING_CODE = ("autograd/", "nn/parallel/", "distributed/", "futures/", "_ops.py")
_NOT_WAITING_CODE = ("distributed/checkpoint/", "distributed/elastic/")
_WAITS_FOR_THE_GPU = re.compile(
    r"\.(item|cpu|cuda|to|tolist|numpy|synchronize|nonzero)\([^()]*\)$|^(float|int|bool|print)\(", re.DOTALL
)


class ThreadState(NamedTuple):
    """One look at a thread that could communicate."""

    stack: Stack
    call: Call | None
    """The wrapped call that it is inside of."""
    is_asleep: bool
    """Whether it has used next to no processor time since the last look."""
    has_moved: bool
    joining: Op | None = None
    """The group that it is making, with its `members`."""
    is_parked: bool = False
    """Whether it only waits for another thread."""


class Waiting(NamedTuple):
    """What a rank waits for. Any of the ops may let it go on."""

    ops: list[Op]
    may_act: bool


def seems_to_wait(thread: ThreadState, *, on_gloo: bool, on_nccl: bool) -> bool:
    """A cheap guess, from whether each back end has anything under way."""
    if thread.call or thread.joining:
        return True
    return bool(thread.stack) and ((on_gloo and _is_at_a_wait(thread.stack)) or (on_nccl and _needs_gpu(thread.stack)))


def find_waits(threads: Sequence[ThreadState], calls: Calls, ops: list[Op]) -> Waiting:
    """The first thread is the main one. The rank waits if that does, itself or through another thread."""
    found = [_waits_of(thread, calls, ops) for thread in threads]
    if not (found[0].ops or threads[0].is_parked):
        return Waiting([], may_act=True)
    is_free = (waiting.may_act and not thread.is_parked for thread, waiting in zip(threads, found, strict=True))
    awaited = [op for waiting in found for op in waiting.ops]
    return Waiting(awaited, any(is_free) or _may_be_called_back(calls, ops, awaited))


def failed_in(calls: Calls, ops: list[Op], call: Call | None) -> list[Op]:
    """Return the op that has raised, as well as can be told: the last collective of its group, or of each group."""
    if call and call.form:
        return [transfer_op(calls, call, "PENDING")]
    last: dict[str, Op] = {}
    for op in ops:
        if op.get("number") and "kind" not in op and (not call or _is_of(op, call)):
            last[op["group"]] = max(op, last.get(op["group"], op), key=lambda each: each["number"])
    return list(last.values())


def _may_be_called_back(calls: Calls, ops: list[Op], awaited: list[Op]) -> bool:
    """Whether an op of another group is under way, whose future may have a callback."""
    under_way = {group_name(op) for op in ops if op.get("state") == "PENDING"}
    return not calls.handed_over.isdisjoint(under_way - set(map(group_name, awaited)))


def _waits_of(thread: ThreadState, calls: Calls, ops: list[Op]) -> Waiting:
    if thread.has_moved:
        return Waiting([], may_act=True)
    if thread.joining:
        return Waiting([thread.joining], may_act=False)
    if (call := thread.call) and (awaited := _within(call, calls, ops)):
        return Waiting(awaited, call.has_time_out)
    on_gloo, on_nccl = (_oldest([op for op in ops if op["group"].endswith(end)]) for end in ("/gloo", "/nccl"))
    # The op under way may be one that the script has issued, and does not need yet.
    is_unsure = any(each.on_gpu or not each.form for each in list(calls.unwaited.values()))
    if on_nccl and thread.stack and _needs_gpu(thread.stack):
        return Waiting(on_gloo + on_nccl, is_unsure)
    if on_gloo and thread.is_asleep and thread.stack and (call or _is_at_a_wait(thread.stack)):
        return Waiting(on_gloo, is_unsure)
    # A launch blocks on any line once the GPU's queue is full. That looks like a long op on the CPU.
    return Waiting(on_nccl if not thread.is_asleep else [], may_act=True)


def _within(call: Call, calls: Calls, ops: list[Op]) -> list[Op]:
    if call.form:
        return [transfer_op(calls, call, "PENDING") | {"connecting": not call.is_issued}]
    if not call.group:
        return []
    own = [op for op in ops if _is_of(op, call)]
    if call.method == "_end_coalescing" or (call.is_issued and call.method != "monitored_barrier"):
        name, root = plain_name(call.method), global_rank(calls, call)
        pending = [op for op in own if op.get("state") == "PENDING" and ("kind" in op) == (name == "end_coalescing")]
        is_this_call = len(pending) == 1 and pending[0]["name"] == name
        return [op | {"peer": root} if is_this_call else op for op in _oldest(pending)]
    # The recorder has no entry for a monitored barrier, nor for an op whose NCCL communicator is still connecting.
    is_barrier = call.method == "monitored_barrier"
    group = group_key(calls, call.group, "gloo" if is_barrier else "nccl")
    if under_way := _oldest(own):
        return under_way
    number = 1 + max((op["number"] for op in own if op["group"] == group and "kind" not in op), default=0)
    op: dict[str, Any] = {"group": group, "name": plain_name(call.method), "number": number, "state": "PENDING"}
    return [op | {"connecting": not is_barrier}]


def _is_of(op: Op, call: Call) -> bool:
    return bool(op["group"].split("/")[1:-1] == call.group.split("/"))


def _oldest(ops: list[Op]) -> list[Op]:
    """Of each group's collectives that are under way, the first. Transfers need not finish in order, so all count."""
    first: dict[object, Op] = {}
    for op in ops:
        if op.get("state") == "PENDING":
            first.setdefault((op["group"], op.get("kind"), op.get("peer")), op)
    return list(first.values())


def _is_at_a_wait(stack: Stack) -> bool:
    if file := in_torch(stack[0].file):
        return file.startswith(_WAITING_CODE) and not file.startswith(_NOT_WAITING_CODE)
    return expression_at(stack[0]).endswith(".wait()")


def _needs_gpu(stack: Stack) -> bool:
    if file := in_torch(stack[0].file):
        return not file.startswith(("utils/data/", "serialization", "_dynamo/", "_inductor/", *_NOT_WAITING_CODE))
    return bool(_WAITS_FOR_THE_GPU.search(expression_at(stack[0])))
