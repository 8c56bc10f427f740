"""One change to one object, which can be undone and made again."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from stageward_worker.private_torch import BUFFERS
from stageward_worker.rank.state.objects.arrays import ARRAYS, copy_of
from stageward_worker.rank.state.objects.contents import ABSENT, WHOLE, is_same, put
from stageward_worker.rank.state.objects.paths import Path, readable, step_to

Location = tuple[str, ...]
"""Says what a change is about, in a form that can be stored and is the same in every process."""


class Change(NamedTuple):
    """One key of one object, its `owner`, has gone from an `old` value to a `new` one. `str` names it for the user."""

    path: Path
    owner: Any
    key: Hashable
    old: Any
    new: Any

    def __str__(self) -> str:
        return readable(self.target)

    @property
    def place(self) -> Hashable:
        """A value that is equal for all changes to the same key of the same object, within this process."""
        return id(self.owner), self.key

    @property
    def location(self) -> Location:
        return (*self.path, self.attribute)

    @property
    def target(self) -> Path:
        """The path to what has changed: to the value under the key, or to the whole object."""
        return self.path if self.key == WHOLE else self.location

    @property
    def attribute(self) -> str:
        """The last part of the name of what has changed. It does not depend on the root that it was reached from."""
        return self.path[-1] if self.key == WHOLE else step_to(self.key)

    @property
    def is_of_buffer(self) -> bool:
        """Whether it is a change to a module's registered buffer."""
        return BUFFERS in self.path

    @property
    def can_be_undone(self) -> bool:
        return not (self.old is ABSENT and isinstance(self.owner, ARRAYS))

    def with_value(self, new: Any) -> "Change":
        return self._replace(new=new)

    def itemized(self) -> list["Change"]:
        """Return a change for each item that has been set in a list of the same length, and any other as it is."""
        if not (isinstance(self.owner, list) and self.key == WHOLE and len(self.old) == len(self.new)):
            return [self]
        items = enumerate(zip(self.old, self.new, strict=True))
        return [self._replace(key=index, old=old, new=new) for index, (old, new) in items if not is_same(old, new)]

    def frozen(self) -> "Change":
        """Return a change that can be redone after it has been undone, even if it was made in place."""
        if self.new is self.owner and self.old is not ABSENT:
            return self.with_value(copy_of(self.new))
        return self

    def undo(self) -> None:
        """Put the old value back, unless it is that of a tensor which was too large to copy."""
        if self.can_be_undone:
            put(self.owner, self.key, self.old)

    def redo(self) -> None:
        put(self.owner, self.key, self.new)
