"""Norms and scaling of gradients."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

_CHUNK = 1 << 18  # A float32 sum over more terms than this loses digits.


def squared_norms(gradients: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """For each gradient, with one read of the device for each dtype."""
    chunks: dict[torch.dtype, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, gradient in gradients.items():
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        values = torch.view_as_real(values) if values.is_complex() else values
        pieces = values.reshape(-1).split(_CHUNK) if values.numel() > _CHUNK else (values,)
        chunks[values.dtype].extend((name, piece) for piece in pieces)
    squares: dict[str, list[float]] = defaultdict(list)
    for dtype, named in chunks.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms = torch.stack(torch._foreach_norm([piece for _, piece in named], 2, dtype=wide)).tolist()
        for (name, _), norm in zip(named, norms, strict=True):
            squares[name].append(norm * norm)
    return {name: exact_sum(terms) for name, terms in squares.items()}


def exact_sum(terms: Sequence[float]) -> float:
    """Independent of the order of its terms, and so of the cut and the schedule."""
    return math.fsum(terms) if math.isfinite(rough := sum(terms)) else rough


def scale(gradients: Sequence[torch.Tensor], factor: float) -> None:
    if gradients:
        torch._foreach_mul_(list(gradients), factor)
