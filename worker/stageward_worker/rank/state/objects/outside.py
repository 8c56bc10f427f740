"""Outside state, which lies in no layer: the workload object's attributes and the globals of the user's modules.

Those hold the data too, so they are not tracked whole: the rehearsal finds out which of their parts training changes.
Throughout, `source` is the user's workload object.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.contents import ABSENT, WHOLE, Attribute
from stageward_worker.rank.state.objects.paths import Path, follow
from stageward_worker.rank.state.objects.saved import Reach, Saved, SearchLimits, ids_of
from stageward_worker.rank.state.objects.user_code import is_user_module, user_modules

_LIMITS = SearchLimits(copied_bytes=16 << 20, most_objects=50_000)
"""These keep the search short, however much data the workload holds."""


class Outside(NamedTuple):
    """A piece of outside state: an attribute of the object at `path`, or else that whole object."""

    path: Path
    attribute: str | None

    @classmethod
    def of(cls, change: Change) -> "Outside":
        """Return the piece that has to be tracked to cover this change."""
        if change.key == WHOLE or isinstance(change.owner, dict):
            return cls(change.path, None)
        return cls(change.path, str(change.key))


def save_outside_state(source: object, skip: Iterable[object] = ()) -> Saved:
    """Save the outside state, without looking into the objects to `skip`."""
    return Saved(all_roots(source), ids_of(skip), _LIMITS)


@contextmanager
def restoring_outside_state(source: object) -> Iterator[None]:
    """Undo afterwards what the code within this changes in the outside state."""
    saved = save_outside_state(source)
    try:
        yield
    finally:
        saved.put_back(compare=True)


def may_read(reach: Reach, change: Change, source: object) -> bool:
    """Whether the code of objects with this reach can get at a change to the outside state."""
    return _may_read(reach, change.path[0], change.owner, source)


def outside_objects(source: object) -> Saved:
    """Return the objects of the outside state, with no copy of any tensor."""
    return Saved(all_roots(source), (), _LIMITS._replace(copied_bytes=-1))


def possible_readers(
    pieces: Iterable[Outside], reach_by_layer: Mapping[int, Reach], source: object
) -> Iterator[tuple[str, int]]:
    """Yield the name of each piece with the index of each layer that can get at it."""
    for piece, owner in _with_owners(pieces, source):
        for index, reach in reach_by_layer.items():
            if _may_read(reach, piece.path[0], owner, source):
                yield _root_name(piece).rstrip("."), index


def all_roots(source: object) -> dict[str, object]:
    """Return the roots from which all outside state is reached."""
    if _has_module_called_workload():  # Checkpoints have that module's globals under its name, and by the first path.
        return {**user_modules(), "self": source}
    return {"workload": source, **user_modules()}


def roots_of(pieces: Iterable[Outside], source: object) -> dict[str, object]:
    """Return a root for each of the pieces that exists in this process."""
    roots: dict[str, object] = {}
    for piece, owner in _with_owners(pieces, source):
        roots[_root_name(piece)] = Attribute(owner, piece.attribute) if piece.attribute else owner
    return roots


def _with_owners(pieces: Iterable[Outside], source: object) -> Iterator[tuple[Outside, object]]:
    for piece in pieces:
        owner = follow(all_roots(source), piece.path)
        if owner is not ABSENT:
            yield piece, owner


def _root_name(piece: Outside) -> str:
    """Checkpoints hold these names, with the dot that ends that of a whole object."""
    return ".".join([*piece.path, piece.attribute or ""])


def _may_read(reach: Reach, root: str, owner: object, source: object) -> bool:
    root_of_source = "self" if _has_module_called_workload() else "workload"
    is_global = root != root_of_source
    return is_global or source in reach or owner in reach


def _has_module_called_workload() -> bool:
    return "workload" in sys.modules and is_user_module("workload")
