"""A few numbers for each thing that a step computes, by which a wrong value is traced to its rank and its layer.

By the commit such a value has reached every layer, and a faulty GPU would not make it again. So every step keeps the
sum of each layer's output and of that output's gradient. A run that is meant to be compared with another is
`thorough`, and keeps enough to notice any single bit.
"""

import cmath
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, float16, strided

from stageward_worker.private_torch import hook_first, tree_leaves
from stageward_worker.tensors.fingerprints import fingerprints
from stageward_worker.workloads.contract import layer_of

_SUMMED = {float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
_INTEGERS_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Work(IntEnum):
    """What a step does, in the order in which one thing depends on another."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    TIED_GRADIENT = 3
    """A rank's own gradient of a tied parameter, before the other holders' are added."""
    REPLICA_GRADIENT = 4
    """A replica's own gradients, before the other replicas' are added."""
    GRADIENT = 5


class Site(NamedTuple):
    """Where in a step a value is computed."""

    work: Work
    layer: int
    """The layer that has computed it. The loss counts as the layer after the last."""
    microbatch: int | None
    name: Any
    """Tells it from the layer's other values: a parameter's name, or a position in the output."""


_Where = tuple[Work, int, int | None, Any]
"""The fields of a `Site`."""


class Checksum(NamedTuple):
    """What is kept of a value. Only a thorough run has more than the total."""

    total: Any
    norm: Any = None
    sample: Any = None
    """The sum of every third element. Many errors leave the total as it was, such as those before a softmax."""
    bits: Any = None


class StepChecksums:
    """Those of one run of a step on this rank."""

    def __init__(self, *, is_thorough: bool = False) -> None:
        self.is_thorough = is_thorough
        self._kept: list[tuple[_Where, Any]] = []
        """Each with its `Checksum`, or only its total. These are plain tuples, as there are many in every step."""

    def clear(self) -> None:
        self._kept.clear()

    def follow(self, microbatch: int, layer: int, inputs: Sequence[Any], output: Any) -> None:
        """Note a layer's output now, and in the backward that output's gradient, which the next layer computes."""
        results = (output,) if isinstance(output, Tensor) else _results(inputs, output)
        for position, tensor in enumerate(results):
            self.note((Work.FORWARD, layer, microbatch, position), tensor)
            if tensor.grad_fn:  # What the layer's own hooks do to the gradient is its doing, so they come later.
                hook_first(tensor, partial(self.note, (Work.BACKWARD, layer + 1, microbatch, position)))

    def note(self, site: _Where, tensor: Tensor | None) -> None:
        """Keep the checksum of a dense tensor of floats, and ignore any other.

        On the CPU it is read at once. Kept as a tensor, it would split a gap that the next activation could fill.
        """
        if tensor is None or not _is_summed(tensor):
            return
        values = tensor.detach() if tensor.requires_grad else tensor
        total = values.sum(dtype=torch.float32) if values.dtype is float16 else values.sum()
        if self.is_thorough:
            checksum = _completed(Checksum(total), values)
            self._kept.append((site, _as_numbers(checksum) if values.is_cpu else checksum))
        else:
            self._kept.append((site, total.item() if values.is_cpu else total))

    def note_data(self, microbatch: int, data: Any) -> None:
        self._kept.append((Site(Work.DATA, 0, microbatch, None), Checksum(0.0, bits=repr(fingerprints(data)))))

    def note_gradients(self, work: Work, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            self.note(Site(work, layer_of(name), None, name), values)

    def output_totals(self) -> "OutputTotals":
        outputs = [(layer, kept) for (work, layer, _, _), kept in self._kept if work is Work.FORWARD]
        return OutputTotals([(layer, kept.total) for layer, kept in outputs] if self.is_thorough else outputs)

    def read(self) -> dict[Site, Checksum]:
        """Return them as numbers. On a GPU, the host has to have waited for the device first."""
        times_seen = Counter[Site]()  # A layer runs more than once for padding, or on chunks.
        checksums = {}
        for where, kept in self._kept:
            site = Site(*where)
            times_seen[site] += 1
            unique = site if times_seen[site] == 1 else site._replace(name=(site.name, times_seen[site]))
            checksums[unique] = _as_numbers(kept if isinstance(kept, Checksum) else Checksum(kept))
        return checksums


class OutputTotals:
    """The totals of the layers' outputs on their way to the host, with one copy for each dtype."""

    def __init__(self, totals: Sequence[tuple[int, Any]]) -> None:
        self._on_host = []
        by_kind: dict[Any, list[tuple[int, Tensor]]] = defaultdict(list)
        for layer, total in totals:
            if isinstance(total, Tensor):
                by_kind[total.dtype].append((layer, total))
            else:
                self._on_host.append((layer, total))
        self._copies = []
        for pairs in by_kind.values():
            layers, tensors = zip(*pairs, strict=True)
            self._copies.append((layers, torch.stack(tensors).to("cpu", non_blocking=True)))

    def largest(self) -> dict[int, float]:
        """Return the size of each layer's largest. On a GPU, the host has to have waited for the device first."""
        copied = (zip(layers, copy.tolist(), strict=True) for layers, copy in self._copies)
        sizes: dict[int, float] = {}
        for layer, total in chain(self._on_host, *copied):
            size = abs(total) if cmath.isfinite(total) else math.inf
            sizes[layer] = max(size, sizes.get(layer, 0))
        return sizes


def _completed(checksum: Checksum, tensor: Tensor) -> Checksum:
    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).resolve_neg().reshape(-1)
    wide = torch.promote_types(values.dtype, torch.float32)
    integers = _INTEGERS_OF_SIZE[values.itemsize]
    return checksum._replace(
        norm=torch.linalg.vector_norm(values, dtype=wide),
        sample=values[::3].sum(dtype=wide),
        bits=values.view(integers).sum(dtype=integers),
    )


def _as_numbers(checksum: Checksum) -> Checksum:
    return Checksum(*[part.item() if isinstance(part, Tensor) else part for part in checksum])


def _results(inputs: Sequence[Any], output: Any) -> list[Tensor]:
    """Return the tensors that a layer has computed: those that need gradients, or else the first of its numbers."""
    passed_on = set(map(id, inputs))
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    tensors = [tensor for tensor in tensors if _is_summed(tensor) and id(tensor) not in passed_on]
    return [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]


def _is_summed(tensor: Tensor) -> bool:
    return tensor.dtype in _SUMMED and tensor.layout is strided and not tensor.is_nested
