"""Notes what the script asks of its process groups, by wrapping their methods and `Work.wait`.

This is the only part of the watcher that runs on the script's own threads with each op, so it does as little as it
can. It never changes a call's arguments, result or error.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

from stageward_worker.script.watcher.groups import FIRST_NCCL, Groups, KnownGroup
from stageward_worker.script.watcher.marks import Mark, Marks
from stageward_worker.script.watcher.patching import hide_from_dynamo, replace

BATCH, SPLIT = "_end_coalescing", "split_group"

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
_TAGS = 1024
"""Tags that differ by a multiple of this are counted together, or a new tag in each step would fill the memory."""
_KEPT_ON_GPU = 2000
_HOOK_ID = -0x53544757
"""Hooks run in the order of their ids, and a call has to begin before Flight Recorder's hook makes its entry."""


@dataclass(slots=True, eq=False)
class Call:
    """One call of a group's method. Its number, if it has one, is its place in its channel or its group."""

    group: str
    method: str
    peer: int | None = None
    """The rank within the group of the other end, or of a collective's root."""
    tag: int = 0
    number: int = 0
    form: tuple[Any, Any, int] | None = None
    """A transfer's dtype, shape and bytes."""
    is_issued: bool = False
    has_time_out: bool = False
    """Whether it has one of its own, in place of its group's."""
    is_async: bool = True

    # The rest is for ops on a GPU, whose calls return at once.
    on_gpu: bool = False
    began_ns: int = 0
    returned_ns: int = 0
    start: Mark | None = None
    """Where its stream comes to the op."""
    end: Mark | None = None
    """Where a stream has waited for the op."""
    is_needed: bool = False
    """Whether a stream has been told to wait for the op, or may have been."""
    batch: "Call | None" = None
    """The call that launches it together with others."""


_Channel = tuple[str, bool, str, int | None, int]


