"""The step that a rank is in, kept in memory that it shares with its agent.

A rank's reports are some way behind it, and stop altogether when it is killed or frozen, or holds the GIL. Without the
marker, an incident would then name a step that was already over.
"""

import mmap
import os
import struct

_FORMAT = struct.Struct("2Q")  # The attempt and the step.


class StepMarker:
    """An attempt and a step in a shared file, which the rank writes and the agent reads."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _FORMAT.size)
        self._memory = mmap.mmap(descriptor, _FORMAT.size)

    def write(self, attempt: int, step: int) -> None:
        self._memory[:] = _FORMAT.pack(attempt, step)

    def read(self, attempt: int) -> int:
        """Return 0 unless the rank has begun a step in this attempt."""
        marked_attempt, step = _FORMAT.unpack(self._memory)
        return step if marked_attempt == attempt else 0
