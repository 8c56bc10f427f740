"""Looks at the script's threads, to see which of them could communicate and whether they move."""

import os
import sys
import threading
import time
from dataclasses import replace
from types import FrameType, FunctionType

from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.frames import Stack, in_torch, is_pythons, is_users, stack_from
from stageward_worker.script.watcher.groups import DEFAULT_GROUP
from stageward_worker.script.watcher.ops import CommOp, OpState
from stageward_worker.script.watcher.waits import ThreadState

_ASLEEP_SHARE = 0.02
_MOMENT_S = 0.003
_JOINS = ("_wait_for_tstate_lock", "join", "_shutdown", "result")
_EVENT_LOOPS = ("/asyncio/base_events.py", "/sched.py", "/socketserver.py")
_MAKE_GROUPS = ("init_process_group", "_new_process_group_helper")
_JOINING = CommOp(DEFAULT_GROUP, "", "new_group", state=OpState.PENDING, connecting=True)


class Threads:
    """Remembers where each thread stood at the last look, and how much processor time it had used."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._seen: dict[int, tuple[Stack, float, float]] = {}

    def look(self, *, at_all: bool) -> list[ThreadState]:
        """Return the main thread, and with `at_all` every other that could communicate."""
        frames, main, seen = _frames_of_others(), threading.main_thread(), {}
        known = {thread.ident: thread for thread in (threading.enumerate() if at_all else [main])}
        found = []
        for ident in dict.fromkeys([main.ident or 0, *(frames if at_all else ())]):
            thread, stack = known.get(ident), stack_from(frame := frames.get(ident))
            if thread is not main and not stack:
                continue
            if not (thread is main or _works_for_the_script(thread) or _may_communicate(frame, stack)):
                continue
            seen[ident] = _, used_s, now = stack, _processor_s(thread), time.monotonic()
            before, before_s, then = self._seen.get(ident, ((), used_s, 0.0))
            found.append(
                ThreadState(
                    stack,
                    self._calls.inside.get(ident),
                    is_asleep=used_s - before_s < _ASLEEP_SHARE * (now - then),
                    has_moved=stack != before,
                    joining=self._joining(frame) if any(f.function in _MAKE_GROUPS for f in stack) else None,
                    is_parked=_is_parked(stack),
                )
            )
        self._seen = seen
        return found

    def is_main_standing(self) -> bool:
        """Whether the main thread stays at one instruction for a moment, as it does when it waits for its GPU."""

        def stack() -> Stack:
            return stack_from(_frames_of_others().get(threading.main_thread().ident or 0))

        before = self._calls.count, stack()
        time.sleep(_MOMENT_S)
        return before == (self._calls.count, stack())

    def _joining(self, frame: FrameType | None) -> CommOp | None:
        """Making a group waits for all its members. That is the group's op number 0."""
        groups, op = self._calls.groups, None
        while frame:
            if frame.f_code.co_filename.startswith("<frozen importlib"):
                return None
            if in_torch(frame.f_code.co_filename) and frame.f_code.co_name in _MAKE_GROUPS:
                if frame.f_code.co_name == "init_process_group":
                    is_made = groups.generation and not groups.has_left
                    return replace(_JOINING, name="init_process_group", is_of_next_generation=not is_made)
                members = tuple(frame.f_locals["global_ranks_in_group"])
                op = replace(_JOINING, group=frame.f_locals["group_name"], members=members)
            frame = frame.f_back
        return op


def _frames_of_others() -> dict[int, FrameType]:
    """With the caller's own frame they would make a cycle, which keeps the script's tensors until it is collected."""
    frames = sys._current_frames()
    if threading.get_ident() != threading.main_thread().ident:  # Only last words are said on the main thread.
        del frames[threading.get_ident()]
    return frames


def _works_for_the_script(thread: threading.Thread | None) -> bool:
    """Whether it is a timer, or one that C++ code has started, as autograd does to run a backward on a GPU."""
    return thread is None or isinstance(thread, threading.Timer | threading._DummyThread)


def _may_communicate(frame: FrameType | None, stack: Stack) -> bool:
    """Whether a thread runs the user's code or a library that uses torch, or is a bare event loop."""
    if any(is_users(each) or in_torch(each.file).startswith("distributed/") for each in stack):
        return True
    if all(is_pythons(each.file) for each in stack):
        return any(each.file.endswith(_EVENT_LOOPS) for each in stack)
    while frame:
        if not in_torch(frame.f_code.co_filename) and any(map(_is_of_torch, list(frame.f_globals.values()))):
            return True
        frame = frame.f_back
    return False


def _is_of_torch(value: object) -> bool:
    """It reads no attribute of any other kind of object, since that could run the script's code."""
    if type(value) is FunctionType:
        return (value.__module__ or "").startswith("torch.distributed")
    return any(value is sys.modules.get(name, ...) for name in ("torch", "torch.distributed"))


def _is_parked(stack: Stack) -> bool:
    """Whether it is in `Thread.join` or `Future.result`, or has ended."""
    files = ("/threading.py", "/concurrent/futures/_base.py")
    return not stack or any(f.function in _JOINS and f.file.endswith(files) for f in stack[:2])


def _processor_s(thread: threading.Thread | None) -> float:
    """Linux names a thread's clock by its id. `pthread_getcpuclockid` could crash, if the thread has just ended."""
    # In a forked process, as after a warm restart, Python 3.11 still has the parent's id for the main thread.
    id = os.getpid() if thread is threading.main_thread() else thread and thread.native_id
    try:
        return time.clock_gettime(~id << 3 | 6) if id else time.monotonic()
    except OSError:
        return 0.0
