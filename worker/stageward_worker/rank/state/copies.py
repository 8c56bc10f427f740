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
"""A fingerprint and a tolerance of each thing that another rank has too. Users see its name up to any "|"."""


class CopiesDiffer(Exception):
    """Ranks hold different values of what should be one parameter or one state."""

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
    sharding = state.sharding
    job = state.workload.job
    is_sharded = sharding.divides_updates and state.committed.step > 0
    copies = {}
    seen = set()
    for name, parameter in sharding.parameters.items():
        is_split = name in sharding.splits.dimensions
        tied_name = state.workload.tied.get(name)
        has_copies = job.data_parallel.ranks > 1 or tied_name or (job.tensor_parallel.ranks > 1 and not is_split)
        identity = tied_name or id(parameter)
        if not has_copies or identity in seen:
            continue
        seen.add(identity)
        common_name = tied_name or name
        elements = range(parameter.numel())
        if is_sharded and parameter.requires_grad:  # Only its own share is current, and the sync copies that.
            shard = sharding.shards.get(common_name)
            if not shard:
                continue
            elements = shard.elements
        piece = sharding.tensor_rank if is_split else ""
        copies[f"the parameter {common_name}|{piece} {elements}"] = Copy(name, data_of(parameter), elements)
    return copies


def fingerprint_copies(copies: Mapping[str, Copy]) -> Fingerprinted:
    fingerprinted = {}
    for subject, (_, tensor, elements) in copies.items():
        current = tensor if len(elements) == tensor.numel() else tensor.reshape(-1)[elements.start : elements.stop]
        tolerance = _FLOAT64_TOLERANCE if tensor.dtype == torch.float64 else TOLERANCE
        fingerprinted[subject] = [fingerprint(current)], tolerance
    return fingerprinted


def differences(by_rank: Mapping[int, Fingerprinted], rank: int) -> Iterator[str]:
    """Say in what this rank differs from the first rank to hold the same thing."""
    for subject, (actual, tolerance) in by_rank[rank].items():
        first_rank = min(other for other, subjects in by_rank.items() if subject in subjects)
        expected, _ = by_rank[first_rank][subject]
        if differ(expected, actual, tolerance):
            name, _, _ = subject.partition("|")
            yield f"ranks {first_rank} and {rank} differ in {name}"
