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
        # A float32 sum of many terms loses digits. A GPU can sum in float64 as it reads. The CPU would first copy the
        # gradient, so there it is summed in chunks.
        pieces: dict[torch.dtype, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        for name, gradient in gradients.items():
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            values = torch.view_as_real(values) if values.is_complex() else values
            chunks = (
                values.reshape(-1).split(_CPU_CHUNK) if values.is_cpu and values.numel() > _CPU_CHUNK else (values,)
            )
            pieces[values.dtype].extend((name, chunk) for chunk in chunks)
        self._norms = []
        for dtype, named in pieces.items():
            names, tensors = zip(*named, strict=True)
            wide = torch.promote_types(dtype, torch.float32 if tensors[0].is_cpu else torch.float64)
            norms = torch.stack(norms_of(tensors, wide))
            self._norms.append((names, norms.to("cpu", non_blocking=True)))

    def squares(self) -> dict[str, float]:
        """Return each gradient's squared norm. On a GPU, the host has to have waited for the stream first."""
        squares: dict[str, list[float]] = defaultdict(list)
        for names, norms in self._norms:
            for name, norm in zip(names, norms.tolist(), strict=True):
                squares[name].append(norm * norm)
        return {name: exact_sum(terms) for name, terms in squares.items()}


def exact_sum(terms: Sequence[float]) -> float:
    """Return a sum that does not depend on the order of its terms, and so not on the cut or the schedule."""
    return math.fsum(terms) if math.isfinite(rough := sum(terms)) else rough


def scale(gradients: Sequence[torch.Tensor], factor: float) -> None:
    if gradients:
        multiply_all(gradients, factor)
