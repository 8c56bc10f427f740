"""Packs the values that cross a stage boundary into one buffer.

Packing costs a copy. In return a transfer is one message whatever it holds, and a send never reads memory
that compute could free or change.

Torch's pytree could take values apart too. But it needs about twice as long for each message, and its text form, which
has to reach the receiver, turns a `torch.Size` into a tuple and cannot hold a tuple as a dictionary's key.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from stageward.errors import BadInput
from stageward_worker.private_torch import raw_parts, users_of_memory

PREFIX_BYTES = 64
"""Zeros at the head of each message, for its channel's use. Tensors are aligned to the same size."""

_CONTAINERS: dict[str, type[Any]] = {"tuple": tuple, "list": list, "size": torch.Size}
_CONTAINER_NAMES = {kind: name for name, kind in _CONTAINERS.items()}


class Uncrossable(BadInput):
    """A value that cannot travel between stages."""


class TensorSpec(NamedTuple):
    """What a receiver has to know to rebuild one tensor from a message's bytes."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int] | None
    """None if the tensor is contiguous."""
    requires_grad: bool
    aliased: bool
    """Whether it shared memory with another tensor of its message before it was packed."""
    offset: int
    """Where its data starts in the message, in bytes."""


class MessageLayout:
    """The structure, shapes and types of a message, which a receiver needs before the data.

    `text` is the JSON form in which a channel announces it.
    """

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.structure, tensors = json.loads(text)
        self.slots: list[TensorSpec] = []
        self.nbytes = PREFIX_BYTES
        for name, shape, strides, requires_grad, aliased in tensors:
            dtype = getattr(torch, name.removeprefix("torch."))
            self.slots.append(TensorSpec(dtype, shape, strides, requires_grad, aliased, self.nbytes))
            self.nbytes += _aligned(prod(shape) * dtype.itemsize)


def _aligned(size_bytes: int) -> int:
    """Round a size up to a multiple of `PREFIX_BYTES`."""
    return (size_bytes + PREFIX_BYTES - 1) // PREFIX_BYTES * PREFIX_BYTES


@lru_cache(maxsize=1024)
def layout_from_text(text: bytes) -> MessageLayout:
    """Return the layout with this text. The cache makes equal layouts one object, so that `is` can compare them."""
    return MessageLayout(text)


@lru_cache(maxsize=1024)
def _layout(structure: object, tensors: object) -> MessageLayout:
    return layout_from_text(json.dumps([structure, tensors], default=str).encode())


EMPTY = _layout(("tuple",), ())


class Message(NamedTuple):
    """Values taken apart for packing: their tensors, and a layout that holds all the rest."""

    layout: MessageLayout
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, values: tuple[Any, ...], device: torch.device) -> "Message":
        tensors: list[torch.Tensor] = []
        structure = _take_apart(values, tensors)
        for tensor in tensors:
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
                raise Uncrossable("a sparse, quantized or nested tensor")
            if tensor.device != device:
                raise Uncrossable(f"a tensor on {tensor.device}, while the rank is on {device}")
        descriptions = tuple(
            (tensor.dtype, tensor.shape, _strides(tensor), tensor.requires_grad, _aliased(index, tensors))
            for index, tensor in enumerate(tensors)
        )
        return cls(_layout(structure, descriptions), tensors)


def _take_apart(value: Any, tensors: list[torch.Tensor]) -> object:
    """Append the value's tensors to `tensors`, and return its structure, in which None marks each tensor's place."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return None
    if type(value) in _CONTAINER_NAMES:
        return (_CONTAINER_NAMES[type(value)], *[_take_apart(item, tensors) for item in value])
    if type(value) is dict:
        return ("dict", *[_take_apart(item, tensors) for item in value.items()])
    if value is None or type(value) in (bool, int, float, str):
        return json.dumps(value)
    raise Uncrossable(f"a {type(value).__name__}")


