"""The memory files that hold one rank's last two snapshots."""

import ctypes
import os
import struct
import weakref
from collections.abc import Sequence
from typing import NamedTuple

_INDEX = struct.Struct("4Q")
_MFD_CLOEXEC = 1


class Taken(NamedTuple):
    """Which snapshot a slot holds: its step, and the attempt in which that step was committed."""

    step: int
    attempt: int


EMPTY = Taken(0, 0)


class Slots:
    """Two slots, and an index that says which snapshot each holds. A slot counts as empty while it is being written."""

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """Take over the descriptors of an index and two slots, or else make new ones."""
        self.descriptors = list(descriptors) or [memory_file() for _ in range(3)]
        self._index, *self.files = self.descriptors
        for descriptor in self.descriptors:
            weakref.finalize(self, os.close, descriptor)

    def held(self) -> list[Taken]:
        numbers = _INDEX.unpack(os.pread(self._index, _INDEX.size, 0).ljust(_INDEX.size, b"\0"))
        return [Taken(*numbers[:2]), Taken(*numbers[2:])]

    def mark(self, slot: int, taken: Taken) -> None:
        os.pwrite(self._index, struct.pack("2Q", *taken), slot * _INDEX.size // 2)

    def discard(self) -> None:
        """Give the memory back now. Other objects and dying processes may keep the files open for a long time."""
        for descriptor in self.descriptors:
            os.ftruncate(descriptor, 0)

    def clear_one(self, kept_step: int) -> int:
        """Empty a slot and return it. That is the older one, unless it holds `kept_step`."""
        held = self.held()
        slot = min((0, 1), key=lambda slot: (held[slot].step == kept_step > 0, held[slot].attempt, held[slot].step))
        self.mark(slot, EMPTY)
        return slot


def memory_file() -> int:
    """Create an anonymous file in memory. This calls the C library, as conda's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"stageward", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
