"""Pickles state in two halves: its tensors, which can be copied later, and all the rest, which is captured at once."""

import io
import pickle
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch


class SplitPickler(pickle.Pickler):
    """Each `dump` adds an object to `structure`, and the tensors in it that are new to `tensors`."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[Hashable, int] = {}

    @property
    def structure(self) -> bytes:
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        # Parameters and sparse tensors pickle themselves as plain tensors, which then come here.
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        identity = value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj()
        if identity not in self._numbers:  # A tied weight comes under each of its names.
            self._numbers[identity] = len(self.tensors)
            self.tensors.append(value.detach())
        return self._numbers[identity]


def unpickle_all(structure: bytes, tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Yield the objects that a `SplitPickler` dumped, in their order."""

    class Unpickler(pickle.Unpickler):
        """Puts each tensor back where `SplitPickler` left its number."""

        def persistent_load(self, number: int) -> torch.Tensor:
            return tensors[number]

    file = io.BytesIO(structure)
    unpickler = Unpickler(file)
    while file.tell() < len(structure):
        yield unpickler.load()
