"""The wrappers that note the script's `Calls`. `private_torch` puts them around the methods of groups and works.

This is the only part of the watcher that runs on the script's own threads with each op, so it does as little as it
can. It never changes a call's arguments, result or error.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from threading import get_ident
from typing import Any

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.calls import BATCH, SPLIT, Call, Calls
from stageward_worker.script.watcher.frameworks import note_return
from stageward_worker.script.watcher.journal import IssuingCall
from stageward_worker.script.watcher.marks import Gap
from stageward_worker.script.watcher.recorders.flight import plain_name

_HOOK_ID = -0x53544757
"""Hooks run in the order of their ids, and a call has to begin before Flight Recorder's hook makes its entry."""

_Method = Callable[..., Any]


def wrap_calls(calls: Calls) -> None:
    private_torch.patch_ops(
        transfer=partial(_issuing, calls, _transfer), collective=partial(_issuing, calls, _collective)
    )
    private_torch.patch_batches(start=partial(_opening_batch, calls), end=partial(_issuing, calls, _batch, BATCH))
    private_torch.patch_split(partial(_splitting, calls))
    private_torch.patch_work(wait=partial(_waiting, calls), get_future=partial(_handing_over, calls))
    calls.frameworks.install()


def hook_calls(calls: Calls, process_group: Any) -> None:
    """Note the collectives that C++ code issues on a GPU too, such as DDP's. Torch has hooks for that from 2.15."""
    if not hasattr(process_group, "register_pre_hook"):
        return
    name = process_group.group_name
    under_way: dict[int, tuple[Call, IssuingCall | None]] = {}

    def before(op: Any) -> None:
        thread = get_ident()
        with suppress(AttributeError):  # A later torch may describe an op otherwise, which must not fail it.
            if thread not in calls.inside and _is_on_gpu(op.input_tensors or op.output_tensors):
                call = Call(name, op.name.name.lower(), is_async=op.async_op, on_gpu=True, is_needed=True)
                noted = calls.frameworks.note_collective(name, plain_name(call.method), is_of_cpp=True)
                calls.begin_on_gpu(call)
                under_way[thread] = call, noted

    def after(op: Any) -> None:
        call, noted = under_way.pop(get_ident(), (None, None))
        if call:
            calls.end_on_gpu(call)
            note_return(noted)

    for hook in (before, after):
        private_torch.hide_from_dynamo(hook)
    process_group.register_pre_hook(_HOOK_ID, before)
    process_group.register_post_hook(_HOOK_ID, after)
    calls.sees_all = True


def _issuing(calls: Calls, describe: Callable[..., Call], name: str, method: _Method) -> _Method:
    """Wrap a method that issues an op. `describe` makes the `Call` from the method's arguments."""
    is_collective = describe is _collective
    op_name = plain_name(name)

    def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            call = describe(calls, self.group_name, name, *args, **kwargs)
        except Exception:
            return method(self, *args, **kwargs)  # The arguments are wrong, and torch says how.
        noted = calls.frameworks.note_collective(call.group, op_name) if is_collective else None
        if call.on_gpu:
            calls.begin_on_gpu(call)
        work = calls.within(call, method, self, *args, **kwargs)
        note_return(noted)
        if call.on_gpu:
            call.is_async &= work is not None
            calls.end_on_gpu(call)
        call.is_issued = True
        if work is not None:
            calls.unwaited[work] = call
        return work

    return issue


def _transfer(calls: Calls, group: str, name: str, /, tensors: Any, *args: int, **kwargs: int) -> Call:
    by_keyword = [kwargs[key] for key in ("dstRank", "srcRank", "tag") if key in kwargs]
    numbers = [*args, *by_keyword]
    *peer, tag = numbers  # A receive from any rank has no peer.
    tensor = tensors[0]
    call = Call(group, "send" if name == "send" else "recv", peer[0] if peer else None)
    call.on_gpu = tensor.is_cuda and calls.groups.serves_gpu(group)
    call.tag = 0 if call.on_gpu else tag  # NCCL has no tags.
    call.form = tensor.dtype, tensor.shape, tensor.nbytes
    calls.count_in(call)
    return call


def _collective(calls: Calls, group: str, name: str, /, *args: Any, **kwargs: Any) -> Call:
    last_argument = args[-1] if args else None  # That is the options, or in some overloads the time-out.
    options = kwargs.get("opts", last_argument)
    timeout = kwargs.get("timeout") or getattr(options, "timeout", last_argument)
    call = Call(group, name, getattr(options, "rootRank", None))
    call.has_time_out = isinstance(timeout, timedelta) and timeout > timedelta(0)
    if calls.groups.serves_gpu(group):
        call.on_gpu = _is_barrier_on_gpu(options) if name == "barrier" else _is_on_gpu([*args, *kwargs.values()])
        call.is_async = getattr(options, "asyncOp", True)
    return call


def _batch(calls: Calls, group: str, name: str, /, *args: Any, **kwargs: Any) -> Call:
    return calls.open_batches.pop(group, None) or Call(group, name)


def _opening_batch(calls: Calls, method: _Method) -> _Method:
    def start_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        calls.open_batches[self.group_name] = Call(self.group_name, BATCH)
        return result

    return start_coalescing


def _splitting(calls: Calls, method: _Method) -> _Method:
    def split_group(self: Any, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        call = Call(self.group_name, SPLIT)
        parent = calls.groups.known.get(call.group)
        if parent:
            parent.splits += 1
        child = calls.within(call, method, self, ranks, *args, **kwargs)
        calls.groups.note_split(call.group, child, ranks)
        return child

    return split_group


def _waiting(calls: Calls, method: _Method) -> _Method:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = calls.unwaited.pop(self, None) or Call("", "wait", is_issued=True)
        call.has_time_out |= any((*args, *kwargs.values()))  # Its only argument is a time-out, and 0 means none.
        call.is_needed = True
        needs_marks = call.on_gpu and not (call.end or call.batch)
        mark_before = calls.marks.place() if needs_marks else None
        result = calls.within(call, method, self, *args, **kwargs)
        if mark_before:
            call.end = calls.marks.place(Gap.WAIT)
        if call.method == "recv" and call.peer is None:
            call.peer = private_torch.source_rank(self)
            calls.count_in(call)
        return result

    return wait


def _handing_over(calls: Calls, method: _Method) -> _Method:
    def get_future(self: Any) -> Any:
        future = method(self)
        call = calls.unwaited.pop(self, None)
        if call:
            call.is_needed = True
            if not call.on_gpu:  # On a GPU, a future's callbacks run at once.
                calls.handed_over.add(call.group)
        return future

    return get_future


def _is_on_gpu(tensors: Any) -> bool:
    """Whether the first tensor within these nested lists is on a GPU."""
    if not isinstance(tensors, list | tuple):
        return bool(getattr(tensors, "is_cuda", False))
    for item in tensors:
        is_empty_list = isinstance(item, list) and not item
        if not is_empty_list:
            return _is_on_gpu(item)
    return False


def _is_barrier_on_gpu(options: Any) -> bool:
    """A barrier has no tensor, and is on the GPU unless its options name another device."""
    device = getattr(options, "device", None)
    return getattr(device, "type", "cuda") == "cuda"
