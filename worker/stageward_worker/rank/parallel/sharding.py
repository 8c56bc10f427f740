"""Which part of each parameter a rank holds, and which part it updates."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from stageward.spec.job import Job
from stageward_worker.rank.parallel.buckets import Bucket, Shard, plan_buckets, shards_of
from stageward_worker.rank.parallel.tensor import Splits
from stageward_worker.workloads.contract import layer_of


class Place(NamedTuple):
    """Where a rank's piece lies in a whole tensor.

    Tensor parallelism cuts the whole into `parts` slices along `dimension`, each of this `shape`. Of slice number
    `part`, the piece is the run of elements from `start` to `stop`.
    """

    shape: list[int]
    dimension: int
    part: int
    parts: int
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.parts == 1 and self.stop - self.start == torch.Size(self.shape).numel()

    def whole_shape(self) -> list[int]:
        return [size * (self.parts if axis == self.dimension else 1) for axis, size in enumerate(self.shape)]

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a copy of the piece."""
        own = whole.chunk(self.parts, self.dimension)[self.part] if self.parts > 1 else whole
        if self.stop - self.start == own.numel():
            return own.clone(memory_format=torch.contiguous_format)
        return own.reshape(-1)[self.start : self.stop].view(*[1] * (own.ndim - 1), -1).clone()


class Sharding:
    """A rank's parameters by name, and its share of them under the job's tensor and data parallelism."""

    def __init__(
        self,
        job: Job,
        rank: int,
        layers: Mapping[int, nn.Module],
        stages: Mapping[int, Collection[int]],
        tied: Mapping[str, str],
        splits: Splits,
        sparse: Collection[str] = (),
    ) -> None:
        """`stages` has the indices of each stage's layers, which must be split and tied already.

        `sparse` names the parameters whose gradients are sparse.
        """
        self._job = job
        self._layers = layers
        self.splits = splits
        self.divides_updates = job.data_parallel.sharding != "none"
        self.data_rank = job.topology.data(rank)
        self.tensor_rank = job.topology.tensor(rank)
        self.parameters = {
            f"{index}.{name}": parameter
            for index, layer in layers.items()
            for name, parameter in layer.named_parameters(remove_duplicate=False)
        }
        """Every parameter, under each of its names."""
        self.trainable = _trainable_by_one_name(self.parameters, tied)
        """Each under one name, which is its first, or the first of those that it is tied to."""
        self.buckets: list[Bucket] = []
        self.shards = {name: Shard(p, range(p.numel())) for name, p in self.trainable.items()}
        """What this rank's optimizer updates."""
        if job.data_parallel.ranks > 1:
            self._divide_among_replicas(stages, [*tied.values(), *sorted(splits.partial), *sorted(sparse)])

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: parameter.grad for name, (parameter, _) in self.shards.items() if parameter.grad is not None}

    def speaks_for(self, name: str) -> bool:
        """Whether this rank is the one, of all with the same shard, that counts it in the norm and saves its state."""
        return (
            layer_of(name) in self._layers  # A tied parameter belongs where its first name is.
            and (self.tensor_rank == 0 or name in self.splits.dimensions)
            and (self.data_rank == 0 or self.divides_updates)
        )

    def place_of_slice(self, name: str) -> Place:
        """Return where this rank's tensor-parallel slice of a parameter lies in the whole one."""
        return self._place(name, self.parameters[name], range(self.parameters[name].numel()))

    def place_of_shard(self, name: str) -> Place:
        """Return where the part that this rank updates lies in the whole parameter."""
        return self._place(name, self.trainable[name], self.shards[name].elements)

    def _place(self, name: str, own: torch.Tensor, elements: range) -> Place:
        dimension = self.splits.dimensions.get(name)
        if dimension is None:
            return Place(list(own.shape), 0, 0, 1, elements.start, elements.stop)
        parts = self._job.tensor_parallel.ranks
        return Place(list(own.shape), dimension, self.tensor_rank, parts, elements.start, elements.stop)

    def _divide_among_replicas(self, stages: Mapping[int, Collection[int]], after_ops: list[str]) -> None:
        """The gradients named in `after_ops` are summed only at the end of the op list."""
        late = {name: number for number, name in enumerate(dict.fromkeys(after_ops)) if name in self.trainable}
        by_stage = {
            stage: {name: p for name, p in self.trainable.items() if name not in late and layer_of(name) in layers}
            for stage, layers in stages.items()
        }
        numbered = [(number, name, self.trainable[name]) for name, number in late.items()]
        self.buckets = plan_buckets(by_stage, numbered, self._job.data_parallel, self.data_rank)
        shards = dict(shards_of(self.buckets))
        self.shards = {name: shards[name] for name in self.trainable if name in shards}


def _trainable_by_one_name(parameters: Mapping[str, nn.Parameter], tied: Mapping[str, str]) -> dict[str, nn.Parameter]:
    name_by_id: dict[int, str] = {}
    for name, parameter in parameters.items():
        name_by_id.setdefault(id(parameter), name)
    for name, first in tied.items():
        if name in parameters:
            name_by_id[id(parameters[name])] = first
    return {name_by_id[id(parameter)]: parameter for parameter in parameters.values() if parameter.requires_grad}
