"""Estimates each rank's memory before a job runs, from the sizes of its layers. All sizes are in bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from stageward.planner.cuts import Choice, cut_within
from stageward.plans.builtin_schedules import make_schedule, stage_count
from stageward.plans.costs import Costs, LayerCost, TiedCost
from stageward.plans.simulator import peak_activations
from stageward.spec.job import Job, is_csv

MIB = 1 << 20
_GPU_RESERVE, _GPU_SHARE = 1 << 30, 0.95
"""What CUDA and NCCL take of a GPU before any communicator, and how much of the rest the allocator's gaps leave."""
_CHANNEL, _CHANNEL_FOR_A_CTA, _GROUP = 32 * MIB, 10 * MIB, 640 * MIB
"""What the communicator of a channel takes, and that of a group, whose rings and trees may have 32 CTAs over NVLink."""
_HEAP_GAPS, _HEAP_GAP_SHARE = 280 * MIB, 0.05
"""What the C heap keeps between and after freed tensors on the CPU. These two are fitted to `benchmarks.estimates`."""
_WORK_TO_UPDATE_A_BYTE = 64
_BUFFERS_AT_A_CUT = 4


def predicted_peak(choice: Choice, costs: Costs) -> float:
    """Return what `peak_memory_mb` will be, from the costs that a job's probe has measured. This alone is in MiB."""
    stages, on_cpu = costs.of_stages(choice.layers_per_stage), costs.base_memory > 0
    ranks = zip(stages.states(choice.schedule.placement), peak_activations(choice.schedule, stages), strict=True)
    layers = max(state + held + on_cpu * _heap_gaps((state + held) * MIB, held * MIB) / MIB for state, held in ranks)
    return max(costs.probe_memory, costs.base_memory + layers)


def _heap_gaps(tensors: float, activations: float) -> int:
    return int(min(_HEAP_GAPS, activations) + _HEAP_GAP_SHARE * tensors)


class ParameterSize(NamedTuple):
    """What some parameters take throughout a job, on a rank that has them whole."""

    weights: int
    gradients: int
    optimizer: int

    @classmethod
    def total(cls, sizes: Iterable["ParameterSize"]) -> "ParameterSize":
        return cls(*map(sum, zip(cls(0, 0, 0), *sizes, strict=True)))


class LayerSize(NamedTuple):
    """One layer's sizes for one micro-batch, without its tied parameters."""

    parameters: ParameterSize
    kept: int
    """What its forward keeps for its backward."""
    peak: int
    """The most that its forward and its backward take at once, with what is kept."""
    output: int
    forward_work: float
    backward_work: float
    """These two stand for its times, in operations."""


class ModelSize(NamedTuple):
    """The sizes of a model's layers, and of each tied parameter with the layers that use it."""

    layers: Sequence[LayerSize]
    tied: Sequence[tuple[Sequence[int], ParameterSize]]
    runtime: int
    """What a process takes on the host, once it has imported torch and the workload."""
    freezes_in_bf16: bool = False
    """Whether only the weights that train are in float32."""


@dataclass(frozen=True)
class RankMemory:
    """The estimate for one pipeline rank, which holds for each of its replicas and tensor ranks."""

    layers: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    """With the temporary tensors of its largest op, and the buffers of its messages."""
    snapshots: int
    """These are on the host, and are no part of `peak`."""
    peak: int
    """What `peak_memory_mb` will be: all that torch allocates on a GPU, or all that is resident on the CPU."""
    nccl: int
    """What its communicators take on a GPU. That is no part of `peak`."""


