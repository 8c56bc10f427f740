"""Reads a process's stacks from its memory, which works even if it is suspended, but needs permission for ptrace."""

import asyncio
import json
import os
import shutil
import sysconfig
from typing import Any

from stageward_worker.agent.stacks.threads import NoStack, SeenThread
from stageward_worker.script.watcher.frames import Frame

_TIMEOUT_S = 3


async def read_with_py_spy(pid: int) -> list[SeenThread]:
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if program is None:
        raise NoStack("py-spy is not installed on this node.")
    command = program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)
    pipe = asyncio.subprocess.PIPE
    # In a session of its own, it does not get the signals that a terminal sends to the launcher.
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe, start_new_session=True)
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), _TIMEOUT_S)
    except TimeoutError:
        process.kill()
        raise NoStack("py-spy did not answer.") from None
    if process.returncode:
        raise NoStack(complaint.decode(errors="replace").strip().partition("\n")[0])
    return [_thread(fields, pid) for fields in json.loads(output)]


def _thread(fields: dict[str, Any], pid: int) -> SeenThread:
    stack = tuple(Frame(frame["filename"], frame["name"], frame["line"]) for frame in fields["frames"])
    is_main = fields["os_thread_id"] == pid or fields["thread_name"] == "MainThread"
    return SeenThread(fields["thread_name"] or "", stack, is_main)
