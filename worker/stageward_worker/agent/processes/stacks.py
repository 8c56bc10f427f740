"""Reads a rank's Python stack from outside, which works even if it is frozen or holds the GIL."""

import asyncio
import json
import linecache
import os
import shutil
import sysconfig
import threading
from collections.abc import Mapping, Set
from itertools import chain

from stageward_worker.script.watcher.frames import Frame, Stack, format_frame, is_users, without_ours

_PY_SPY_TIMEOUT_S = 3
_SOURCES_TIMEOUT_S = 0.3
_MAX_FRAMES = 60


class NoStack(Exception):
    """The stack cannot be read. The message says why."""


async def read_stack(pid: int, roles_by_function: Mapping[str, str]) -> str:
    """Return the stacks of the threads that are within one of those functions, or raise `NoStack`."""
    stacks = (await read_threads(pid)).values()
    sources = await _sources_of(set(filter(is_users, chain.from_iterable(stacks))))
    blocks = []
    for stack in stacks:
        lines = []
        for frame in stack:  # From the innermost, up to the function that tells what the thread is for.
            lines.append(format_frame(frame, sources.get(frame, "")))
            role = roles_by_function.get(_without_class(frame.function))
            if role:
                blocks.append("\n".join([f"{role} (most recent call last):", *reversed(lines[:_MAX_FRAMES])]))
                break
    if not blocks:
        raise NoStack("the rank is between two pieces of work.")
    return "\n".join(sorted(blocks))


async def _sources_of(frames: Set[Frame]) -> dict[Frame, str]:
    """Return the source lines that can be read quickly. The rank may hang on the very storage that its code is on."""
    sources: dict[Frame, str] = {}

    def read() -> None:
        for frame in frames:
            linecache.checkcache(frame.file)
            sources[frame] = linecache.getline(frame.file, frame.line)

    reader = threading.Thread(target=read, name="sources", daemon=True)  # It may never end, so it is in no pool.
    reader.start()
    await asyncio.to_thread(reader.join, _SOURCES_TIMEOUT_S)
    return dict(sources)


async def read_main_thread(pid: int) -> Stack:
    """Return the main thread's stack as a script's watcher would give it, or raise `NoStack`."""
    frames = (await read_threads(pid)).get(pid, ())
    stack = without_ours(frame._replace(function=_without_class(frame.function)) for frame in frames)
    if not stack:
        raise NoStack("its main thread runs no Python.")
    return stack


def _without_class(function: str) -> str:
    return function.rpartition(".")[2]


async def read_threads(pid: int) -> dict[int, Stack]:
    """Return each thread's stack, by the system's id of that thread."""
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if program is None:
        raise NoStack("py-spy is not installed on this node.")
    command = program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), _PY_SPY_TIMEOUT_S)
    except TimeoutError:
        process.kill()
        raise NoStack("py-spy did not answer.") from None
    if process.returncode:
        raise NoStack(complaint.decode(errors="replace").strip().partition("\n")[0])
    stacks = {}
    for thread in json.loads(output):
        thread_id = thread["os_thread_id"] or thread["thread_id"]
        stacks[thread_id] = tuple(Frame(frame["filename"], frame["name"], frame["line"]) for frame in thread["frames"])
    return stacks
