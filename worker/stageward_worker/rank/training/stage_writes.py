"""What a stage's forward leaves in the outside state, in a form that another stage can be given."""

from collections.abc import Callable, Collection, Iterator
from enum import StrEnum, auto

import torch
from pydantic import BaseModel

from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.state.objects import (
    ABSENT,
    WHOLE,
    Change,
    Path,
    Saved,
    as_letter,
    current_values,
    from_letter,
    is_same,
    readable,
)

MOST_BYTES = 32 << 20
"""For all that one rank writes down."""


class WriteKind(StrEnum):
    """What a letter has. Of a list or a tensor it is only the part that has changed, as the rest may be another's."""

    VALUE = auto()
    APPENDED_ITEMS = auto()
    CHANGED_ELEMENTS = auto()


class StageWrite(BaseModel):
    """One piece of outside state, as one stage's forward has left it."""

    stage: int
    path: Path
    type_of_owner: str
    """The path may lead to another kind of object on another rank."""
    target: Path
    kind: WriteKind
    letter: str
    has_identity: bool
    """Whether `is` can tell the value from a stand-in, as for None, a flag or a member of an enumeration."""
    is_new: bool
    """Whether this forward has set it, or another key of its object. A cache and its key have to go together."""

    def __str__(self) -> str:
        return readable(self.target)


class StageWrites:
    """Writes down the changes of this rank's stages, and makes those of the others."""

    def __init__(self, model: Model, is_shared: Callable[[Change], bool]) -> None:
        assert model.untracked
        assert model.common_objects
        self._model = model
        self._untracked = model.untracked
        self._as_built = model.common_objects
        self._is_shared = is_shared
        self._before: Saved | None = None
        self._bytes_left = MOST_BYTES
        self.noted: list[StageWrite] = []

    def clear(self) -> None:
        self._bytes_left = MOST_BYTES
        self.noted = []

    def begin_forward(self) -> None:
        self._before = self._untracked.save()

    def end_forward(self, stage: int) -> None:
        assert self._before
        made = list(filter(self._is_shared, self._untracked.writes_since(self._before)))
        self._before = None
        for change in made:
            self._note(stage, change, is_new=True)
        targets = {change.target for change in made}
        beside_those = self._set_earlier_in({change.path for change in made})
        for change in self._kept_up_to_date_by(stage):
            is_new = change.target in beside_those
            if change.target not in targets and (is_new or self._has_identity(change)):
                self._note(stage, change, is_new=is_new)

    def make(self, write: StageWrite) -> None:
        owner = self._untracked.object_at(write.path)
        change = from_letter(write.letter, write.path, self._as_built, self._model.context.device)
        if change is None or type(owner).__name__ != write.type_of_owner:
            return
        if isinstance(owner, list) and isinstance(change.key, int) and change.key >= len(owner):
            return
        change = change._replace(owner=owner)
        if write.kind is WriteKind.APPENDED_ITEMS:
            change = change.with_value((*change.owner, *change.new))
        elif write.kind is WriteKind.CHANGED_ELEMENTS:
            has_changed, values = change.new
            if values.shape == change.owner.shape:
                values = torch.where(has_changed, values, change.owner.detach().to(values.device))
            change = change.with_value(values)
        change.redo()

    def _set_earlier_in(self, objects: Collection[Path]) -> set[Path]:
        """Return the keys of those objects that no longer have the values that they were built with."""
        changes = self._as_built.writes() if objects else []
        return {change.target for change in changes if change.path in objects and change.new is not ABSENT}

    def _kept_up_to_date_by(self, stage: int) -> Iterator[Change]:
        context = self._model.context
        layers = self._model.stages[stage].layers.keys()
        pieces = [piece for piece in context.findings.written if not layers.isdisjoint(piece.trusted)]
        return current_values(pieces, context.workload.source)

    def _has_identity(self, change: Change) -> bool:
        if change.key == WHOLE:
            return False
        return change.new is None or type(change.new) is bool or self._as_built.path_of(change.new) is not None

    def _note(self, stage: int, change: Change, *, is_new: bool) -> None:
        if not change.can_be_undone:  # Without its old values, nobody knows which part has changed.
            return
        kind, value = _part_that_has_changed(change)
        letter = as_letter(change.with_value(value), self._as_built, self._bytes_left)
        if letter is None:
            return
        self._bytes_left -= len(letter)
        write = StageWrite(
            stage=stage,
            path=change.path,
            type_of_owner=type(change.owner).__name__,
            target=change.target,
            kind=kind,
            letter=letter,
            has_identity=self._has_identity(change),
            is_new=is_new,
        )
        self.noted.append(write)


def _part_that_has_changed(change: Change) -> tuple[WriteKind, object]:
    if isinstance(change.owner, torch.Tensor) and change.old.shape == change.new.shape:
        return WriteKind.CHANGED_ELEMENTS, (change.old.to(change.new.device) != change.new, change.new)
    if isinstance(change.owner, list) and change.key == WHOLE and is_same(change.old, change.new[: len(change.old)]):
        return WriteKind.APPENDED_ITEMS, change.new[len(change.old) :]
    return WriteKind.VALUE, change.new
