"""Pickles a change for another process, which has built the same objects.

An object that was there from the start is written as its path. So much that could not be pickled, such as a lambda or
an open file, need not be. Checkpoints hold packed changes, so their form must stay readable.
"""

import io
import pickle
from collections.abc import Container
from typing import Any

import torch

from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.contents import ABSENT, ATOMS
from stageward_worker.rank.state.objects.paths import Path
from stageward_worker.rank.state.objects.saved import Saved

Packed = tuple[Path, bytes, list[torch.Tensor]]
"""One change: its object's path, its key and new value as a pickle, and the tensors in that value.

It is a plain tuple so that checkpoints name no class of Stageward's.
"""

NOT_PICKLED: Any = object()
"""The value of an unpacked change whose real value could not be pickled. The change's key is then its `attribute`."""

# The kinds of reference that a pickle holds in an object's place.
_ABSENT = "absent"
_NOT_PICKLED = "not pickled"
_INITIAL_OBJECT = "born"
_ID_OF_INITIAL_OBJECT = "id"
_HOST_TENSOR = "host"
_DEVICE_TENSOR = "device"

_MOVED_MODULES = {
    # A deep copy of a large `nn.Linear` has one of this module's functions in its `forward`.
    "stageward_worker.rank.products.modules": "stageward_worker.rank.speed.in_place_gradients.modules",
    "stageward_worker.rank.state.torchscript": "stageward_worker.rank.state.objects.torchscript",
}
"""The modules that older checkpoints may name, each with its present name."""


class UnknownObject(LookupError):
    """A change is about an object that this process has not built."""


def pack(change: Change, initial: Saved, named_ids: Container[int], device: torch.device) -> Packed | None:
    """Return None if the change cannot be pickled. Its tensors are not copied.

    `initial` has the objects as they were built. A number among the `named_ids` is taken for the id of one of them.
    """
    value = change.new
    if value is change.owner:  # It has changed in place, so it is its elements that have to go.
        value = value.detach() if isinstance(value, torch.Tensor) else value.copy()
    file = io.BytesIO()
    pickler = ChangePickler(file, initial, named_ids, device)
    try:
        pickler.dump((change.key, value))
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
        return None
    return change.path, file.getvalue(), pickler.tensors


def unpack(packed: Packed, initial: Saved, device: torch.device) -> Change:
    path, pickled, tensors = packed
    key, value = ChangeUnpickler(pickled, tensors, initial, device).load()
    return Change(path, _object_at(path, initial), key, ABSENT, value)


def size_of(packed: Packed) -> int:
    _, pickled, tensors = packed
    return len(pickled) + sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _object_at(path: Path, initial: Saved) -> Any:
    if path not in initial.by_path:
        raise UnknownObject(".".join(path))
    return initial.by_path[path]


class ChangePickler(pickle.Pickler):
    """Writes references in place of the initial objects and of tensors, and collects those tensors."""

    def __init__(self, file: io.BytesIO, initial: Saved, named_ids: Container[int], device: torch.device) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._path_by_id = initial.path_by_id
        self._named_ids = named_ids
        self._device = device
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        if value is ABSENT:
            return _ABSENT, None
        if value is NOT_PICKLED:
            return _NOT_PICKLED, None
        if type(value) is int and value in self._named_ids:  # Some optimizers keep their state by `id(parameter)`.
            return _ID_OF_INITIAL_OBJECT, self._path_by_id[value]
        if not isinstance(value, ATOMS) and id(value) in self._path_by_id:
            return _INITIAL_OBJECT, self._path_by_id[id(value)]
        if type(value) is torch.Tensor:
            kind = _DEVICE_TENSOR if value.device == self._device else _HOST_TENSOR
            self.tensors.append(value.detach())
            return kind, len(self.tensors) - 1
        return None


class ChangeUnpickler(pickle.Unpickler):
    """Reads what `ChangePickler` wrote, and turns each reference into an object of this process."""

    def __init__(self, pickled: bytes, tensors: list[torch.Tensor], initial: Saved, device: torch.device) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors
        self._initial = initial
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), name)

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        kind, which = reference
        if kind == _ABSENT:
            return ABSENT
        if kind == _NOT_PICKLED:
            return NOT_PICKLED
        if kind == _HOST_TENSOR:
            return self._tensors[which].to("cpu", copy=True)
        if kind == _DEVICE_TENSOR:
            return self._tensors[which].to(self._device, copy=True)
        value = _object_at(which, self._initial)
        return id(value) if kind == _ID_OF_INITIAL_OBJECT else value
