"""Lays parameters out in flat buckets, and decides which data rank updates which part."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from stageward.job import DataParallel


class Segment(NamedTuple):
    name: str
    parameter: nn.Parameter
    offset: int

    def within(self, elements: range) -> range:
        """Which of the parameter's elements lie in that stretch of the bucket."""
        return range(max(elements.start - self.offset, 0), min(elements.stop - self.offset, self.parameter.numel()))


@dataclass(eq=False)
class Bucket:
    stage: int | None
    """Whose last backward completes its gradients. None if they are complete only after the op list."""
    owner: int
    """Under `broadcast`."""
    segments: list[Segment] = field(default_factory=list)
    size: int = 0
    """In elements, padded so that the ranks divide it."""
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
    """In the order of the forward within a stage.

    Each of `late` has a number that is the same on every rank with a copy of it, and a bucket to itself. So tied
    copies are summed in the same order, and keep the same bits.
    """
    buckets, loads = [], [0] * settings.ranks
    for number, name, parameter in late:
        buckets.append(Bucket(None, number % settings.ranks, [Segment(name, parameter, 0)], parameter.numel()))
        loads[number % settings.ranks] += parameter.nbytes
    owners = {}
    everything = [item for parameters in stages.values() for item in parameters.items()]
    for name, parameter in sorted(everything, key=lambda item: -item[1].nbytes):
        owners[name] = loads.index(min(loads)) if settings.sharding == "broadcast" else 0
        loads[owners[name]] += parameter.nbytes

    for stage, parameters in stages.items():
        filling: dict[object, Bucket] = {}
        for name, parameter in parameters.items():
            bucket = filling.get(key := (owners[name], parameter.dtype))
            if bucket is None or (bucket.size + parameter.numel()) * parameter.itemsize > settings.bucket_mb * 2**20:
                buckets.append(bucket := Bucket(stage, owners[name]))
                filling[key] = bucket
            bucket.segments.append(Segment(name, parameter, bucket.size))
            bucket.size += parameter.numel()

    for bucket in buckets:
        share = -(-bucket.size // settings.ranks)
        bucket.size = share * settings.ranks
        if settings.sharding == "allgather":
            bucket.owned = range(data_rank * share, (data_rank + 1) * share)
        elif settings.sharding == "none" or bucket.owner == data_rank:
            bucket.owned = range(bucket.size)
    return buckets


def shards_of(buckets: Sequence[Bucket]) -> Iterator[tuple[str, Shard]]:
    """They share memory with the model's parameters."""
    for bucket in buckets:
        for segment in bucket.segments:
            parameter, elements = segment.parameter, segment.within(bucket.owned)
            parameter.data = parameter.data.contiguous()
            if elements:
                yield segment.name, Shard(run_of(parameter, elements), elements)


def run_of(parameter: nn.Parameter, elements: range) -> nn.Parameter:
    if len(elements) == parameter.numel():
        return parameter
    run = parameter.data.view(-1)[elements.start : elements.stop]
    return nn.Parameter(run.view(*[1] * (parameter.ndim - 1), -1))