def put_together(structure: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """Rebuild the values that a layout's `structure` describes, drawing their tensors from `tensors` in order."""
    if structure is None:
        return next(tensors)
    if isinstance(structure, str):
        return json.loads(structure)
    items = [put_together(item, tensors) for item in structure[1:]]
    return dict(items) if structure[0] == "dict" else _CONTAINERS[structure[0]](items)


def _strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the strides that the receiver's copy is to have, or None for a contiguous tensor.

    A permuted tensor stays permuted, because the next layer's `view` and its choice of kernel depend on that.
    """
    if tensor.is_contiguous():
        return None
    return torch.empty_like(tensor, device="meta").stride()


def _aliased(index: int, tensors: list[torch.Tensor]) -> bool:
    """Whether the tensor at `index` shares memory with any of the others."""
    if len(tensors) == 1:
        return False
    others = tensors[:index] + tensors[index + 1 :]
    return any(shares_memory(tensors[index], other) for other in others)


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether some byte belongs to both. Views of one storage need not share any, as the tensors of a message show."""
    if one.layout != torch.strided:
        return any(shares_memory(part, other) for part in raw_parts(one))
    address = one.untyped_storage().data_ptr()
    if address != other.untyped_storage().data_ptr() or address == 0:
        return False
    return numpy.shares_memory(_footprint(one), _footprint(other))


def _footprint(tensor: torch.Tensor) -> numpy.ndarray[Any, Any]:
    """Return an array that covers the tensor's addresses. They may be a GPU's, so its elements must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


class Buffer:
    """Memory for one message at a time. It grows to the largest that it has held."""

    def __init__(self, device: torch.device, outgrown: list[torch.Tensor], share: tuple[int, int] = (0, 1)) -> None:
        """`outgrown` collects the memory that the buffer grows out of, for the caller to free after a drain.

        `share` is `(index, count)`, for partial sends: the tensors' bytes are cut into `count` slices, and only slice
        `index` travels. A message whose size `count` does not divide goes whole.
        """
        self._memory = torch.zeros(PREFIX_BYTES, dtype=torch.uint8, device=device)
        self._outgrown = outgrown
        self._share = share
        self.layout = EMPTY
        self.frame = self._memory
        """The bytes that travel."""
        self.to_gather: torch.Tensor | None = None
        """If only a slice travels: all the tensors' bytes, which the receivers complete by an all-gather."""
        self.views: list[torch.Tensor] = []
        """The message's tensors, as views of the buffer's memory."""
        self._own_users = users_of_memory(self._memory)
        self._is_kept = False

    def fit(self, layout: MessageLayout) -> None:
        """Make `frame` and `views` ready for the next message.

        It gets new memory if the old is too small, or if the workload has kept a view of the last message.
        """
        if layout.nbytes > len(self._memory) or self._is_kept:
            self._outgrown.append(self._memory)  # Queued kernels may use it until the streams have drained.
            self._memory = self._memory.new_zeros(layout.nbytes)
            self._is_kept = False
        elif layout is self.layout:
            return
        self._lay_out(layout)
        self._own_users = users_of_memory(self._memory)

    def release(self) -> None:
        """Call it when the message's last op has been issued. No receive waits for a later op that reads a view."""
        self._is_kept = users_of_memory(self._memory) > self._own_users

    def pack(self, message: Message) -> None:
        self.fit(message.layout)
        for view, tensor in zip(self.views, message.tensors, strict=True):
            view.copy_(tensor.detach())
        if self.to_gather is not None:
            self.frame[:PREFIX_BYTES].zero_()

    def _lay_out(self, layout: MessageLayout) -> None:
        self.views = [self._view_of(slot) for slot in layout.slots]
        self.layout = layout
        self.frame = self._memory[: layout.nbytes]
        self.to_gather = None
        index, count = self._share
        slice_bytes, remainder = divmod(layout.nbytes - PREFIX_BYTES, count)
        if count > 1 and slice_bytes and not remainder:
            self.to_gather = self.frame[PREFIX_BYTES:]
            # The bytes before the slice serve as its prefix. They are another rank's to send.
            start = index * slice_bytes
            self.frame = self.frame[start : start + PREFIX_BYTES + slice_bytes]

    def _view_of(self, slot: TensorSpec) -> torch.Tensor:
        # `set_` gives each tensor a version counter of its own, which views of one base would share.
        view = self._memory.new_empty(0, dtype=slot.dtype)
        first_element = slot.offset // slot.dtype.itemsize
        return view.set_(self._memory.untyped_storage(), first_element, slot.shape, slot.strides or ())
