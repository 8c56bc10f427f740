"""Sums a tensor up in three numbers, so that it can be compared with one on another rank or of an earlier moment.

A hash would only tell whether all bits are equal. A fingerprint also tells how far apart two tensors are, and so
can allow for rounding. It is the tensor's norm, and its projections on two fixed directions that look random.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy
import torch

Fingerprint = list[float]

_CHUNK = 1 << 16
_DEEPEST = 8
_LARGEST = 1e15
"""Keeps the squares of values such as those of an attention mask finite."""
_NOT_FINITE = {"nan": 3.0, "posinf": 2.0, "neginf": -2.0}


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """On a GPU this waits for the device."""
    values = tensor.detach().to_dense().resolve_conj()
    values = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1)
    dtype = torch.float32 if values.is_floating_point() and values.itemsize <= 4 else torch.float64
    found = _sum_up((chunk.to(dtype) for chunk in values.split(_CHUNK)), _directions(values.device, dtype))
    if all(map(math.isfinite, found)):
        return found
    tamed = (chunk.to(dtype).nan_to_num(**_NOT_FINITE).clamp(-_LARGEST, _LARGEST) for chunk in values.split(_CHUNK))
    return _sum_up(tamed, _directions(values.device, dtype))


def _sum_up(chunks: Iterator[torch.Tensor], directions: torch.Tensor) -> Fingerprint:
    with torch.autocast(directions.device.type, enabled=False):
        sums = [(chunk.dot(chunk), *map(chunk.dot, directions[:, : len(chunk)])) for chunk in chunks]
    rows = torch.stack([value for row in sums for value in row]).view(-1, 3).tolist()
    # Each chunk has a weight of its own, so that it matters where in the tensor a value lies.
    weighted = [(square, a * (w := 1 + math.sin(number) / 2), b * w) for number, (square, a, b) in enumerate(rows)]
    square, *projections = map(sum, zip(*weighted, strict=True))
    return [math.sqrt(square), *projections]


@cache
def _directions(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(numpy.random.RandomState(0).standard_normal((2, _CHUNK))).to(device, dtype)


def distance(one: Fingerprint, other: Fingerprint, floor: float = 0) -> float:
    """Estimate the norm of two tensors' difference, as a share of the larger one's norm or of `floor`."""
    if one == other:
        return 0.0
    return max(abs(a - b) for a, b in zip(one, other, strict=True)) / max(one[0], other[0], floor, math.ulp(0))


def fingerprints(value: Any) -> list[Fingerprint]:
    """Fingerprint each tensor, array, number and text within a value, such as a micro-batch."""
    return list(_fingerprints(value, _DEEPEST))


def _fingerprints(value: Any, depth: int) -> Iterator[Fingerprint]:
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        value = torch.from_numpy(numpy.array(value, numpy.float64))
    if isinstance(value, torch.Tensor):
        yield from map(
            fingerprint, value.unbind() if value.is_nested else [value.dequantize() if value.is_quantized else value]
        )
    elif isinstance(value, str | bytes | int | float | None):
        yield [1.0, zlib.crc32(ascii(value).encode()), 0.0]
    elif depth:
        items = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
        for item in [items[key] for key in sorted(items, key=str)] if isinstance(items, Mapping) else items:
            yield from _fingerprints(item, depth - 1)


def differ(ones: Sequence[Fingerprint], others: Sequence[Fingerprint], tolerance: float) -> bool:
    return len(ones) != len(others) or not all(distance(a, b) <= tolerance for a, b in zip(ones, others, strict=True))
