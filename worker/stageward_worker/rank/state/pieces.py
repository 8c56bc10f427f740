"""How a tensor that is spread over ranks is named in a checkpoint, put together, and cut up again."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """Where a piece lies in its whole: a run of the elements of one of `parts` slices along `dimension`."""

    shape: Sequence[int]
    """Of a slice."""
    dimension: int
    part: int
    parts: int
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.parts == 1 and self.stop - self.start == torch.Size(self.shape).numel()

    def suffix(self) -> str:
        return "" if self.is_whole else f"#{json.dumps(self)}"

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        own = whole.chunk(self.parts, self.dimension)[self.part] if self.parts > 1 else whole
        if self.stop - self.start == own.numel():
            return own.clone(memory_format=torch.contiguous_format)
        return own.reshape(-1)[self.start : self.stop].view(*[1] * (own.ndim - 1), -1).clone()

    def whole_shape(self) -> list[int]:
        return [size * (self.parts if axis == self.dimension else 1) for axis, size in enumerate(self.shape)]


def assemble(entries: dict[str, Any]) -> dict[str, Any]:
    """Entries under their plain keys, with pieces joined."""
    wholes: dict[str, Any] = {}
    pieces: dict[str, list[tuple[Place, torch.Tensor]]] = {}
    for key, value in entries.items():
        plain, mark, place = key.partition("#[")
        if mark:
            pieces.setdefault(plain, []).append((Place(*json.loads(f"[{place}")), value))
        else:
            wholes[key] = value
    for key, found in pieces.items():
        first = found[0][0]
        flat = torch.cat([piece.flatten() for _, piece in sorted(found, key=lambda item: item[0])])
        wholes[key] = torch.cat(list(flat.view(first.parts, *first.shape)), first.dimension)
    return wholes
