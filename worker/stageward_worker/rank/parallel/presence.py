"""Which of the parameters that are summed over ranks have a gradient on any of them.

One that has none anywhere must end the step with none, or the optimizer would decay it. Its sum is zero, so it can be
treated like the others until the host has waited for the device and can read the counts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


class Presence:
    """One step's counts, for each parameter, of the ranks that have a gradient for it."""

    def __init__(self, upload: Callable[[Any], Any]) -> None:
        self._upload = upload
        self._earlier: dict[str, torch.Tensor] = {}
        self._on_host: list[tuple[Sequence[str], torch.Tensor]] = []

    def counts(self, has_gradient: Mapping[str, bool]) -> torch.Tensor:
        """Return a 1 or a 0 for each parameter, on the device, for the caller to all-reduce.

        Where a gradient is itself the result of an earlier sum, that sum's count takes the place of this rank's.
        """
        counts: torch.Tensor = self._upload(torch.tensor(list(has_gradient.values()), dtype=torch.int32, device="cpu"))
        for place, name in enumerate(has_gradient):
            if name in self._earlier:
                counts[place] = self._earlier[name]
        return counts

    def summed(self, names: Sequence[str], counts: torch.Tensor, *, last: bool = False) -> None:
        """Start copying all-reduced counts to the host. The default stream has to have the result by this point.

        Unless this sum is the `last`, they are also kept for `counts`, since another may follow.
        """
        self._on_host.append((names, counts.to("cpu", non_blocking=True)))
        if not last:
            self._earlier.update(zip(names, counts, strict=True))

    def absent(self) -> list[str]:
        """Return the parameters for which no rank has a gradient. This is valid only after a drain."""
        final: dict[str, int] = {}
        for names, counts in self._on_host:
            final.update(zip(names, counts.tolist(), strict=True))
        return [name for name, count in final.items() if not count]
