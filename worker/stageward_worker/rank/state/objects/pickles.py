"""Writes any change to the outside state as bytes. Reading them runs code, so they have to come with a signature."""

import copy
import io
import pickle
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from stageward_worker.rank.state.objects.arrays import copy_on_host
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.packing import ChangePickler, ChangeUnpickler
from stageward_worker.rank.state.objects.saved import Saved, SearchLimits, ids_of, is_opaque

_MODULE_OF_MODEL = "module"


class Pickles:
    """One rank's way to write and read them. No weights go along.

    In place of one of the model's modules, as among the keys of a log, the reader gets a twin of one of its own.
    """

    def __init__(self, common: Saved, modules: Collection[nn.Module], device: torch.device) -> None:
        """The `common` objects, which every rank has, are written as their paths. `modules` are all of the model's."""
        self.common = common
        self.device = device
        self.modules_by_class = {type(module).__qualname__: module for module in modules}
        self.ids_of_model = ids_of(part for module in modules for part in (module, *module.parameters(recurse=False)))

    def write(self, change: Change) -> bytes | None:
        """Return None if it cannot be pickled."""
        pickled = io.BytesIO()
        pickler = _Pickler(pickled, self)
        try:
            pickler.dump((change.key, change.new))
        except Exception:  # The value's own class may raise anything.
            return None
        file = io.BytesIO()
        torch.save((pickled.getvalue(), list(map(copy_on_host, pickler.tensors))), file, pickle_protocol=5)
        return file.getvalue()

    def read(self, data: bytes) -> tuple[Any, Any] | None:
        """Return the change's key and its new value, or None if this process cannot make them."""
        pickled, tensors = torch.load(io.BytesIO(data), weights_only=False)
        try:
            key, value = _Unpickler(pickled, tensors, self).load()
        except Exception:
            return None
        return key, value

    def has_librarys_object(self, value: object) -> bool:
        """Whether something that no search looks into, such as a file or a GPU's event, is among its own parts."""
        parts = Saved({"value": value}, self.common.path_by_id, SearchLimits(copied_bytes=-1))
        return any(is_opaque(part) for part in parts.objects() if part not in self.common.reach)


class _Pickler(ChangePickler):
    """Writes a module of the model as the name of its class."""

    def __init__(self, file: io.BytesIO, pickles: Pickles) -> None:
        super().__init__(file, pickles.common, (), pickles.device)
        self._ids_of_model = pickles.ids_of_model

    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        reference = super().persistent_id(value)
        if reference or id(value) not in self._ids_of_model:
            return reference
        if isinstance(value, nn.Parameter):
            raise pickle.PicklingError("a parameter stays on its rank")
        return _MODULE_OF_MODEL, type(value).__qualname__


class _Unpickler(ChangeUnpickler):
    """Reads what `_Pickler` wrote."""

    def __init__(self, pickled: bytes, tensors: list[torch.Tensor], pickles: Pickles) -> None:
        super().__init__(pickled, tensors, pickles.common, pickles.device)
        self._modules_by_class = pickles.modules_by_class

    def persistent_load(self, reference: tuple[str, Any]) -> Any:
        kind, which = reference
        if kind == _MODULE_OF_MODEL:
            return copy.copy(self._modules_by_class[which])
        return super().persistent_load(reference)
