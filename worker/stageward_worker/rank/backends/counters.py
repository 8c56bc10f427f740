"""How far a CUDA stream has got, told without a call to the driver.

`Event.query` keeps the GIL while it waits for the driver's lock, and a launch that is blocked behind a stuck kernel
holds that lock. One query could therefore freeze the whole rank, just when its reports matter. So each stream copies a
number to pinned memory as it passes each mark, and a reader only looks at memory.
"""

import torch

_NUMBERS = 1 << 16
"""Marks are numbered round a ring. The driver queues about a thousand launches, so no stream lags by a whole turn."""


def ring_of_numbers(device: torch.device) -> torch.Tensor:
    return torch.arange(_NUMBERS, dtype=torch.int32, device=device)


class Counter:
    """Counts the marks that one stream has passed."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self._numbers = numbers
        self._pinned = torch.zeros((), dtype=numbers.dtype, device="cpu", pin_memory=True)
        self._memory = self._pinned.numpy()
        self._queued = 0

    def mark(self) -> int:
        """Queue a mark on the current stream, and return what the count will be once the stream has passed it."""
        self._queued += 1
        self._pinned.copy_(self._numbers[self._queued % _NUMBERS], non_blocking=True)
        return self._queued

    def passed(self) -> int:
        """For any thread."""
        written = int(self._memory)
        queued = self._queued  # Read second, so that it cannot be behind what the stream wrote.
        return queued - (queued - written) % _NUMBERS
