"""Tells a rank that does nothing from one that stays on a line while it, or a process below it, is at work."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_BUSY_SHARE = 0.1
"""Less than this share of a processor may be only a watcher's looks, or polling."""
_BUSY_BYTES_PER_S = 4096


class Usage(NamedTuple):
    """What a process has used in its life."""

    processor_s: float
    bytes_moved: int
    """What all its threads have read and written."""
    is_running: bool = False
    """Whether its main thread wants a processor just now. On a crowded node it may seldom get one."""
    bytes_printed: int = 0
    """What the main thread of the rank itself has written. However little, it may be a progress bar."""


def has_worked(before: Mapping[int, Usage], after: Mapping[int, Usage], seconds: float) -> bool:
    """Whether any of some processes, given by their ids, has worked between two looks."""
    if before.keys() != after.keys():
        return True
    return any(
        (usage.is_running and before[pid].is_running)
        or usage.bytes_printed != before[pid].bytes_printed
        or usage.processor_s - before[pid].processor_s > _BUSY_SHARE * seconds
        or usage.bytes_moved - before[pid].bytes_moved > _BUSY_BYTES_PER_S * seconds
        for pid, usage in after.items()
    )


def has_moved(stacks: Sequence[str]) -> bool:
    """Whether a rank has moved during some looks. One that polls is caught between two sleeps now and then."""
    return len(stacks) - max(map(stacks.count, stacks)) > 1


def usage_below(pid: int) -> dict[int, Usage]:
    """Return the usage of a process and of all that descend from it, or nothing if it has ended."""
    usages = {}
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        usages[pid] = _usage(rank)._replace(bytes_printed=_counters(f"/proc/{pid}/task/{pid}/io").get("wchar", 0))
        for child in rank.children(recursive=True):
            with suppress(psutil.Error):
                usages[child.pid] = _usage(child)
    return usages


def _usage(process: psutil.Process) -> Usage:
    times = process.cpu_times()
    counters = _counters(f"/proc/{process.pid}/io")
    return Usage(
        processor_s=times.user + times.system + times.children_user + times.children_system,
        bytes_moved=counters.get("rchar", 0) + counters.get("wchar", 0),
        is_running=process.status() == psutil.STATUS_RUNNING,
    )


def _counters(path: str) -> dict[str, int]:
    with suppress(OSError):  # Not every kernel has them.
        rows = (line.partition(":") for line in Path(path).read_text().splitlines())
        return {name: int(value) for name, _, value in rows}
    return {}
