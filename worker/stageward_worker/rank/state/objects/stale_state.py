"""Keeps a stage's layers from using outside state that only another stage's layers keep up to date."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CellType
from typing import Any, NamedTuple, cast

from torch import nn

from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.contents import ABSENT, WHOLE, contents_of, put
from stageward_worker.rank.state.objects.outside import all_roots
from stageward_worker.rank.state.objects.paths import Path, follow, step_to
from stageward_worker.rank.state.objects.stale_values import StaleValue, own_value, refuse_rejected_stand_in


class Written(NamedTuple):
    """Outside state that a layer changes: one key of the object at `path`, or with None that whole object."""

    path: Path
    key: str | int | None
    origin: str
    """Names the piece and its first writer for the user."""
    trusted: list[int]
    """The layers whose stages need no stand-in for it, such as those that write it."""

    @property
    def target(self) -> Path:
        return self.path if self.key is None else (*self.path, str(self.key))


def keys_changed_by(change: Change) -> list[str | int | None]:
    """Return the keys for the `Written` pieces that cover a change. Other keys could not be stored."""
    if change.key == WHOLE:
        return [None if item.key == WHOLE else cast(int, item.key) for item in change.itemized()]
    return [change.key] if type(change.key) is str or type(change.key) is int else []


class _Slot(NamedTuple):
    """Where a stand-in goes."""

    owner: Any
    key: Any
    piece: Written

    def get(self) -> Any:
        if isinstance(self.owner, list):
            return self.owner[self.key] if self.key < len(self.owner) else ABSENT
        if isinstance(self.owner, CellType):
            return self.owner.cell_contents
        contents = self.owner if isinstance(self.owner, dict) else contents_of(self.owner) or {}
        return contents.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, CellType):
            self.owner.cell_contents = value
        elif not isinstance(self.owner, list):
            put(self.owner, self.key, value)
        elif self.key < len(self.owner):
            self.owner[self.key] = value


class StaleState:
    """Within this, what is stale for some layers has stand-ins. No snapshot sees those."""

    def __init__(
        self, pieces: Collection[Written], layers: Mapping[int, nn.Module], source: object, beside: Iterable[int] = ()
    ) -> None:
        """More may be added to the `pieces` later. What the layers `beside` these keep up to date gets no stand-in."""
        self._pieces = pieces
        self._up_to_date = {*layers, *beside}
        self._layers = layers
        self._source = source
        self._tables: set[Path] = set()
        """Those in which these layers make their own entries. They are there to be listed, so they get no others."""
        self._find_slots()

    @property
    def targets(self) -> set[Path]:
        """What has a stand-in."""
        return {slot.piece.target for slot in self._slots}

    def __enter__(self) -> None:
        if len(self._pieces) > self._pieces_with_slots:
            self._find_slots()
        for slot in self._slots:
            slot.set(StaleValue(slot.piece.origin, own_value(slot.get())))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for slot in self._slots:
            value = slot.get()
            if isinstance(value, StaleValue):
                slot.set(own_value(value))
        if isinstance(error, TypeError):
            refuse_rejected_stand_in(error)

    def _find_slots(self) -> None:
        self._pieces_with_slots = len(self._pieces)
        self._slots: list[_Slot] = []
        if not self._pieces:
            return
        stale = [piece for piece in self._pieces if self._up_to_date.isdisjoint(piece.trusted)]
        roots = all_roots(self._source)
        modules = [module for layer in self._layers.values() for module in layer.modules()]
        own = [piece for piece in self._pieces if piece not in stale and piece.key is not None]
        own_slots = [slot for piece in own for slot in _slots_of(piece, roots, modules)]
        self._tables |= {slot.piece.path for slot in own_slots if _is_new_entry(slot)}
        slots = [slot for piece in stale for slot in _slots_of(piece, roots, modules)]
        self._slots = [slot for slot in slots if not (slot.piece.path in self._tables and _is_new_entry(slot))]


def current_values(pieces: Iterable[Written], source: object) -> Iterator[Change]:
    """Yield each piece that is one key of an object, as a change to the value that it has now."""
    roots = all_roots(source)
    for piece in pieces:
        slots = _slots_of(piece, roots, modules=()) if piece.key is not None else []
        for slot in slots:
            yield Change(piece.path, slot.owner, slot.key, slot.get(), slot.get())


def _is_new_entry(slot: _Slot) -> bool:
    return isinstance(slot.owner, dict) and slot.key not in slot.owner


def _slots_of(piece: Written, roots: Mapping[str, object], modules: Iterable[nn.Module]) -> list[_Slot]:
    """An object that changes in place is replaced where its path ends, and in the modules that have it."""
    owner = follow(roots, piece.path)
    if owner is ABSENT or (contents_of(owner) is None and not isinstance(owner, tuple)):
        return []
    if piece.key is not None or isinstance(owner, CellType):
        return [_Slot(owner, piece.key, piece)]
    holder = follow(roots, piece.path[:-1])
    keys = [key for key, value in (contents_of(holder) or {}).items() if value is owner]
    slots = [_Slot(holder, key, piece) for key in keys if step_to(key) == piece.path[-1]]
    for module in modules:
        slots += [_Slot(module, key, piece) for key, value in vars(module).items() if value is owner]
    return slots
