"""Norms and scaling of gradients."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from stageward_worker.private_torch import multiply_all, norms_of

_CPU_CHUNK = 1 << 18


class Norms:
    """The gradients' norms on their way to the host, with one copy for each dtype."""

    def __init__(self, gradients: Mapping[str, torch.Tensor]) -> None:
        pieces_by_dtype: dict[torch.dtype, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, gradient in gradients.items():
            for piece in _pieces_of(gradient):
                pieces_by_dtype[piece.dtype].append((name, piece))
        self._norms = []
        for dtype, named_pieces in pieces_by_dtype.items():
            names, pieces = zip(*named_pieces, strict=True)
            wide_dtype = torch.promote_types(dtype, torch.float32 if pieces[0].is_cpu else torch.float64)
            norms = torch.stack(norms_of(pieces, wide_dtype))
            self._norms.append((names, norms.to("cpu", non_blocking=True)))

    def squares(self) -> dict[str, float]:
        """Return each gradient's squared norm. On a GPU, the host has to have waited for the stream first."""
        squares: dict[str, list[float]] = defaultdict(list)
        for names, norms in self._norms:
            for name, norm in zip(names, norms.tolist(), strict=True):
                squares[name].append(norm * norm)
        return {name: exact_sum(terms) for name, terms in squares.items()}


def _pieces_of(gradient: torch.Tensor) -> Sequence[torch.Tensor]:
    """Return the gradient's values as dense real tensors, whose norms are taken one by one.

    A float32 sum of many terms loses digits. A GPU can sum in float64 as it reads. The CPU would first copy the
    gradient, so there it is summed in chunks.
    """
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.is_cpu and values.numel() > _CPU_CHUNK:
        return torch.split(values.reshape(-1), _CPU_CHUNK)
    return (values,)


def exact_sum(terms: Sequence[float]) -> float:
    """Return a sum that does not depend on the order of its terms, and so not on the cut or the schedule."""
    rough = sum(terms)
    return math.fsum(terms) if math.isfinite(rough) else rough


def scale(gradients: Sequence[torch.Tensor], factor: float) -> None:
    if gradients:
        multiply_all(gradients, factor)
