"""Reads the time-outs of the script's process groups. A script may change them at any time."""

import sys
from collections.abc import Iterable
from typing import Any


def time_out_s(group: Any) -> float:
    """The longest of the group's back ends, or 0 if one does not tell."""
    try:
        return float(max(group._get_backend(device).options._timeout for device in group._device_types).total_seconds())
    except Exception:
        return 0.0


def longest_time_out_s(names: Iterable[str]) -> float:
    """The longest of the groups with these names, or 0 if any is not known."""
    world = sys.modules["torch"].distributed.distributed_c10d._world
    groups = {name: group for group, name in list(world.pg_names.items())}
    seconds = [time_out_s(groups.get(name)) for name in names]
    return max(seconds, default=0.0) if all(seconds) else 0.0
