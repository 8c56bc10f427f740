"""Notes what the script asks of its process groups, by wrapping their methods and `Work.wait`.

This is the only part of the watcher that runs on the script's own threads, so it does as little as it can. It never
changes a call's arguments, result or error.
"""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import wraps
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

from stageward_worker.script.watcher.frames import Stack, stack_from
from stageward_worker.script.watcher.time_outs import time_out_s

_TRANSFERS = ("send", "recv", "recv_anysource")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier", "monitored_barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single", "_end_coalescing"),
)
"""Not every release of torch has them all."""
_TAGS = 1024
"""Tags that differ by a multiple of this are counted together, or a new tag in each step would fill the memory."""
_KEPT_ON_GPU = 2000
_LETTING_GO_S = 0.05


@dataclass(slots=True)
class Call:
    """One call of a group's method. A transfer has a number, its place in its channel."""

    group: str
    method: str
    peer: int | None = None
    """The rank within the group of the other end, or of a collective's root."""
    tag: int = 0
    number: int = 0
    form: tuple[Any, Any, int] | None = None
    """A transfer's dtype, shape and bytes."""
    on_gpu: bool = False
    is_issued: bool = False
    has_time_out: bool = False
    """Whether it has one of its own, in place of its group's."""


_Channel = tuple[str, bool, str, int | None, int]


