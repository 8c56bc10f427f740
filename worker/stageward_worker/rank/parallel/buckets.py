"""Lays parameters out in flat buckets, and decides which data rank updates which part.

A bucket lets one collective carry many parameters. It holds those of one stage, dtype and owner, up to `bucket_mb`
unless a single one is larger. This module only computes the layout, and `data` allocates the memory.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from stageward.spec.job import DataParallel


class Segment(NamedTuple):
    """One parameter's place in a bucket. `offset` counts elements."""

    name: str
    parameter: nn.Parameter
    offset: int

    def within(self, elements: range) -> range:
        """Return which of the parameter's own elements lie in that range of the bucket's elements."""
        return range(max(elements.start - self.offset, 0), min(elements.stop - self.offset, self.parameter.numel()))


@dataclass(eq=False)
class Bucket:
    """Parameters that lie end to end in one flat tensor, so that one collective sums or syncs them all."""

    stage: int | None
    """The stage whose last backward completes its gradients. None if they are complete only after the op list."""
    owner: int
    """The data rank that updates the whole bucket under `sharding: broadcast`. The other modes ignore it."""
    segments: list[Segment] = field(default_factory=list)
    size: int = 0
    """Its length in elements, padded to a multiple of the number of data ranks."""
    owned: range = range(0)
    """The elements that this rank updates."""


class Shard(NamedTuple):
    """What the optimizer is given of a parameter: all of it, or a run of its elements in as many dimensions."""

    parameter: nn.Parameter
    elements: range


def plan_buckets(
    stages: Mapping[int, Mapping[str, nn.Parameter]],
    late: Sequence[tuple[int, str, nn.Parameter]],
    settings: DataParallel,
    data_rank: int,
) -> list[Bucket]:
    """Return this rank's buckets. Those of one stage are in the order in which its forward uses them.

    `stages` has each stage's parameters by name. `late` has those whose gradients are complete only after the op list,
    such as tied ones. Each of these comes with a number that is the same on every rank with a copy of it, and gets a
    bucket to itself. So tied copies are summed in the same order, and keep the same bits.
    """
    buckets = []
    owned_bytes = [0] * settings.ranks
    for number, name, parameter in late:
        owner = number % settings.ranks
        buckets.append(Bucket(None, owner, [Segment(name, parameter, 0)], parameter.numel()))
        owned_bytes[owner] += parameter.nbytes

    named = [item for parameters in stages.values() for item in parameters.items()]
    owners = _balance_owners(named, owned_bytes) if settings.sharding == "broadcast" else dict.fromkeys(dict(named), 0)
    for stage, parameters in stages.items():
        buckets += _fill_buckets(stage, parameters, owners, settings.bucket_mb * 2**20)

    for bucket in buckets:
        share = math.ceil(bucket.size / settings.ranks)
        bucket.size = share * settings.ranks
        if settings.sharding == "allgather":
            bucket.owned = range(data_rank * share, (data_rank + 1) * share)
        elif settings.sharding == "none" or bucket.owner == data_rank:
            bucket.owned = range(bucket.size)
    return buckets


def _balance_owners(named: Sequence[tuple[str, nn.Parameter]], owned_bytes: list[int]) -> dict[str, int]:
    """Give out the parameters, the largest first, each to the data rank that has the fewest bytes so far."""
    owners = {}
    for name, parameter in sorted(named, key=lambda item: -item[1].nbytes):
        owners[name] = owned_bytes.index(min(owned_bytes))
        owned_bytes[owners[name]] += parameter.nbytes
    return owners


def _fill_buckets(
    stage: int, parameters: Mapping[str, nn.Parameter], owners: Mapping[str, int], most_bytes: float
) -> list[Bucket]:
    """Put one stage's parameters into buckets in their order, apart by owner and dtype."""
    buckets = []
    open_buckets: dict[tuple[int, torch.dtype], Bucket] = {}
    for name, parameter in parameters.items():
        key = owners[name], parameter.dtype
        bucket = open_buckets.get(key)
        if bucket is None or (bucket.size + parameter.numel()) * parameter.itemsize > most_bytes:
            bucket = Bucket(stage, owners[name])
            buckets.append(bucket)
            open_buckets[key] = bucket
        bucket.segments.append(Segment(name, parameter, bucket.size))
        bucket.size += parameter.numel()
    return buckets


def shards_of(buckets: Sequence[Bucket]) -> Iterator[tuple[str, Shard]]:
    """Yield the part that this rank updates of each parameter, if any. It shares the parameter's memory."""
    for bucket in buckets:
        for segment in bucket.segments:
            parameter = segment.parameter
            elements = segment.within(bucket.owned)
            parameter.data = parameter.data.contiguous()
            if elements:
                yield segment.name, Shard(run_of(parameter, elements), elements)


def run_of(parameter: nn.Parameter, elements: range) -> nn.Parameter:
    """Return a parameter that views these elements, shaped `(1, ..., n)`, or the parameter itself if that is all."""
    if len(elements) == parameter.numel():
        return parameter
    run = parameter.data.view(-1)[elements.start : elements.stop]
    piece = nn.Parameter(run.view(*[1] * (parameter.ndim - 1), -1))
    vars(piece).update(vars(parameter))  # Optimizers read marks such as `_no_weight_decay`.
    return piece
