"""The state that layers keep in plain Python, in their own attributes or in their surroundings.

The surroundings are the workload object and the globals of the user's modules. They hold the data too, so they are not
saved whole: the rehearsal finds out which of their parts training changes.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.private_torch import own_buffers
from stageward_worker.rank.state.objects import (
    ABSENT,
    COPIED_BYTES,
    WHOLE,
    Attribute,
    Change,
    Path,
    Saved,
    follow,
    users_modules,
)
from stageward_worker.rank.state.trackers import MayLose, Tracker

STATEFUL_BYTES, STATELESS_BYTES = 256 << 20, 64 << 10
"""How much of its plain tensors is copied for each step, if a layer was seen to change its attributes and if not."""
_MOST_ITEMS_AROUND = 50_000
"""Keeps a search of the surroundings short, however much data they hold."""


class Outside(NamedTuple):
    """A piece of state in the surroundings: an attribute of the object at `path`, or else that whole object."""

    path: Path
    attribute: str | None

    @classmethod
    def of(cls, change: Change) -> "Outside":
        return cls(change.path, None if change.key == WHOLE or isinstance(change.owner, dict) else str(change.key))


def surroundings(source: object) -> dict[str, object]:
    """Return the roots of the surroundings. `source` is the user's workload object."""
    return {"workload": source} | users_modules()


def save_surroundings(source: object, leave: Container[int] = (), copied_bytes: int = COPIED_BYTES) -> Saved:
    return Saved(surroundings(source), leave, copied_bytes=copied_bytes, most_items=_MOST_ITEMS_AROUND)


@contextmanager
def surroundings_put_back(source: object) -> Iterator[None]:
    saved = save_surroundings(source)
    try:
        yield
    finally:
        for change in list(saved.changes()):
            change.undo()


def outside_roots(source: object, pieces: Iterable[Outside]) -> dict[str, object]:
    roots: dict[str, Any] = {}
    for path, attribute in pieces:
        if (owner := follow(surroundings(source), path)) is not ABSENT:
            roots[".".join([*path, attribute or ""])] = Attribute(owner, attribute) if attribute else owner
    return roots


def track_layer(
    layer: nn.Module,
    source: object,
    outside: Iterable[Outside],
    device: torch.device,
    copied_bytes: int,
    may_lose: MayLose = lambda attribute: False,
) -> Tracker:
    """Track all of a layer's state but its parameters and buffers, which are parts of their own."""
    leave = [source, *layer.parameters(), *layer.buffers(), *map(own_buffers, layer.modules())]
    roots = {"layer": layer} | outside_roots(source, outside)
    return Tracker(roots, device, set(map(id, leave)), copied_bytes, may_lose=may_lose)
