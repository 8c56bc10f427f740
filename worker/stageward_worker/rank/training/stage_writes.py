"""What a stage's forward leaves in the outside state, in a form that another stage can be given."""

import zlib
from collections import deque
from collections.abc import Collection, Iterator
from enum import IntEnum, StrEnum, auto
from typing import Any

import torch
from pydantic import BaseModel, Field

from stageward_worker.private_torch import version_of
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.objects import (
    ABSENT,
    ARRAYS,
    ATOMS,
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


class WriteTime(IntEnum):
    """When the value was set, from the longest ago."""

    PERHAPS_NEVER = auto()
    EARLIER = auto()
    """By an earlier forward, as in a calibration that has ended. Another stage may have set it too."""
    NOW = auto()
    """Or this forward has set another key of its object. A cache and its key have to go together."""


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
    is_new_table: bool
    """Whether the value was missing, and has parts that can be filled in."""
    time: WriteTime
    checksum: int
    size: int
    pickled: bytes = Field(b"", exclude=True, repr=False)
    """The key and the value, in `size` bytes. Only the ranks that ask for them are sent them."""

    def __str__(self) -> str:
        return readable(self.target)


class StageWrites:
    """Writes down the changes of this rank's stages, and makes those of the others."""

    def __init__(self, model: Model, changes: LateChanges) -> None:
        assert model.late
        assert model.common_objects
        self._model = model
        self._context = model.context
        self._late = model.late
        self._untracked = model.late.untracked
        self._as_built = model.common_objects
        self._changes = changes
        self._pickles = Pickles(model.common_objects, changes.modules, model.context.device)
        self._before: Saved | None = None
        self._large_before: list[Change] = []
        self.noted: list[StageWrite] = []

    def before_data(self, stage: int) -> None:
        """What `microbatch` changes is no write of a stage's."""

    def begin_forward(self, stage: int) -> None:
        self._before = self._untracked.save()
        changing = {piece.target for piece in self._context.findings.written} | self._untracked.followed
        large = [change for change in self._before.uncopied_arrays() if is_within(change.target, changing)]
        self._large_before = [change._replace(old=copy_on_host(change.owner)) for change in large]

    def end_forward(self, stage: int) -> None:
        made = list(filter(self._changes.is_shared, self._take_changes()))
        beside_those = self._set_earlier_beside(made)
        up_to_date = list(self._kept_up_to_date_by(stage))
        by_time = [
            (WriteTime.NOW, made),
            (WriteTime.NOW, [change for change in up_to_date if change.target in beside_those]),
            (WriteTime.EARLIER, self._unguarded_changes(stage)),
            (WriteTime.PERHAPS_NEVER, list(filter(self._has_identity, up_to_date))),
        ]
        targets: set[Path] = set()
        for time, changes in by_time:
            for change in changes:
                if change.target not in targets:
                    self._note(stage, change, time)
            targets.update(change.target for change in changes)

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

    def _set_earlier_beside(self, made: Collection[Change]) -> set[Path]:
        """Return the keys of those objects that no longer have the values that they were built with.

        A table in which the forward has changed something is left out, as the rest of it may be another stage's.
        """
        objects = {change.path for change in made}
        tables = {path[:length] for path in objects for length in range(1, len(path) + 1)}
        changes = self._as_built.writes() if objects else []
        return {change.target for change in changes if change.path in objects and change.new is not ABSENT} - tables

    def _kept_up_to_date_by(self, stage: int) -> Iterator[Change]:
        layers = self._model.stages[stage].layers.keys()
        pieces = [piece for piece in self._context.findings.written if not layers.isdisjoint(piece.trusted)]
        return current_values(pieces, self._context.workload.source)

    def _unguarded_changes(self, stage: int) -> list[Change]:
        """Return how this stage's state differs from what was built, where others may have no stand-in for it.

        That is so if they change it too, and for a table's entry.
        """
        layers = self._model.stages[stage].layers.keys()
        written = self._context.findings.written
        stale = {piece.target for piece in written if layers.isdisjoint(piece.trusted)}
        own = {piece.target for piece in written if layers >= set(piece.trusted)}
        targets = {piece.target for piece in written} | self._untracked.followed
        changes = [item for change in self._late.since_built(targets - stale) for item in change.itemized()]
        return [
            change
            for change in changes
            if (change.old is ABSENT or change.target not in own)
            and (change.key == WHOLE or _is_as_made(change.new))
            and self._changes.is_shared(change)
            and not (is_within(change.target, stale) or self._changes.is_made_by_data(change))
        ]

    def _has_identity(self, change: Change) -> bool:
        if change.key == WHOLE:
            return False
        return change.new is None or type(change.new) is bool or self._as_built.path_of(change.new) is not None

    def _note(self, stage: int, change: Change, time: WriteTime) -> None:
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
            is_new_table=(change.old is None or change.old is ABSENT) and not _is_as_made(change.new),
            time=time,
            checksum=zlib.crc32(pickled),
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


def _is_as_made(value: object) -> bool:
    """A table that each stage has made for itself and then filled in has parts that are not the giver's."""
    if isinstance(value, torch.Tensor):
        return value.is_inference() or version_of(value) == 0
    return all(map(_is_as_made, value)) if isinstance(value, tuple) else isinstance(value, ATOMS)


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
