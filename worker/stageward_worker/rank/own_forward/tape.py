"""The results of a forward's calls so far, which a later stage reads in place of computing them.

The tape is JSON, with a line from each stage. An entry is a call's name and its result. A result is a number, a text,
None, or a list that starts with its kind. Tensors are numbered in the order in which they first appear.
"""

import json
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy
import torch

from stageward.errors import BadInput
from stageward.plans.costs import MAX_LAYERS
from stageward_worker.private_torch import is_in_autograd_function
from stageward_worker.rank.own_forward.calls import site, tensors_in
from stageward_worker.tensors.placeholders import Placeholder, users_line

_ATOMS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, type[Any]] = {"tuple": tuple, "list": list, "size": torch.Size}
_SEQUENCES |= {kind.__name__: kind for kind in torch.return_types.all_return_types}
_SEQUENCE_NAMES = {kind: name for name, kind in _SEQUENCES.items()}

Crossing = tuple[str, dict[int, torch.Tensor]]
"""What goes from one stage to the next: the tape, and by their numbers the tensors that are still needed."""


class Untapeable(BadInput):
    """A result that a later stage could not make again."""


@dataclass(slots=True)
class _Taped:
    """A tensor on the tape, which that does not keep alive."""

    number: int
    reference: weakref.ref[torch.Tensor]
    first_layer: int
    last_layer: int
    """The last that needs it."""
    is_of_function: bool
    """Whether it was made within an `autograd.Function` that the outer code applies."""


@dataclass(slots=True)
class Source:
    """The call that a result comes from."""

    name: str
    place: str
    layer: int
    arguments: tuple[Any, ...] = ()
    tensors_so_far: int = 0


class Tape:
    """One micro-batch's tape on one stage, which first reads all that it has got, and then writes."""

    def __init__(self, received: Crossing | None, last_uses: Mapping[str, int], device: torch.device) -> None:
        self._text, self._received = received or ("", {})
        self._last_uses = last_uses
        self._device = device
        self._unread = list(reversed(_entries_of(self._text)))
        self._written: list[Any] = []
        self._by_id: dict[int, _Taped] = {}
        self._count = 0
        self._read_tensors: list[torch.Tensor] = []

    def next_name(self) -> str | None:
        return self._unread[-1][0] if self._unread else None

    def read(self, source: Source) -> Any:
        if self.next_name() != source.name:
            raise _other_path(f"calls {source.name}")
        return self._decode(self._unread.pop()[1], source)

    def end_reading(self) -> None:
        if self._unread:
            raise _other_path(f"leaves out a call of {self.next_name()}")
        self._read_tensors.clear()

    def write(self, source: Source, result: Any) -> None:
        self._written.append([source.name, self._encode(result, source)])

    def has(self, tensor: torch.Tensor) -> bool:
        return self._taped(tensor) is not None

    def made_in(self, layer: int) -> list[torch.Tensor]:
        """Return the tensors of this layer that later ones need."""
        return [tensor for taped, tensor in self._alive() if taped.first_layer == layer < taped.last_layer]

    def crossing(self, layer: int, in_use: Any) -> Crossing:
        """Return what the stage after this layer needs. That includes the tensors in `in_use`.

        A function's result stays behind if it has a gradient, since each later stage applies that function again.
        """
        used_ids = set(map(id, tensors_in(in_use)))
        tensors = {}
        for taped, tensor in self._alive():
            is_applied_again = taped.is_of_function and tensor.requires_grad
            if (taped.last_layer > layer or id(tensor) in used_ids) and not is_applied_again:
                tensors[taped.number] = tensor.to(self._device)
        line = json.dumps(self._written, separators=(",", ":"))
        return f"{self._text}{line}\n", tensors

    def _alive(self) -> Iterator[tuple[_Taped, torch.Tensor]]:
        """Yield them by their numbers. The order of the ids depends on which addresses were used again."""
        for taped in sorted(self._by_id.values(), key=attrgetter("number")):
            tensor = taped.reference()
            if tensor is not None and not isinstance(tensor, Placeholder):
                yield taped, tensor

    def _encode(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, source)
        if kind in _SEQUENCE_NAMES:
            return [_SEQUENCE_NAMES[kind], *[self._encode(item, source) for item in value]]
        if isinstance(value, tuple) and _class_named(kind.__module__, kind.__name__) is kind and not _has_state(value):
            return ["named", kind.__module__, kind.__name__, self._encode(tuple(value), source)]
        if kind is dict:
            return ["dict", *[self._encode(item, source) for item in value.items()]]
        if isinstance(value, torch.dtype | torch.layout):
            return ["constant", _name_in_torch(value)]
        if kind is torch.device:
            return ["device", value.type]
        if kind is numpy.ndarray and value.dtype.kind in "biuf":
            return ["array", value.dtype.str, value.shape, value.ravel().tolist()]
        return _as_argument(value, source) or self._refuse(value, source)

    def _refuse(self, value: Any, source: Source) -> Any:
        raise Untapeable(
            f"workload: {source.name} has a {type(value).__name__}, which cannot cross between stages. Use tensors, "
            "numbers, text or None, in tuples, lists or dicts."
        )

    def _encode_tensor(self, tensor: torch.Tensor, source: Source) -> Any:
        taped = self._taped(tensor)
        if taped:
            self._note(tensor, source)
            return ["same", taped.number]
        argument = _as_argument(tensor, source)
        if argument:  # It is one of the model's own, such as a buffer that has been changed in place.
            source.tensors_so_far += 1
            return argument
        self._note(tensor, source)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return ["tensor", shape, _name_in_torch(tensor.dtype), tensor.device.type]

    def _decode(self, encoded: Any, source: Source) -> Any:
        if type(encoded) is not list:
            return encoded
        kind, *items = encoded
        match kind:
            case "tensor":
                return self._decode_tensor(source, *items)
            case "same":
                tensor = self._read_tensors[items[0]]
                self._note(tensor, source)
                return tensor
            case "argument":
                argument = source.arguments[items[0]]
                if isinstance(argument, torch.Tensor):
                    source.tensors_so_far += 1
                return argument
            case "named":
                module, name, values = items
                return tuple.__new__(_class_named(module, name), self._decode(values, source))
            case "constant":
                return getattr(torch, items[0])
            case "device":
                return self._device_of(items[0])
            case "array":
                dtype, shape, values = items
                return numpy.array(values, dtype).reshape(shape)
        decoded = [self._decode(item, source) for item in items]
        return dict(decoded) if kind == "dict" else _SEQUENCES[kind](decoded)

    def _decode_tensor(self, source: Source, shape: list[int], dtype: str, device_type: str) -> torch.Tensor:
        device = self._device_of(device_type)
        tensor = self._received.get(self._count)
        if tensor is None:
            maker = f"the autograd.Function at {users_line()}" if is_in_autograd_function() else source.name
            tensor = Placeholder(shape, getattr(torch, dtype), device, f"an earlier result of {maker}")
        elif device != self._device:
            tensor = tensor.to(device)
        self._read_tensors.append(tensor)
        self._note(tensor, source)
        return tensor

    def _device_of(self, device_type: str) -> torch.device:
        return self._device if device_type == self._device.type else torch.device(device_type)

    def _taped(self, tensor: torch.Tensor) -> _Taped | None:
        taped = self._by_id.get(id(tensor))
        return taped if taped and taped.reference() is tensor else None

    def _note(self, tensor: torch.Tensor, source: Source) -> None:
        """Number a tensor if it is new. One from a place that was not seen before training may be needed anywhere."""
        last_layer = self._last_uses.get(site(source.layer, source.place, source.tensors_so_far), MAX_LAYERS)
        source.tensors_so_far += 1
        taped = self._taped(tensor)
        if taped:
            taped.last_layer = max(taped.last_layer, last_layer)
        else:
            reference = weakref.ref(tensor)
            self._by_id[id(tensor)] = _Taped(
                self._count, reference, source.layer, last_layer, is_in_autograd_function()
            )
            self._count += 1


