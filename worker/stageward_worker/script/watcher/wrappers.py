"""Notes the script's `Calls`, by wrapping the methods of its process groups and `Work.wait`.

This is the only part of the watcher that runs on the script's own threads with each op, so it does as little as it
can. It never changes a call's arguments, result or error.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from threading import get_ident
from typing import Any

from stageward_worker.script.watcher.calls import BATCH, SPLIT, Call, Calls
from stageward_worker.script.watcher.marks import Gap
from stageward_worker.script.watcher.patching import hide_from_dynamo, replace

_TRANSFERS = ("send", "recv", "recv_anysource")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "scatter", "barrier", "monitored_barrier"),
    *("gather", "gather_single", "gather_into_tensor", "alltoall", "alltoall_base", "all_to_all_single"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)
"""Not every release of torch has them all."""
_HOOK_ID = -0x53544757
"""Hooks run in the order of their ids, and a call has to begin before Flight Recorder's hook makes its entry."""

_Method = Callable[..., Any]


def wrap_calls(torch: Any, calls: Calls) -> None:
    group, work = torch._C._distributed_c10d.ProcessGroup, torch._C._distributed_c10d.Work
    issuing: dict[str, Callable[..., Call]] = {BATCH: _batch}
    issuing |= dict.fromkeys(_TRANSFERS, _transfer)
    issuing |= dict.fromkeys(filter(group.__dict__.__contains__, _COLLECTIVES), _collective)
    for name, describe in issuing.items():
        replace(torch, group, name, _issuing(calls, getattr(group, name), name, describe))
    replace(torch, group, "_start_coalescing", _opening_batch(calls, group._start_coalescing))
    replace(torch, group, SPLIT, _splitting(calls, getattr(group, SPLIT)))
    replace(torch, work, "wait", _waiting(calls, work.wait))
    replace(torch, work, "get_future", _handing_over(calls, work.get_future))


def hook_calls(torch: Any, calls: Calls, process_group: Any) -> None:
    """Note the collectives that C++ code issues on a GPU too, such as DDP's. Torch has hooks for that from 2.15."""
    if not hasattr(process_group, "register_pre_hook"):
        return
    name = process_group.group_name
    under_way: dict[int, Call] = {}

    def before(op: Any) -> None:
        thread = get_ident()
        with suppress(AttributeError):  # A later torch may describe an op otherwise, which must not fail it.
            if thread not in calls.inside and _is_on_gpu(op.input_tensors or op.output_tensors):
                call = Call(name, op.name.name.lower(), is_async=op.async_op, on_gpu=True, is_needed=True)
                calls.begin_on_gpu(call)
                under_way[thread] = call

    def after(op: Any) -> None:
        if call := under_way.pop(get_ident(), None):
            calls.end_on_gpu(call)

    for hook in (before, after):
        hide_from_dynamo(torch, hook)
    process_group.register_pre_hook(_HOOK_ID, before)
    process_group.register_post_hook(_HOOK_ID, after)
    calls.sees_all = True


def _issuing(calls: Calls, method: _Method, name: str, describe: Callable[..., Call]) -> _Method:
    def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            call = describe(calls, self.group_name, name, *args, **kwargs)
        except Exception:
            return method(self, *args, **kwargs)  # The arguments are wrong, and torch says how.
        if call.on_gpu:
            calls.begin_on_gpu(call)
        work = calls.within(call, method, self, *args, **kwargs)
        if call.on_gpu:
            call.is_async &= work is not None
            calls.end_on_gpu(call)
        call.is_issued = True
        if work is not None:
            calls.unwaited[work] = call
        return work

    return issue


def _transfer(calls: Calls, group: str, name: str, /, tensors: Any, *args: int, **kwargs: int) -> Call:
    *peer, tag = (*args, *(kwargs[key] for key in ("dstRank", "srcRank", "tag") if key in kwargs))
    tensor = tensors[0]
    call = Call(group, "send" if name == "send" else "recv", peer[0] if peer else None)
    call.on_gpu = tensor.is_cuda and calls.groups.serves_gpu(group)
    call.tag = 0 if call.on_gpu else tag  # NCCL has no tags.
    call.form = tensor.dtype, tensor.shape, tensor.nbytes
    calls.count_in(call)
    return call


def _collective(calls: Calls, group: str, name: str, /, *args: Any, **kwargs: Any) -> Call:
    last = args[-1] if args else None
    options = kwargs.get("opts", last)
    timeout = kwargs.get("timeout") or getattr(options, "timeout", last)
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
        if parent := calls.groups.known.get(call.group):
            parent.splits += 1
        child = calls.within(call, method, self, ranks, *args, **kwargs)
        calls.groups.note_split(call.group, child, ranks)
        return child

    return split_group


def _waiting(calls: Calls, method: _Method) -> _Method:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = calls.unwaited.pop(self, None) or Call("", "wait", is_issued=True)
        call.has_time_out |= any((*args, *kwargs.values()))
        call.is_needed = True
        is_marked = call.on_gpu and not (call.end or call.batch) and calls.marks.place()
        result = calls.within(call, method, self, *args, **kwargs)
        if is_marked:
            call.end = calls.marks.place(Gap.WAIT)
        if call.method == "recv" and call.peer is None:
            call.peer = self._source_rank()
            calls.count_in(call)
        return result

    return wait


def _handing_over(calls: Calls, method: _Method) -> _Method:
    def get_future(self: Any) -> Any:
        future = method(self)
        if call := calls.unwaited.pop(self, None):
            call.is_needed = True
            if not call.on_gpu:  # On a GPU, a future's callbacks run at once.
                calls.handed_over.add(call.group)
        return future

    return get_future


def _is_on_gpu(tensors: Any) -> bool:
    """Whether the first tensor is, within these lists."""
    if isinstance(tensors, list | tuple):
        return _is_on_gpu(next((each for each in tensors if not isinstance(each, list) or each), None))
    return bool(getattr(tensors, "is_cuda", False))


def _is_barrier_on_gpu(options: Any) -> bool:
    return getattr(getattr(options, "device", None), "type", "cuda") == "cuda"
