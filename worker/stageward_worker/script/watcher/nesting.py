"""Tells when a rank starts ranks of its own, as torchrun, `accelerate launch` and `mp.spawn` do.

Their numbers mean nothing to the job, so whatever their watchers said would be misread.
"""

import os
import shlex
import sys

from stageward_worker.interprocess.entry_points import WATCHER_PID
from stageward_worker.script.watcher.notices import send_notice

RANK_PLACE = "_STAGEWARD_RANK_PLACE"
"""The variable that holds the `RANK` and the `WORLD_SIZE` that the agent has given, whatever a launcher sets later."""


def is_ranks_own_process() -> bool:
    return os.environ.get(WATCHER_PID) == str(os.getpid())


def is_in_place(rank: int, size: int) -> bool:
    """Whether these are the rank and the world size that the agent has given."""
    return os.environ.get(RANK_PLACE) == f"{rank} {size}"


def tell_of_nested_rank(address: str, size: int, *, is_spawned: bool) -> None:
    """Tell the agent that this process is one of `size` such ranks. It `is_spawned` if `multiprocessing` started it."""
    local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    has_several_nodes = not is_spawned and local_size.isdecimal() and 1 < int(local_size) < size
    if has_several_nodes:
        flags = f"--nnodes {size // int(local_size)} --nproc-per-node {local_size}"
    else:
        flags = f"--nproc-per-node {size}"
    command = f"stageward launch {flags} {_script_name()}"
    change = "let it read RANK and WORLD_SIZE in place of starting processes, and run it" if is_spawned else "run it"
    warning = (
        f"The script starts ranks of its own, in a process group of {size}, and Stageward cannot watch those for "
        f"hangs. They run on. To have them watched, {change} directly, with its own arguments: {command}"
    )
    send_notice(address, nested=warning, parent=os.getppid())


def _script_name() -> str:
    """Return the script without its arguments, which may hold secrets: the job's record keeps the warning."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec:
        return f"-m {spec.name.removesuffix('.__main__')}"
    return shlex.quote(sys.argv[0]) if sys.argv and os.path.isfile(sys.argv[0]) else "SCRIPT"
