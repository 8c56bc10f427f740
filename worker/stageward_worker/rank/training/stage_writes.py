"""What a stage's forward leaves in the outside state, in a form that another stage can be given."""

from collections import deque
from collections.abc import Collection, Iterator
from enum import StrEnum, auto
from typing import Any

from pydantic import BaseModel, Field

from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.objects import (
    ABSENT,
    ARRAYS,
    WHOLE,
    Change,
    Path,
    Pickles,
    Saved,
    StaleValue,
    are_equal,
    contents_of,
    copy_on_host,
    current_values,
    is_same,
    is_within,
    readable,
)
from stageward_worker.rank.training.late_changes import LateChanges


class WriteKind(StrEnum):
    """What a write has. Of a list or an array it is only the part that has changed, as the rest may be another's."""

    VALUE = auto()
    APPENDED_ITEMS = auto()
    CHANGED_ELEMENTS = auto()


class StageWrite(BaseModel):
    """One piece of outside state, as one stage's forward has left it."""

    rank: int
    number: int
    """Its place among that rank's writes."""
    stage: int
    path: Path
    type_of_owner: str
    """The path may lead to another kind of object on another rank."""
    target: Path
    kind: WriteKind
    has_identity: bool
    """Whether `is` can tell the value from a stand-in, as for None, a flag or a member of an enumeration."""
    is_new: bool
    """Whether this forward has set it, or another key of its object. A cache and its key have to go together."""
    size: int
    pickled: bytes = Field(b"", exclude=True, repr=False)
    """The key and the value, in `size` bytes. Only the ranks that ask for them are sent them."""

    def __str__(self) -> str:
        return readable(self.target)


class StageWrites:
    """Writes down the changes of this rank's stages, and makes those of the others."""

    def __init__(self, model: Model, changes: LateChanges) -> None:
        assert model.untracked
        assert model.common_objects
        self._model = model
        self._context = model.context
        self._untracked = model.untracked
        self._as_built = model.common_objects
        self._is_shared = changes.is_shared
        self._pickles = Pickles(model.common_objects, changes.modules, model.context.device)
        self._before: Saved | None = None
        self._large_before: list[Change] = []
        self.noted: list[StageWrite] = []

    def begin_forward(self, stage: int) -> None:
        self._before = self._untracked.save()
        changing = {piece.target for piece in self._context.findings.written} | self._untracked.followed
        large = [change for change in self._before.uncopied_arrays() if is_within(change.target, changing)]
        self._large_before = [change._replace(old=copy_on_host(change.owner)) for change in large]

    def end_forward(self, stage: int) -> None:
        made = list(filter(self._is_shared, self._take_changes()))
        for change in made:
            self._note(stage, change, is_new=True)
        targets = {change.target for change in made}
        beside_those = self._set_earlier_in({change.path for change in made})
        for change in self._kept_up_to_date_by(stage):
            is_new = change.target in beside_those
            if change.target not in targets and (is_new or self._has_identity(change)):
                self._note(stage, change, is_new=is_new)

    def change_for(self, write: StageWrite) -> Change | None:
        """Return what would make that write to this rank's state, if it has a place for it."""
        owner: Any = self._untracked.object_at(write.path)
        unpickled = self._pickles.read(write.pickled)
        if unpickled is None or type(owner).__name__ != write.type_of_owner:
            return None
        key, value = unpickled
        if isinstance(owner, ARRAYS):
            old = copy_on_host(owner)
        elif isinstance(owner, list) and key != WHOLE:
            if key >= len(owner):
                return None
            old = owner[key]
        else:
            old = (contents_of(owner) or {}).get(key, ABSENT)
        return Change(write.path, owner, key, old, _whole_of(write.kind, value, old))

    def _take_changes(self) -> list[Change]:
        assert self._before
        by_place = {change.place: change for change in self._untracked.writes_since(self._before)}
        for change in self._large_before:
            now = copy_on_host(change.owner)
            if not are_equal(now, change.old):
                by_place[change.place] = change.with_value(now)
        self._before = None
        self._large_before = []
        return list(by_place.values())

    def _set_earlier_in(self, objects: Collection[Path]) -> set[Path]:
        """Return the keys of those objects that no longer have the values that they were built with."""
        changes = self._as_built.writes() if objects else []
        return {change.target for change in changes if change.path in objects and change.new is not ABSENT}

    def _kept_up_to_date_by(self, stage: int) -> Iterator[Change]:
        layers = self._model.stages[stage].layers.keys()
        pieces = [piece for piece in self._context.findings.written if not layers.isdisjoint(piece.trusted)]
        return current_values(pieces, self._context.workload.source)

    def _has_identity(self, change: Change) -> bool:
        if change.key == WHOLE:
            return False
        return change.new is None or type(change.new) is bool or self._as_built.path_of(change.new) is not None

    def _note(self, stage: int, change: Change, *, is_new: bool) -> None:
        if not change.can_be_undone:  # Without its old values, nobody knows which part has changed.
            return
        kind, part = _part_that_has_changed(change)
        pickled = self._pickle(change.with_value(part), stage)
        if pickled is None:
            return
        write = StageWrite(
            rank=self._context.rank,
            number=len(self.noted),
            stage=stage,
            path=change.path,
            type_of_owner=type(change.owner).__name__,
            target=change.target,
            kind=kind,
            has_identity=self._has_identity(change),
            is_new=is_new,
            size=len(pickled),
            pickled=pickled,
        )
        self.noted.append(write)

    def _pickle(self, change: Change, stage: int) -> bytes | None:
        """A value such as a lambda goes as a stand-in. A handle does not go, as its library would take no stand-in."""
        pickled = self._pickles.write(change)
        if pickled or isinstance(change.owner, ARRAYS) or self._pickles.has_librarys_object(change.new):
            return pickled
        stand_in = StaleValue(f"{change}, which stage {stage} sets", ABSENT)
        return self._pickles.write(change.with_value((stand_in,) if change.key == WHOLE else stand_in))


def _part_that_has_changed(change: Change) -> tuple[WriteKind, object]:
    old = change.old
    if isinstance(change.owner, ARRAYS) and old.shape == change.new.shape:
        new = copy_on_host(change.new)
        has_changed = copy_on_host(old) != new
        return WriteKind.CHANGED_ELEMENTS, (has_changed, new[has_changed])
    if isinstance(change.owner, list | deque) and change.key == WHOLE and is_same(old, change.new[: len(old)]):
        return WriteKind.APPENDED_ITEMS, change.new[len(old) :]
    return WriteKind.VALUE, copy_on_host(change.new) if change.new is change.owner else change.new


def _whole_of(kind: WriteKind, part: Any, old: Any) -> Any:
    if kind is WriteKind.VALUE:
        return part
    if kind is WriteKind.APPENDED_ITEMS:
        return *old, *part
    has_changed, values = part
    new = copy_on_host(old)
    if (has_changed.shape, values.dtype) == (new.shape, new.dtype):
        new[has_changed] = values
    return new