class Estimator:
    """Estimates for one job, on GPUs or on the CPU."""

    def __init__(self, job: Job, model: ModelSize, *, on_gpu: bool) -> None:
        self._job, self._model, self._on_gpu = job, model, on_gpu
        layers = (
            LayerCost(
                forward=layer.forward_work,
                backward_input=(backward := layer.backward_work + layer.forward_work * self._is_recomputed(index)) / 2,
                backward_weight=backward / 2,
                memory=self._kept(index) / MIB,
                transient=max(0, layer.peak - self._kept(index)) / MIB,
                **self._upkeep(layer.parameters),
            )
            for index, layer in enumerate(model.layers)
        )
        tied = (TiedCost(layers=tuple(users), **self._upkeep(size)) for users, size in model.tied)
        self.costs = Costs(layers=tuple(layers), tied=tuple(tied))
        """What the probe would measure, with work in place of time."""

    def ranks(self, choice: Choice) -> list[RankMemory]:
        bounds = list(pairwise(accumulate(choice.layers_per_stage, initial=0)))
        in_flight = peak_activations(choice.schedule, self.costs.of_stages(choice.layers_per_stage))
        stages: list[list[range]] = [[] for _ in choice.schedule.ranks]
        for rank, bound in zip(choice.schedule.placement, bounds, strict=True):
            stages[rank].append(range(*bound))
        return [self._rank(rank, own, int(in_flight[rank] * MIB)) for rank, own in enumerate(stages)]

    def fewest_ranks(self, gpu_bytes: float) -> Choice | None:
        """Return a schedule and a cut for the fewest pipeline ranks that fit GPUs of this size, if any number does."""
        pipeline, limit = self._job.pipeline, (gpu_bytes - _GPU_RESERVE) * _GPU_SHARE
        is_named = pipeline.schedule != "auto" and not (pipeline.plan or is_csv(pipeline.schedule))
        name, sizes = pipeline.schedule if is_named else "1f1b", self.costs.sizes()
        assert pipeline.microbatches
        if max(sizes) * MIB > limit:
            return None
        ranks = max(1, int(sum(layer.state for layer in self.costs.layers) * MIB / limit))
        while stage_count(name, ranks, pipeline.chunks) <= len(sizes):
            schedule = make_schedule(name, ranks, pipeline.microbatches, pipeline.chunks)
            choice = cut_within(Choice(name, schedule, ()), self.costs, self._peaks, limit)
            if max(self._peaks(choice)) <= limit:
                return choice
            ranks += 1
        return None

    def _peaks(self, choice: Choice) -> list[float]:
        return [rank.peak + rank.nccl for rank in self.ranks(choice)]

    def _rank(self, rank: int, stages: Sequence[range], in_flight: int) -> RankMemory:
        job, layers = self._job, self._model.layers
        own = [index for stage in stages for index in stage]
        tied = [size for users, size in self._model.tied if not set(users).isdisjoint(own)]
        weights, gradients, optimizer = held = self._held(
            ParameterSize.total([*tied, *(layers[i].parameters for i in own)])
        )
        cuts = [
            index for stage in stages for index in (stage.start - 1, stage.stop - 1) if 0 <= index < len(layers) - 1
        ]
        buffers = _BUFFERS_AT_A_CUT * sum(layers[index].output for index in cuts)
        activations = in_flight + buffers
        trained = gradients // (1 + (job.data_parallel.ranks > 1))
        saved = (trained if job.workload.huggingface else weights) + optimizer
        peak = sum(held) + activations
        if not self._on_gpu and not (job.steps and job.steps <= job.checkpoint.every_steps):
            peak += saved  # A checkpoint is written from a copy, while training goes on.
        if rank * job.topology.replicas < 2:
            peak = max(peak, self._probe_peak())
        if not self._on_gpu:
            peak += self._model.runtime + _heap_gaps(peak, activations)
        snapshots = (2 + self._on_gpu) * saved
        nccl = self._communicators(own) if self._on_gpu else 0
        return RankMemory(len(own), weights, gradients, optimizer, activations, snapshots, peak, nccl)

    def _communicators(self, own: Sequence[int]) -> int:
        """A rank has two channels at each cut between its layers and another's, and one communicator for each group."""
        job, layers = self._job, set(own)
        neighbours = (other for index in own for other in (index - 1, index + 1))
        cuts = sum(other not in layers and 0 <= other < len(self._model.layers) for other in neighbours)
        shared = {
            tuple(users) for users, _ in self._model.tied if 0 < len(layers.intersection(users)) < len(set(users))
        }
        groups = len(shared) + (job.data_parallel.ranks > 1) + (job.tensor_parallel.ranks > 1)
        return 2 * cuts * (_CHANNEL + _CHANNEL_FOR_A_CTA * job.pipeline.max_ctas) + groups * _GROUP

    def _probe_peak(self) -> int:
        """The first two ranks run every layer in turn, and update a copy of it."""
        peaks = []
        for index, layer in enumerate(self._model.layers):
            size = ParameterSize.total(
                [layer.parameters, *(size for users, size in self._model.tied if index in users)]
            )
            peaks.append(size.weights + size.gradients + max(layer.peak, size.gradients + size.optimizer))
        return max(peaks)

    def _held(self, size: ParameterSize) -> ParameterSize:
        """Replicas have their gradients in flat buckets too, and may share the optimizer's state out."""
        data = self._job.data_parallel
        in_float32 = size.gradients if self._model.freezes_in_bf16 else size.weights
        casts = in_float32 // 2 if self._job.precision == "bf16" and self._job.recompute else 0
        sharers = data.ranks if data.sharding != "none" else 1
        return ParameterSize(size.weights + casts, size.gradients * (1 + (data.ranks > 1)), size.optimizer // sharers)

    def _upkeep(self, size: ParameterSize) -> dict[str, float]:
        return {"update": _WORK_TO_UPDATE_A_BYTE * size.gradients, "state": sum(self._held(size)) / MIB}

    def _is_recomputed(self, index: int) -> bool:
        return self._job.recompute and index < len(self._model.layers) - 1

    def _kept(self, index: int) -> int:
        layer = self._model.layers[index]
        return layer.output if self._is_recomputed(index) else layer.kept
