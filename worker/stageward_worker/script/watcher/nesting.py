"""Tells where a process stands in its process group.

A rank may start ranks of its own, as torchrun, `accelerate launch` and `mp.spawn` do. These are its inner ranks, and
their numbers are not those that the agent has given.
"""

import os
import sys
from contextlib import suppress

from stageward_worker.interprocess.entry_points import WATCHER_PID

RANK_PLACE = "_STAGEWARD_RANK_PLACE"
"""The variable that holds the `RANK` and the `WORLD_SIZE` that the agent has given, whatever a launcher sets later."""


def is_ranks_own_process() -> bool:
    return os.environ.get(WATCHER_PID) == str(os.getpid())


def is_renumbered(rank: int, size: int) -> bool:
    """Whether the rank's own process has joined the job's other ranks under another number than it was given."""
    given_rank, given_size = _given_place()
    return is_ranks_own_process() and size == given_size and rank != given_rank


def membership(rank: int, size: int, *, is_spawned: bool) -> dict[str, object]:
    """Return the fields of the agent's `Membership`, for the default group that has just been made."""
    return {
        "rank": rank,
        "size": size,
        "store": _default_store(),
        "is_as_given": not is_spawned and (rank, size) == _given_place(),
        "is_ranks_own_process": is_ranks_own_process(),
    }


def _given_place() -> tuple[int, ...]:
    return tuple(map(int, os.environ.get(RANK_PLACE, "0 0").split()))


def _default_store() -> str:
    """Return the port or the file at which the group has met. Its members may know the host by different names."""
    with suppress(AttributeError, RuntimeError):
        store = sys.modules["torch"].distributed.group.WORLD.get_group_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(store.port if hasattr(store, "port") else store.path)
    return ""
