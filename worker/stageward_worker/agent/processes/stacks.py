"""Reads a rank's Python stack from outside, which works even if it is frozen or holds the GIL."""

import asyncio
import json
import linecache
import os
import shutil
import sysconfig
import threading
from collections.abc import Mapping, Set

from stageward_worker.script.watcher.frames import Frame, Stack, is_users, without_ours

_TIMEOUT_S, _SOURCES_S = 3, 0.3
_MAX_FRAMES = 60


class NoStack(Exception):
    """The stack cannot be read. The message says why."""


async def read_stack(pid: int, roles_by_function: Mapping[str, str]) -> str:
    """Return the stacks of the threads that are within one of those functions, or raise `NoStack`."""
    threads = (await read_threads(pid)).values()
    sources = await _sources_of({frame for stack in threads for frame in stack if is_users(frame)})
    blocks = []
    for stack in threads:
        lines = []
        for frame in stack:  # From the innermost, up to the function that tells what the thread is for.
            lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
            lines[-1] += f"\n    {sources[frame]}" if sources.get(frame) else ""
            if role := roles_by_function.get(frame.function.rpartition(".")[2]):
                blocks.append("\n".join([f"{role} (most recent call last):", *reversed(lines[:_MAX_FRAMES])]))
                break
    if not blocks:
        raise NoStack("the rank is between two pieces of work.")
    return "\n".join(sorted(blocks))


async def _sources_of(frames: Set[Frame]) -> dict[Frame, str]:
    """The rank may hang on the very storage that its code is on, so that gets little time, and a thread of its own."""

    def read() -> None:
        for frame in frames:
            linecache.checkcache(frame.file)
            sources[frame] = linecache.getline(frame.file, frame.line).strip()[:200]

    sources: dict[Frame, str] = {}
    (reader := threading.Thread(target=read, name="sources", daemon=True)).start()
    await asyncio.to_thread(reader.join, _SOURCES_S)
    return dict(sources)


async def read_main_thread(pid: int) -> Stack:
    frames = (await read_threads(pid)).get(pid, ())
    # The watcher gives a method's name without its class.
    if not (stack := without_ours(tuple(each._replace(function=each.function.rpartition(".")[2]) for each in frames))):
        raise NoStack("its main thread runs no Python.")
    return stack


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
        output, complaint = await asyncio.wait_for(process.communicate(), _TIMEOUT_S)
    except TimeoutError:
        process.kill()
        raise NoStack("py-spy did not answer.") from None
    if process.returncode:
        raise NoStack(complaint.decode(errors="replace").strip().partition("\n")[0])
    return {
        thread["os_thread_id"] or thread["thread_id"]: tuple(
            Frame(frame["filename"], frame["name"], frame["line"]) for frame in thread["frames"]
        )
        for thread in json.loads(output)
    }
