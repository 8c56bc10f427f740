"""The threads of a process as they have been read, and the messages that tell of them."""

import asyncio
import linecache
import os
import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import stageward_worker
from stageward_proto import control_pb2 as pb
from stageward_worker.script.watcher.frames import Frame, Stack, is_pythons, is_users, without_ours

_SOURCES_TIMEOUT_S = 0.3
_MOST_SOURCE_CHARACTERS = 200
_STAGEWARD = os.path.dirname(stageward_worker.__file__) + os.sep
_WAITING_FILES = ("/threading.py", "/queue.py", "/selectors.py", "/concurrent/futures/thread.py")
_STARTS_CHILD = "/multiprocessing/process.py"


class NoStack(Exception):
    """The stack cannot be read. The message says why."""


class SeenThread(NamedTuple):
    """One thread of a process. Its name is empty if that is not known."""

    name: str
    stack: Stack
    is_main: bool = False
    is_stalled: bool = False
    """Whether it shows where its rank stands still, if that does."""


def of_pipeline_rank(threads: Sequence[SeenThread], roles_by_function: Mapping[str, str]) -> list[SeenThread]:
    """Return the threads that are within one of those functions, named for it, and any that run the user's code.

    The one in the first of those roles counts as the stalled one.
    """
    chosen = []
    for thread in threads:
        roles = [roles_by_function.get(_without_class(frame).function) for frame in thread.stack]
        role = next(filter(None, roles), None)
        if role:
            chosen.append(SeenThread(role, thread.stack[: roles.index(role) + 1]))
        elif any(map(_is_users_own, thread.stack)):
            chosen.append(SeenThread(_title(thread), thread.stack))
    if not chosen:
        raise NoStack("the rank is between two pieces of work.")
    chosen.sort()
    for role in roles_by_function.values():
        for index, thread in enumerate(chosen):
            if thread.name == role:
                chosen[index] = thread._replace(is_stalled=True)
                return chosen
    return chosen


def of_script(threads: Sequence[SeenThread]) -> list[SeenThread]:
    """Return the main thread, and then any other that is at work for the script."""
    others = [thread for thread in threads if not thread.is_main and _is_at_work(thread.stack)]
    named = sorted(SeenThread(_title(thread), _as_in_watcher(thread.stack)) for thread in others)
    return [SeenThread("Main thread", main_stack(threads), is_main=True, is_stalled=True), *named]


def main_stack(threads: Sequence[SeenThread]) -> Stack:
    """Return the main thread's stack as a script's watcher would give it, or raise `NoStack`."""
    for thread in threads:
        stack = _as_in_watcher(thread.stack) if thread.is_main else ()
        if stack:
            return stack
    raise NoStack("its main thread runs no Python.")


async def as_messages(threads: Sequence[SeenThread]) -> list[pb.ThreadStack]:
    sources = await _sources_of({frame for thread in threads for frame in thread.stack})

    def message(frame: Frame) -> pb.StackFrame:
        source = sources.get(frame, "").strip()[:_MOST_SOURCE_CHARACTERS]
        file = frame.file.encode(errors="replace").decode()
        is_own = _is_users_own(frame)
        return pb.StackFrame(file=file, line=frame.line, function=frame.function, source=source, is_users=is_own)

    return [
        pb.ThreadStack(name=thread.name, frames=map(message, reversed(thread.stack)), is_stalled=thread.is_stalled)
        for thread in threads
    ]


def mark_users_own(frames: Iterable[pb.StackFrame]) -> None:
    for frame in frames:
        frame.is_users = _is_users_own(Frame(frame.file, frame.function, frame.line))


def _title(thread: SeenThread) -> str:
    if thread.is_main:
        return "Main thread"
    return f'Thread "{thread.name}"' if thread.name else "Another thread"


def _is_users_own(frame: Frame) -> bool:
    return is_users(frame) and not frame.file.startswith(_STAGEWARD)


def _is_at_work(stack: Stack) -> bool:
    """Whether a thread is neither one of ours, nor a library's that waits for something to do."""
    outside_python = [frame for frame in stack if not is_pythons(frame.file)]
    if not stack or (outside_python and outside_python[-1].file.startswith(_STAGEWARD)):
        return False
    return any(map(_is_users_own, stack)) or not stack[0].file.endswith(_WAITING_FILES)


def _as_in_watcher(stack: Stack) -> Stack:
    """Leave out our own frames, and those that a child process has from before its start."""
    starts = [index for index, frame in enumerate(stack) if frame.file.endswith(_STARTS_CHILD)]
    is_child = bool(starts) and _without_class(stack[starts[0]]).function == "run"
    return without_ours(map(_without_class, stack[: starts[0]] if is_child else stack))


def _without_class(frame: Frame) -> Frame:
    return frame._replace(function=frame.function.rpartition(".")[2])


async def _sources_of(frames: Set[Frame]) -> dict[Frame, str]:
    """Return the source lines that can be read quickly. The rank may hang on the very storage that its code is on."""
    sources: dict[Frame, str] = {}

    def read() -> None:
        for frame in sorted(frames, key=_is_users_own, reverse=True):
            linecache.checkcache(frame.file)
            sources[frame] = linecache.getline(frame.file, frame.line)

    reader = threading.Thread(target=read, name="sources", daemon=True)  # It may never end, so it is in no pool.
    reader.start()
    await asyncio.to_thread(reader.join, _SOURCES_TIMEOUT_S)
    return dict(sources)
