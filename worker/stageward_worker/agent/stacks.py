"""Reads a rank's Python stack from outside, which works even if it is frozen or holds the GIL."""

import asyncio
import json
import os
import shutil
import sysconfig
from collections.abc import Mapping

_TIMEOUT_S = 3
_MAX_FRAMES = 60
_ROLES = {"_become_rank": "Training thread", "write_part": "Checkpoint thread"}


async def read_stack(pid: int, roles_by_function: Mapping[str, str] = _ROLES) -> str:
    """The threads that train and save, most recent call last; or why they cannot be read."""
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if program is None:
        return "No stack: py-spy is not installed on this node."
    command = program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), _TIMEOUT_S)
    except TimeoutError:
        process.kill()
        return "No stack: py-spy did not answer."
    if process.returncode:
        return f"No stack: {complaint.decode(errors='replace').strip().partition(chr(10))[0]}"
    blocks = []
    for thread in json.loads(output):
        frames = thread["frames"]
        roles = [role for frame in frames if (role := roles_by_function.get(frame["name"].rpartition(".")[2]))]
        if roles:
            lines = [f'  File "{f["filename"]}", line {f["line"]}, in {f["name"]}' for f in frames[:_MAX_FRAMES]]
            blocks.append("\n".join([f"{roles[-1]} (most recent call last):", *reversed(lines)]))
    return "\n".join(sorted(blocks)) or "No stack: the rank is not running Python code."