class Calls:
    """What has been called so far, and what each thread is inside of. Any thread may write, and the reporter reads."""

    def __init__(self, on_default_group: Callable[[int, int], None]) -> None:
        """`on_default_group` gets this process's rank and the group's size, whenever that group is made."""
        self._on_default_group = on_default_group
        self.timeout_s = 0.0
        """The time-out with which the default group was made."""
        self.handed_over: set[str] = set()
        """The groups of which the script has taken a future. That may have a callback, which could communicate."""
        self.count = 0
        """Grows whenever a call or a wait begins or ends."""
        self.inside: dict[int, Call] = {}
        self.unwaited: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()
        """The works that the script still holds, and has not yet waited for."""
        self.last: dict[_Channel, Call] = {}
        self.on_gpu: dict[str, deque[Call]] = defaultdict(lambda: deque(maxlen=_KEPT_ON_GPU))
        """Each group's recent NCCL transfers. They return at once, and only Flight Recorder knows how far each is."""
        self.failed: tuple[Call, str, int] | None = None
        """The last call to have raised, its error, and the count just after."""
        self.generation, self.generation_ns = 0, 0
        """How often the default group has been made, and when it last was. Each time, the names of groups repeat."""
        self.has_left = False
        self.left_at: Stack = ()
        """Where the script has destroyed its groups, or has called `sys.exit`."""
        self.groups: dict[str, tuple[list[int], str]] = {}
        """The global ranks and the description of each group that this rank has been a member of."""

    def install(self, torch: Any) -> None:
        c10d = torch.distributed.distributed_c10d
        group, work = torch._C._distributed_c10d.ProcessGroup, torch._C._distributed_c10d.Work
        for name in _TRANSFERS:
            _replace(torch, group, name, self._issuing(getattr(group, name), name, self._transfer))
        for name in filter(group.__dict__.__contains__, _COLLECTIVES):
            _replace(torch, group, name, self._issuing(getattr(group, name), name, _collective))
        _replace(torch, work, "wait", self._waiting(work.wait))
        _replace(torch, work, "get_future", self._handing_over(work.get_future))
        _replace(torch, c10d, "_update_default_pg", self._starting_or_ending(c10d._update_default_pg))
        _replace(torch, c10d, "_new_process_group_helper", self._making_group(c10d._new_process_group_helper))
        _replace(torch, sys, "exit", self._exiting(sys.exit))

    def _issuing(self, method: Any, name: str, describe: Callable[..., Call]) -> Callable[..., Any]:
        calls = self

        def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                call = describe(self, name, *args, **kwargs)
            except Exception:
                return method(self, *args, **kwargs)  # The arguments are wrong, and torch says how.
            work = calls._within(call, method, self, args, kwargs)
            call.is_issued = True
            if work is not None:
                calls.unwaited[work] = call
            return work

        return issue

    def _transfer(self, group: Any, name: str, tensors: Any, *args: int, **kwargs: int) -> Call:
        *peer, tag = (*args, *(kwargs[key] for key in ("dstRank", "srcRank", "tag") if key in kwargs))
        tensor = tensors[0]
        call = Call(group.group_name, "send" if name == "send" else "recv", peer[0] if peer else None)
        call.on_gpu = tensor.is_cuda
        call.tag, call.form = (
            0 if call.on_gpu else tag,
            (tensor.dtype, tensor.shape, tensor.nbytes),
        )  # NCCL has no tags.
        self._count_in(call)
        if call.on_gpu:
            self.on_gpu[call.group].append(call)
        return call

    def _count_in(self, call: Call) -> None:
        if call.peer is None:
            call.number = 1
            return
        channel = call.group, call.on_gpu, call.method, call.peer, tag_counted(call.tag)
        call.number = last.number + 1 if (last := self.last.get(channel)) else 1
        self.last[channel] = call

    def _waiting(self, method: Any) -> Callable[..., Any]:
        calls = self

        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            call = calls.unwaited.pop(self, None) or Call("", "wait", is_issued=True)
            call.has_time_out |= any((*args, *kwargs.values()))
            result = calls._within(call, method, self, args, kwargs)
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
            raise
        finally:
            self.inside.pop(thread, None)
            self.count += 1

    def _starting_or_ending(self, update: Callable[[Any], None]) -> Callable[..., Any]:
        def update_default_pg(group: Any) -> None:
            update(group)
            self.count += 1
            self.has_left = group is None
            self.left_at = stack_from(sys._getframe()) if group is None else ()
            if group is None:
                # gloo's threads need the GIL to free their last tensors. If DDP is dropped first, it joins them while
                # it holds the GIL, and the process hangs.
                time.sleep(_LETTING_GO_S)
                return
            self._on_default_group(group.rank(), group.size())
            self.timeout_s = time_out_s(group)
            self.generation, self.generation_ns = self.generation + 1, time.time_ns()
            self.groups = {group.group_name: (list(range(group.size())), "")}
            self.last.clear()
            self.on_gpu.clear()
            self.unwaited.clear()
            self.handed_over.clear()

        return update_default_pg

    def _exiting(self, exit: Callable[..., None]) -> Callable[..., None]:
        def note_and_exit(*code: object) -> None:
            self.left_at = stack_from(sys._getframe())
            exit(*code)

        return note_and_exit

    def _making_group(self, make: Callable[..., Any]) -> Callable[..., Any]:
        def new_process_group_helper(size: Any, rank: Any, members: Any, *args: Any, **kwargs: Any) -> Any:
            made = make(size, rank, members, *args, **kwargs)
            self.count += 1
            if members and hasattr(group := made[0], "group_name"):
                self.groups[group.group_name] = list(members), group.group_desc
            return made

        return new_process_group_helper


def tag_counted(tag: int) -> int:
    return tag % _TAGS


def _collective(group: Any, name: str, *args: Any, **kwargs: Any) -> Call:
    options = args[-1] if args else None
    timeout = kwargs.get("timeout") or getattr(kwargs.get("opts", options), "timeout", options)
    has_time_out = isinstance(timeout, timedelta) and timeout > timedelta(0)
    return Call(group.group_name, name, getattr(options, "rootRank", None), has_time_out=has_time_out)


def _replace(torch: Any, owner: Any, name: str, wrapper: Any) -> None:
    """pybind takes a Python method for an override, unless it is called from a function of that very name."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    hide_from_dynamo(torch, wrapper)
    setattr(owner, name, wraps(getattr(owner, name))(wrapper))


def hide_from_dynamo(torch: Any, function: Any) -> None:
    """Otherwise `torch.compile` would try to compile it, if it is called between two graphs."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
