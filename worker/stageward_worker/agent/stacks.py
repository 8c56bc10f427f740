"""Reads a rank's Python stack from outside, which works even if it is frozen or holds the GIL."""

import asyncio
import json
import os
import shutil
import sysconfig
from collections.abc import Mapping

_TIMEOUT_S = 3
_MAX_FRAMES = 60


class NoStack(Exception):
    """The stack cannot be read. The message says why."""


async def read_stack(pid: int, roles_by_function: Mapping[str, str] | None) -> str:
    """Return the stacks of the threads within one of those functions, or with None, of the main one."""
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
    blocks = []
    for thread in json.loads(output):
        lines = []
        for depth, frame in enumerate(thread["frames"], start=1):  # From the innermost, up to the one that marks it.
            lines.append(f'  File "{frame["filename"]}", line {frame["line"]}, in {frame["name"]}')
            if roles_by_function is None:
                role = "Main thread" if thread["os_thread_id"] == pid and depth == len(thread["frames"]) else None
            else:
                role = roles_by_function.get(frame["name"].rpartition(".")[2])
            if role:
                blocks.append("\n".join([f"{role} (most recent call last):", *reversed(lines[:_MAX_FRAMES])]))
                break
    if not blocks:
        raise NoStack("the rank is between two pieces of work.")
    return "\n".join(sorted(blocks))
