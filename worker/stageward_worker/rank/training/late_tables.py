"""Tells a table, such as a cache or a log, from outside state that changes in a few places."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import takewhile

from stageward_worker.rank.state.objects import Change, Path, is_within, outermost

_MOST_OCCASIONS = 8
_MOST_PARTS = 64
"""A global or an attribute that changes in more parts, or in new ones more often, is a table."""


class Pieces:
    """The pieces that one rank has seen change in training. A table is one piece, however many entries it gets."""

    def __init__(self, known_containers: Iterable[Path]) -> None:
        """The rehearsal has seen the `known_containers` change. One that gets a key which is no name is a table."""
        self._known_containers = set(known_containers)
        self._tables: set[Path] = set()
        self._parts: dict[Path, dict[Path, Hashable]] = defaultdict(dict)
        """For each global and each attribute of the workload: what has changed in it, and on what occasion first."""

    def add(self, change: Change, occasion: Hashable) -> bool:
        """Return whether it is of a new piece."""
        parts = self._parts[change.target[:2]]
        if change.target in parts or is_within(change.target, self._tables):
            return False
        if is_entry(change) and change.path in self._known_containers:
            self._tables.add(change.path)
        elif len(parts) >= _MOST_PARTS or len({occasion, *parts.values()}) > _MOST_OCCASIONS:
            self._tables.add(_common_start([change.target, *parts]))
        else:
            parts[change.target] = occasion
        return True

    def table_of(self, change: Change) -> Path | None:
        return outermost(change.target, self._tables)

    def piece_of(self, change: Change) -> Path:
        return self.table_of(change) or change.target

    def has_any_within(self, path: Path) -> bool:
        seen = [*self._known_containers, *self._tables, *self._parts[path[:2]]]
        return any(is_within(piece, {path}) for piece in seen)


def is_entry(change: Change) -> bool:
    """Whether it sets a key of a dictionary that is no name."""
    return isinstance(change.owner, dict) and not isinstance(change.key, str)


def _common_start(paths: Iterable[Path]) -> Path:
    alike = takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))
    return tuple(steps[0] for steps in alike)
