"""The parameters of which several ranks hold a copy, and how those copies are compared."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from stageward_worker.private_torch import data_of
from stageward_worker.rank.state.training_state import TrainingState
from stageward_worker.tensors.fingerprints import Fingerprint, differ, fingerprint

TOLERANCE = 1e-5
"""Copies get the same updates, so only another kind of processor can set them apart, by its rounding."""
_FLOAT64_TOLERANCE = 1e-10

Fingerprinted = Mapping[str, tuple[list[Fingerprint], float]]
"""A fingerprint and a tolerance of each thing that another rank has too. A bar ends the name that users see."""


class CopiesDiffer(Exception):
    """The job has stopped being one model."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"{difference}. Look for code that depends on the rank, or that changes it from one replica's data in some "
            "later forward. Make such a change in the optimizer's step."
        )


class Copy(NamedTuple):
    """A rank's copy of a parameter, and the run of its elements that is up to date."""

    name: str
    tensor: torch.Tensor
    elements: range


def copies_in(state: TrainingState) -> dict[str, Copy]:
    """Return this rank's copies, each under a name that all ranks with the same copy use."""
    sharding, job = state.sharding, state.workload.job
    is_sharded = sharding.divides_updates and state.committed.step > 0
    copies, seen = {}, set()
    for name, parameter in sharding.parameters.items():
        is_split = name in sharding.splits.dimensions
        first = state.workload.tied.get(name)
        has_copies = job.data_parallel.ranks > 1 or first or (job.tensor_parallel.ranks > 1 and not is_split)
        if not has_copies or (first or id(parameter)) in seen:
            continue
        seen.add(first or id(parameter))
        elements = range(parameter.numel())
        if is_sharded and parameter.requires_grad:  # Only its own share is current, and the sync copies that.
            shard = sharding.shards.get(first or name)
            if not shard:
                continue
            elements = shard.elements
        piece = sharding.tensor_rank if is_split else ""
        copies[f"the parameter {first or name}|{piece} {elements}"] = Copy(name, data_of(parameter), elements)
    return copies


def fingerprint_copies(copies: Mapping[str, Copy]) -> Fingerprinted:
    fingerprinted = {}
    for subject, (_, tensor, elements) in copies.items():
        current = tensor if len(elements) == tensor.numel() else tensor.reshape(-1)[elements.start : elements.stop]
        fingerprinted[subject] = (
            [fingerprint(current)],
            _FLOAT64_TOLERANCE if tensor.dtype == torch.float64 else TOLERANCE,
        )
    return fingerprinted


def differences(by_rank: Mapping[int, Fingerprinted], rank: int) -> Iterator[str]:
    """Say in what this rank differs from the first rank to hold the same thing."""
    for subject, (found, tolerance) in by_rank[rank].items():
        first = min(other for other, held in by_rank.items() if subject in held)
        if differ(by_rank[first][subject][0], found, tolerance):
            yield f"ranks {first} and {rank} differ in {subject.partition('|')[0]}"