def with_notice(crossing: Crossing, attributes: Iterable[str]) -> Crossing:
    """Tell the later stages of the attributes that the parts so far have begun to change in themselves."""
    text, tensors = crossing
    return f"{json.dumps(sorted(attributes))}\n{text}", tensors


def without_notice(crossing: Crossing) -> tuple[Crossing, list[str]]:
    text, tensors = crossing
    notice, _, rest = text.partition("\n")
    return (rest, tensors), json.loads(notice)


def can_tape(result: Any, arguments: tuple[Any, ...]) -> bool:
    try:
        Tape(None, {}, torch.device("cpu")).write(Source("", "", 0, arguments), result)
    except Untapeable:
        return False
    return True


def _as_argument(value: Any, source: Source) -> list[Any] | None:
    for position, argument in enumerate(source.arguments):
        if argument is value:
            return ["argument", position]
    return None


def _class_named(module: str, name: str) -> Any:
    """Return a named tuple's class. Nothing is imported for it."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind if hasattr(kind, "_fields") else None


def _has_state(value: object) -> bool:
    return bool(getattr(value, "__dict__", None))


def _name_in_torch(constant: object) -> str:
    return str(constant).removeprefix("torch.")


@lru_cache(maxsize=64)
def _entries_of(text: str) -> list[Any]:
    return [entry for line in text.splitlines() for entry in json.loads(line)]


def _other_path(what: str) -> BadInput:
    return BadInput(
        f"workload: at {users_line()}, the model's forward {what}, unlike on an earlier stage for the same "
        "micro-batch. Between its blocks, it has to depend only on its inputs, its tensors and the global random "
        "generators. Move the code that decides this into a module."
    )
