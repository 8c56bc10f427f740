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

from stageward_worker.tensors.placeholders import Placeholder

Fingerprint = list[float]

_CHUNK = 1 << 16
_CHUNKS_AT_ONCE = 256
"""On a GPU, where the launches for one chunk take far longer than its kernels."""
_MAX_DEPTH = 8
_LARGEST = 1e15
"""Keeps the squares of values such as those of an attention mask finite."""


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """Return a tensor's norm and its two projections. On a GPU this waits for the device."""
    values = tensor.detach().to_dense().resolve_conj()
    if values.is_complex():
        values = torch.view_as_real(values)
    pieces = _pieces(values.reshape(-1))
    dtype = torch.float32 if values.is_floating_point() and values.itemsize <= 4 else torch.float64
    directions = _directions(values.device, dtype)
    result = _sum_up((piece.to(dtype) for piece in pieces), directions)
    if all(map(math.isfinite, result)):
        return result
    return _sum_up((_made_finite(piece.to(dtype)) for piece in pieces), directions)


def _pieces(values: torch.Tensor) -> list[torch.Tensor]:
    """Cut the values into chunks. On a GPU, the whole ones come as the rows of a few matrices."""
    if not values.is_cuda or len(values) <= _CHUNK:
        return list(values.split(_CHUNK))
    in_whole_chunks = len(values) // _CHUNK * _CHUNK
    matrices = values[:in_whole_chunks].view(-1, _CHUNK).split(_CHUNKS_AT_ONCE)
    return [*matrices, values[in_whole_chunks:]]


def _made_finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(nan=3.0, posinf=2.0, neginf=-2.0).clamp(-_LARGEST, _LARGEST)


def _sum_up(pieces: Iterator[torch.Tensor], directions: torch.Tensor) -> Fingerprint:
    products = []
    with torch.autocast(directions.device.type, enabled=False):
        for piece in pieces:
            factors = [piece, *directions[:, : piece.size(-1)]]
            products.append(torch.stack([torch.linalg.vecdot(piece, factor) for factor in factors], dim=-1))
    rows = torch.vstack(products).tolist()
    squares, first_projections, second_projections = zip(*rows, strict=True)
    return [math.sqrt(sum(squares)), _weighted_sum(first_projections), _weighted_sum(second_projections)]


def _weighted_sum(projections: Sequence[float]) -> float:
    """Give each chunk a weight of its own, so that it matters where in the tensor a value lies."""
    return sum(projection * (1 + math.sin(chunk) / 2) for chunk, projection in enumerate(projections))


@cache
def _directions(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(numpy.random.RandomState(0).standard_normal((2, _CHUNK))).to(device, dtype)


def sum_of(terms: Sequence[Fingerprint]) -> Fingerprint:
    """Return the projections of the sum of some tensors. The largest of their norms stands in for its own."""
    norms, first_projections, second_projections = zip([0.0, 0.0, 0.0], *terms, strict=True)
    return [max(norms), sum(first_projections), sum(second_projections)]


def distance(one: Fingerprint, other: Fingerprint, floor: float = 0) -> float:
    """Estimate the norm of two tensors' difference, as a share of the larger one's norm or of `floor`."""
    if one == other:
        return 0.0
    difference = max(abs(a - b) for a, b in zip(one, other, strict=True))
    return difference / max(one[0], other[0], floor, math.ulp(0))


def fingerprints(value: Any) -> list[Fingerprint]:
    """Fingerprint each tensor, array, number and text within a value, such as a micro-batch."""
    return list(_fingerprints(value, _MAX_DEPTH))


def _fingerprints(value: Any, depth: int) -> Iterator[Fingerprint]:
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        value = torch.from_numpy(numpy.array(value, numpy.float64))
    if isinstance(value, torch.Tensor):
        yield from map(fingerprint, _plain_tensors(value))
    elif isinstance(value, str | bytes | int | float | None):
        yield [1.0, zlib.crc32(ascii(value).encode()), 0.0]
    elif depth:
        for item in _items_of(value):
            yield from _fingerprints(item, depth - 1)


def _plain_tensors(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    if isinstance(tensor, Placeholder):  # A whole model's forward may leave one in a log.
        return []
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_quantized:
        return [tensor.dequantize()]
    return [tensor]


def _items_of(value: Any) -> Any:
    """Return a sequence's items, or a mapping's values or an object's attributes in the order of their keys."""
    items = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
    if isinstance(items, Mapping):
        return [items[key] for key in sorted(items, key=str)]
    return items


def differ(ones: Sequence[Fingerprint], others: Sequence[Fingerprint], tolerance: float) -> bool:
    """Whether two lists of fingerprints differ in length, or any pair by more than the tolerance."""
    if len(ones) != len(others):
        return True
    return not all(distance(one, other) <= tolerance for one, other in zip(ones, others, strict=True))