class Calls:
    """What has been called so far, and what each thread is inside of. Any thread may write, and the reporter reads."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self.marks = groups, Marks()
        self._torch: Any = None
        self.count = 0
        """Grows whenever a call or a wait begins or ends."""
        self.inside: dict[int, Call] = {}
        self.unwaited: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()
        """The works that the script still holds, and has not yet waited for."""
        self.handed_over: set[str] = set()
        """The groups of which the script has taken a future. That may have a callback, which could communicate."""
        self.last: dict[_Channel, Call] = {}
        self.on_gpu: dict[str, deque[Call]] = defaultdict(lambda: deque(maxlen=_KEPT_ON_GPU))
        """Each group's recent calls for a GPU."""
        self.newest_on_gpu: Call | None = None
        self.sees_all = False
        """Whether those include the calls that C++ code makes."""
        self.failed: tuple[Call, str, int] | None = None
        """The last call to have raised, its error, and the count just after."""
        self._open_batches: dict[str, Call] = {}
        self._hooked: dict[int, Call] = {}

    def install(self, torch: Any) -> None:
        self._torch = torch
        group, work = torch._C._distributed_c10d.ProcessGroup, torch._C._distributed_c10d.Work
        for name in _TRANSFERS:
            replace(torch, group, name, self._issuing(getattr(group, name), name, self._transfer))
        for name in filter(group.__dict__.__contains__, _COLLECTIVES):
            replace(torch, group, name, self._issuing(getattr(group, name), name, self._collective))
        replace(torch, group, "_start_coalescing", self._opening_batch(group._start_coalescing))
        replace(torch, group, BATCH, self._issuing(getattr(group, BATCH), BATCH, self._batch))
        replace(torch, group, SPLIT, self._splitting(getattr(group, SPLIT)))
        replace(torch, work, "wait", self._waiting(work.wait))
        replace(torch, work, "get_future", self._handing_over(work.get_future))

    def forget(self) -> None:
        """The groups have been made anew."""
        for calls in (self.last, self.on_gpu, self.unwaited, self.handed_over, self._open_batches):
            calls.clear()
        self.newest_on_gpu = None

    def follow_on_gpu(self, group: KnownGroup) -> None:
        self.marks.prepare(self._torch)
        if hasattr(process_group := group.process_group(), "register_pre_hook"):
            self._hook(process_group)
            self.sees_all = True

    def _hook(self, process_group: Any) -> None:
        """See the collectives that C++ code issues too, such as DDP's. Torch has these hooks from 2.15."""
        name, calls = process_group.group_name, self

        def before(op: Any) -> None:
            thread = get_ident()
            with suppress(AttributeError):  # A later torch may describe an op otherwise, which must not fail it.
                if thread not in calls.inside and _is_on_gpu(op.input_tensors or op.output_tensors):
                    call = Call(name, op.name.name.lower(), is_async=op.async_op, on_gpu=True, is_needed=True)
                    calls._begin_on_gpu(call)
                    calls._hooked[thread] = call

        def after(op: Any) -> None:
            if call := calls._hooked.pop(get_ident(), None):
                calls._end_on_gpu(call)

        for function in (before, after):
            hide_from_dynamo(self._torch, function)
        process_group.register_pre_hook(_HOOK_ID, before)
        process_group.register_post_hook(_HOOK_ID, after)

    def _issuing(self, method: Any, name: str, describe: Callable[..., Call]) -> Callable[..., Any]:
        calls = self

        def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                call = describe(self, name, *args, **kwargs)
            except Exception:
                return method(self, *args, **kwargs)  # The arguments are wrong, and torch says how.
            if call.on_gpu:
                calls._begin_on_gpu(call)
            work = calls._within(call, method, self, args, kwargs)
            if call.on_gpu:
                call.is_async &= work is not None
                calls._end_on_gpu(call)
            call.is_issued = True
            if work is not None:
                calls.unwaited[work] = call
            return work

        return issue

    def _transfer(self, group: Any, name: str, tensors: Any, *args: int, **kwargs: int) -> Call:
        *peer, tag = (*args, *(kwargs[key] for key in ("dstRank", "srcRank", "tag") if key in kwargs))
        tensor = tensors[0]
        call = Call(group.group_name, "send" if name == "send" else "recv", peer[0] if peer else None)
        call.on_gpu = tensor.is_cuda and self._serves_gpu(call.group)
        call.tag = 0 if call.on_gpu else tag  # NCCL has no tags.
        call.form = tensor.dtype, tensor.shape, tensor.nbytes
        self._count_in(call)
        return call

    def _collective(self, group: Any, name: str, *args: Any, **kwargs: Any) -> Call:
        last = args[-1] if args else None
        options = kwargs.get("opts", last)
        timeout = kwargs.get("timeout") or getattr(options, "timeout", last)
        call = Call(group.group_name, name, getattr(options, "rootRank", None))
        call.has_time_out = isinstance(timeout, timedelta) and timeout > timedelta(0)
        if self._serves_gpu(call.group):
            call.on_gpu = _is_barrier_on_gpu(options) if name == "barrier" else _is_on_gpu([*args, *kwargs.values()])
            call.is_async = getattr(options, "asyncOp", True)
        return call

    def _batch(self, group: Any, name: str, *args: Any, **kwargs: Any) -> Call:
        return self._open_batches.pop(group.group_name, None) or Call(group.group_name, name)

    def _serves_gpu(self, name: str) -> bool:
        group = self.groups.known.get(name)
        return bool(group and group.gpu_backend)

    def _count_in(self, call: Call) -> None:
        if call.peer is None:
            call.number = 1
            return
        channel = call.group, call.on_gpu, call.method, call.peer, tag_counted(call.tag)
        call.number = last.number + 1 if (last := self.last.get(channel)) else 1
        self.last[channel] = call

    def _begin_on_gpu(self, call: Call) -> None:
        call.batch = self._open_batches.get(call.group)
        if call.batch:
            call.batch.on_gpu = True
        else:
            call.start = self.marks.place()
        if not call.start and self.marks.is_capturing() and (group := self.groups.known.get(call.group)):
            group.is_in_graph = True
        call.began_ns = time.time_ns()
        self.on_gpu[call.group].append(call)
        self.newest_on_gpu = call

    def _end_on_gpu(self, call: Call) -> None:
        group = self.groups.known.get(call.group)
        if group and group.gpu_backend == FIRST_NCCL and not (call.form or call.method == BATCH):
            call.number = group.collectives_issued()  # For when its recorder cannot be read.
        call.returned_ns, call.is_issued = time.time_ns(), True
        if not (call.is_async or call.batch):
            call.is_needed = True
            call.end = self.marks.place(ends_wait=True)

    def _opening_batch(self, method: Any) -> Callable[..., Any]:
        calls = self

        def start_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            calls._open_batches[self.group_name] = Call(self.group_name, BATCH)
            return result

        return start_coalescing

    def _splitting(self, method: Any) -> Callable[..., Any]:
        calls = self

        def split_group(self: Any, ranks: list[int], *args: Any, **kwargs: Any) -> Any:
            call = Call(self.group_name, SPLIT)
            if parent := calls.groups.known.get(call.group):
                parent.splits += 1
            child = calls._within(call, method, self, (ranks, *args), kwargs)
            calls.groups.note_split(call.group, child, ranks)
            return child

        return split_group

    def _waiting(self, method: Any) -> Callable[..., Any]:
        calls = self

        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = calls.unwaited.pop(self, None) or Call("", "wait", is_issued=True)
            call.has_time_out |= any((*args, *kwargs.values()))
            call.is_needed = True
            is_marked = call.on_gpu and not (call.end or call.batch) and calls.marks.place()
            result = calls._within(call, method, self, args, kwargs)
            if is_marked:
                call.end = calls.marks.place(ends_wait=True)
            if call.method == "recv" and call.peer is None:
                call.peer = self._source_rank()
                calls._count_in(call)
            return result

        return wait

    def _handing_over(self, method: Any) -> Callable[..., Any]:
        calls = self

        def get_future(self: Any) -> Any:
            future = method(self)
            if call := calls.unwaited.pop(self, None):
                call.is_needed = True
                if not call.on_gpu:  # On a GPU, a future's callbacks run at once.
                    calls.handed_over.add(call.group)
            return future

        return get_future

    def _within(self, call: Call, method: Any, owner: Any, args: Any, kwargs: Any) -> Any:
        thread = get_ident()
        self.inside[thread] = call
        self.count += 1
        try:
            return method(owner, *args, **kwargs)
        except Exception as error:
            self.failed = call, str(error), self.count + 1
            call.returned_ns = call.returned_ns or time.time_ns()
            raise
        finally:
            self.inside.pop(thread, None)
            self.count += 1


def tag_counted(tag: int) -> int:
    return tag % _TAGS


def _is_on_gpu(tensors: Any) -> bool:
    """Whether the first tensor is, within these lists."""
    if isinstance(tensors, list | tuple):
        return _is_on_gpu(next((each for each in tensors if not isinstance(each, list) or each), None))
    return bool(getattr(tensors, "is_cuda", False))


def _is_barrier_on_gpu(options: Any) -> bool:
    return getattr(getattr(options, "device", None), "type", "cuda") == "cuda"
