"""The script's calls of its process groups: which it has made, and which each thread is inside of."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.frameworks import Frameworks
from stageward_worker.script.watcher.groups import FIRST_NCCL, Groups
from stageward_worker.script.watcher.marks import Gap, Mark, Marks

BATCH = private_torch.END_BATCH
SPLIT = private_torch.SPLIT_GROUP

_TAGS = 1024
"""Tags that differ by a multiple of this are counted together, or a new tag in each step would fill the memory."""
_KEPT_ON_GPU = 2000
_RECENT_COUNTS = 2
"""An error is recent until the script has begun and ended one more call."""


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

    @property
    def is_transfer(self) -> bool:
        return self.form is not None

    @property
    def is_waited_for_unseen(self) -> bool:
        """Whether a stream waits for it at a place that has no mark, as when C++ code does the waiting."""
        return self.is_async and self.is_needed and not self.end


_Channel = tuple[str, bool, str, int | None, int]
"""What transfers are numbered within: the group, whether they are on a GPU, the method, the peer and the tag."""


class _FailedCall(NamedTuple):
    """A call that has raised."""

    call: Call
    error: str
    count_after: int


class Calls:
    """What has been called so far, and what each thread is inside of. Any thread may write, and the reporter reads."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.marks = Marks()
        self.frameworks = Frameworks()
        self.count = 0
        """Grows whenever a call or a wait begins or ends."""
        self.inside: dict[int, Call] = {}
        """By the thread's id, the call that it is inside of."""
        self.unwaited: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()
        """The works that the script still holds, and has not yet waited for."""
        self.handed_over: set[str] = set()
        """The groups of which the script has taken a future. That may have a callback, which could communicate."""
        self.last: dict[_Channel, Call] = {}
        """The newest transfer of each channel."""
        self.on_gpu: dict[str, deque[Call]] = defaultdict(lambda: deque(maxlen=_KEPT_ON_GPU))
        """Each group's recent calls for a GPU."""
        self.newest_on_gpu: Call | None = None
        self.sees_all = False
        """Whether those include the calls that C++ code makes."""
        self._failed: _FailedCall | None = None
        self.open_batches: dict[str, Call] = {}
        """By group, the call that will launch what is issued now."""

    def forget(self) -> None:
        """Drop all calls, since the groups have been made anew."""
        for calls in (self.last, self.on_gpu, self.unwaited, self.handed_over, self.open_batches):
            calls.clear()
        self.newest_on_gpu = None
        self.frameworks.forget()

    def recent_failure(self) -> tuple[Call | None, str]:
        """Return the call that has raised and its error, if it is among the last few. Otherwise both are empty."""
        failed = self._failed
        if failed and self.count - failed.count_after <= _RECENT_COUNTS:
            return failed.call, failed.error
        return None, ""

    def count_in(self, call: Call) -> None:
        """Give a transfer its number."""
        if call.peer is None:
            call.number = 1
            return
        channel = call.group, call.on_gpu, call.method, call.peer, tag_counted(call.tag)
        last = self.last.get(channel)
        call.number = last.number + 1 if last else 1
        self.last[channel] = call

    def begin_on_gpu(self, call: Call) -> None:
        """Note a call that is about to be made, and mark the place where its stream comes to the op."""
        call.batch = self.open_batches.get(call.group)
        if call.batch:
            call.batch.on_gpu = True
        elif self.newest_on_gpu and self.newest_on_gpu.is_waited_for_unseen and not call.is_waited_for_unseen:
            call.start = self.marks.place(Gap.LIKELY_WAIT)
        else:
            call.start = self.marks.place()
        if not call.start and self.marks.is_capturing():
            group = self.groups.known.get(call.group)
            if group:
                group.is_in_graph = True
        call.began_ns = time.time_ns()
        self.on_gpu[call.group].append(call)
        self.newest_on_gpu = call

    def end_on_gpu(self, call: Call) -> None:
        """Note that the call has returned. Unless it is asynchronous, its own stream now waits for the op."""
        group = self.groups.known.get(call.group)
        if group and group.gpu_backend == FIRST_NCCL and not (call.is_transfer or call.method == BATCH):
            call.number = group.collectives_issued()  # For when its recorder cannot be read.
        call.returned_ns = time.time_ns()
        call.is_issued = True
        if not (call.is_async or call.batch):
            call.is_needed = True
            call.end = self.marks.place(Gap.WAIT)

    def within(self, call: Call, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run one of torch's methods, with this thread noted as being inside the call."""
        thread = get_ident()
        self.inside[thread] = call
        self.count += 1
        try:
            return method(*args, **kwargs)
        except Exception as error:
            self._failed = _FailedCall(call, str(error), self.count + 1)
            call.returned_ns = call.returned_ns or time.time_ns()
            raise
        finally:
            self.inside.pop(thread, None)
            self.count += 1


def tag_counted(tag: int) -> int:
    return tag % _TAGS
