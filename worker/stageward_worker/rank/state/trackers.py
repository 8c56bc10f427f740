"""Carries the state of Python objects to another process, as their changes since they were built.

The other process builds the same objects, so a change names its object by path. Much of what objects refer to could not
be pickled, such as a lambda or an open file, and need not be as long as it was there from the start.
"""

import io
import pickle
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch

from stageward.spec.checks import Check
from stageward_worker.rank.state.objects import ABSENT, ATOMS, Change, Path, Saved

Packed = tuple[Path, bytes, list[torch.Tensor]]
"""One change: its object's path, its key and new value as a pickle, and the tensors in that value."""

_ABSENT, _BORN, _ID, _ON_HOST, _ON_DEVICE = "absent", "born", "id", "host", "device"
_NOT_PICKLED = "not pickled"

NOT_PICKLED: Any = object()
"""The value of an unpacked change whose real value could not be pickled. The change's key is then its `attribute`."""
MayLose = Callable[[str], bool]
"""Says, of a change's `attribute`, whether training may go on without it."""


class UnknownObject(LookupError):
    """A change is about an object that this process has not built."""


class Tracker:
    """Knows some objects as they were built, and packs and unpacks what has changed in them since."""

    def __init__(
        self,
        roots: Mapping[str, object],
        device: torch.device,
        leave: Container[int],
        copied_bytes: float,
        names: Mapping[int, str] | None = None,
        may_lose: MayLose = lambda attribute: False,
    ) -> None:
        """The arguments other than `device` and `may_lose` are those of `Saved`."""
        self._device, self._names = device, names or {}
        self._may_lose = may_lose
        self.birth = self._latest = Saved(roots, leave, names, copied_bytes)

    def save(self) -> Saved:
        """Return the objects' contents as they are now, to put back within this process."""
        self._latest = self._latest.renewed()
        return self._latest

    def pack(self, changes: Iterable[Change]) -> list[Packed]:
        """The tensors are not copied. A change that cannot be pickled leaves a mark, at which `apply` refuses."""
        all_packed = []
        for change in changes:
            packed = self._pack(change)
            if not (packed or self._may_lose(change.attribute)):
                packed = self._pack(change._replace(key=change.attribute, new=NOT_PICKLED))
            if packed:
                all_packed.append(packed)
        return all_packed

    def unpicklable(self, changes: Iterable[Change]) -> list[Change]:
        return [change for change in changes if not self._pack(change)]

    def unpack(self, packed: Packed) -> Change:
        path, pickled, tensors = packed
        unpickler = _Unpickler(pickled, lambda reference: self._resolve(reference, tensors))
        key, value = unpickler.load()
        return Change(path, self._born(path), key, ABSENT, value)

    def restore(self, packed: Iterable[Packed]) -> None:
        self.birth.put_back()
        self.apply(packed)

    def apply(self, packed: Iterable[Packed]) -> None:
        for change in [self.unpack(each) for each in packed]:
            if change.new is not NOT_PICKLED:
                change.redo()
            elif not self._may_lose(str(change.key)):
                raise Check.STATE.refusal(
                    f"workload: {change} could not be pickled when the state was saved, so training cannot go on from "
                    "there as it would have. Keep it in tensors, numbers, containers and classes that a module defines."
                )

    def _pack(self, change: Change) -> Packed | None:
        tensors: list[torch.Tensor] = []

        def refer(value: Any) -> object:
            if value is ABSENT:
                return _ABSENT, None
            if value is NOT_PICKLED:
                return _NOT_PICKLED, None
            if type(value) is int and value in self._names:  # Some optimizers keep their state by `id(parameter)`.
                return _ID, self.birth.paths[value]
            if not isinstance(value, ATOMS) and id(value) in self.birth.paths:
                return _BORN, self.birth.paths[id(value)]
            if type(value) is torch.Tensor:
                tensors.append(value.detach())
                return _ON_DEVICE if value.device == self._device else _ON_HOST, len(tensors) - 1
            return None

        value = change.new
        if value is change.owner:  # It has changed in place, so it is its elements that have to go.
            value = value.detach() if isinstance(value, torch.Tensor) else value.copy()
        try:
            return change.path, _Pickler(refer).dumps((change.key, value)), tensors
        except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
            return None

    def _resolve(self, reference: tuple[str, Any], tensors: list[torch.Tensor]) -> Any:
        kind, which = reference
        if kind in (_ON_HOST, _ON_DEVICE):
            return tensors[which].to(self._device if kind == _ON_DEVICE else "cpu", copy=True)
        if kind in (_ABSENT, _NOT_PICKLED):
            return ABSENT if kind == _ABSENT else NOT_PICKLED
        return id(self._born(which)) if kind == _ID else self._born(which)

    def _born(self, path: Path) -> Any:
        if path not in self.birth.objects:
            raise UnknownObject(".".join(path))
        return self.birth.objects[path]


class _Pickler(pickle.Pickler):
    """Writes what `refer` returns in place of an object, unless that is None."""

    def __init__(self, refer: Callable[[Any], object]) -> None:
        self._file, self._refer = io.BytesIO(), refer
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> object:
        return self._refer(value)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Reads what `_Pickler` wrote, and turns each reference into an object."""

    def __init__(self, pickled: bytes, resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)
