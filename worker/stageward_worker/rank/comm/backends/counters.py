"""Tells how far a CUDA stream has got, without a call to the driver.

`Event.query` keeps the GIL while it waits for the driver's lock, and a launch that is blocked behind a stuck kernel
holds that lock. One query could therefore freeze the whole rank, just when its reports matter. So each stream writes a
number to pinned memory as it passes each mark, and a reader only looks at memory.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from cuda.bindings import driver

_NUMBERS = 1 << 16
"""Marks are numbered round a ring. The driver queues about a thousand launches, so no stream lags by a whole turn."""


class Counter:
    """Counts the marks that one stream has passed."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        pinned = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)
        self._memory = pinned.numpy()
        self._queued = 0
        self._write: Callable[[int], object] = partial(_write_value, stream.cuda_stream, pinned.data_ptr())
        try:
            self._write(0)
        except RuntimeError:
            # Not every driver offers it. A copy does as well, except that it queues behind those of a snapshot.
            numbers = _ring_of_numbers(stream.device)
            self._write = lambda number: pinned.copy_(numbers[number], non_blocking=True)

    def mark(self) -> int:
        """Queue a mark on the stream, which has to be current. Return what `passed` will be once it is reached."""
        self._queued += 1
        self._write(self._queued % _NUMBERS)
        return self._queued

    def passed(self) -> int:
        """Return how many marks the stream has passed. This only reads memory, so any thread may call it."""
        written = int(self._memory)
        queued = self._queued  # Read second, so that it cannot be behind what the stream wrote.
        lag = (queued - written) % _NUMBERS
        return queued - lag


def _write_value(stream: int, address: int, number: int) -> None:
    """Have the stream write `number` to pinned memory, which has the same address on the GPU.

    The stream does that itself, with no kernel and no copy engine.
    """
    (status,) = driver.cuStreamWriteValue32(stream, address, number, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA error: {status.name}")


@cache
def _ring_of_numbers(device: torch.device) -> torch.Tensor:
    numbers = torch.arange(_NUMBERS, dtype=torch.int32, device=device)
    torch.cuda.synchronize(device)
    return numbers
