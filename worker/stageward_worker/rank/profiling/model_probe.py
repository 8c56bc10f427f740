"""Measures a model's layers one at a time, and turns the measurements into the planner's `Costs`."""

import statistics
from typing import Any, NamedTuple

from torch import nn

from stageward.plans.costs import Costs, LayerCost, TiedCost
from stageward_worker.rank.comm.messages import Buffer, Message
from stageward_worker.rank.parallel.tensor import split_layer
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.building import tied_parameter
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.pipeline.stages.stage import Stage
from stageward_worker.rank.profiling.layer_probe import KnownTimings, LayerProbe, left_as_found, packed, plain_context
from stageward_worker.rank.profiling.link_probe import LinkTimes
from stageward_worker.rank.profiling.op_times import op_times
from stageward_worker.rank.profiling.timing import Duration, Timings, median_of, timed_runs
from stageward_worker.rank.speed.layers import sped_up
from stageward_worker.workloads.contract import layer_of


class LayerMeasurements(NamedTuple):
    """The costs without those of the link, and the sizes with which to measure that."""

    costs: Costs
    message_bytes: int
    tied_bytes: list[int]
    """For each group of tied parameters, the size of its gradient."""
    trained_bytes: list[int]
    """For each layer, the size of its other gradients."""

    @property
    def largest_gradient_bytes(self) -> int:
        return max([*self.tied_bytes, *self.trained_bytes], default=0)

    def with_link(self, link: LinkTimes, context: RankContext) -> Costs:
        """Return the costs with the times of the transfers, of the sums of gradients, and of the commit."""
        replicas = context.job.data_parallel.ranks
        # An all-reduce over n ranks moves 2 (n - 1) / n times the size, which for the two that were timed is once.
        replica_sum_s_per_byte = link.sum_per_byte * 2 * (replicas - 1) / replicas
        commit_s = link.least_sum
        if replicas > 1:
            replica_sum_s_per_byte += link.copy_per_byte
            commit_s += link.least_sum
        # On the CPU a sum takes the cores that compute, so no backward hides it.
        is_overlapped = context.job.data_parallel.overlap and context.device.type == "cuda"

        layers = []
        for layer, size in zip(self.costs.layers, self.trained_bytes, strict=True):
            sum_s = size * replica_sum_s_per_byte
            if is_overlapped:
                sum_s -= layer.whole_backward
            layers.append(layer.model_copy(update={"sum": max(0.0, sum_s)}))
        tied = []
        for cost, size in zip(self.costs.tied, self.tied_bytes, strict=True):
            sum_s = 2 * link.least_sum + size * link.sum_per_byte
            update_s = cost.update + size * replica_sum_s_per_byte
            tied.append(cost.model_copy(update={"sum": sum_s, "update": update_s}))
        return self.costs.model_copy(
            update={"layers": tuple(layers), "tied": tuple(tied), "transfer": link.transfer, "commit": commit_s}
        )


class ModelProbe:
    """Is given the layers in order, and measures each on the output of the one before."""

    def __init__(self, context: RankContext, batch: Batch, *, split: bool) -> None:
        """With `split`, the two halves of a split backward are timed too."""
        self._context = context
        self._batch = batch
        self._split = split
        self.next_input: Buffer | None = None
        """The output of the last layer that was measured."""
        self._layer_costs: list[dict[str, float]] = []
        self._timings: list[Timings] = []
        self._known_timings: KnownTimings = {}
        self._op_overheads: list[Duration] = []
        self._output_bytes: list[int] = []
        self._trained_bytes: list[int] = []
        # These two go by the first name of each group of tied parameters.
        self._tied_costs: dict[str, dict[str, float]] = {}
        self._tied_bytes: dict[str, int] = {}

    def measure_layer(self, index: int, layer: nn.Module) -> None:
        context = self._context
        tied_names = [name for name in set(context.workload.tied.values()) if layer_of(name) == index]
        self._note_tied_bytes(index, layer)
        with left_as_found(layer, context.findings.changed_in_forward, index):
            split_layer(index, layer, context.workload.tensor_parallel, context.tensor_group)
            probe = LayerProbe(index, layer, self.next_input, context, self._batch)
            with sped_up(index, layer, context):
                self._layer_costs.append(probe.measure(self._known_timings, split=self._split))
            self._timings.append(probe.timings)
            self._trained_bytes.append(probe.trained_bytes())
            for name in tied_names:
                self._tied_costs[name] = probe.parameter_costs({name})
        self.next_input = probe.output
        if probe.output:
            self._output_bytes.append(probe.output.layout.nbytes)
            self._op_overheads.append(_op_overhead(index, probe.output, context, self._batch))

    def measurements(self) -> LayerMeasurements:
        times, overhead_s = op_times(self._timings, overhead=min(self._op_overheads, default=Duration(0.0)))
        layers = [LayerCost(**costs, **ops._asdict()) for costs, ops in zip(self._layer_costs, times, strict=True)]
        tied_names = sorted(self._tied_costs)
        tied = tuple(map(self._tied_cost, tied_names))
        names = tuple(self._context.workload.layer_names) or None
        return LayerMeasurements(
            Costs(layers=tuple(layers), names=names, op_overhead=overhead_s, tied=tied),
            message_bytes=int(statistics.median(self._output_bytes or [0])),
            tied_bytes=[self._tied_bytes[name] for name in tied_names],
            trained_bytes=self._trained_bytes,
        )

    def _note_tied_bytes(self, index: int, layer: nn.Module) -> None:
        for name, first_name in self._context.workload.tied.items():
            if layer_of(name) == index:
                parameter = tied_parameter(layer, name)
                self._tied_bytes[first_name] = parameter.nbytes if parameter.requires_grad else 0

    def _tied_cost(self, first_name: str) -> TiedCost:
        tied = self._context.workload.tied
        layers = tuple(layer_of(name) for name in tied if tied[name] == first_name)
        return TiedCost(layers=layers, sum=0, **self._tied_costs[first_name])


class _PassOn(nn.Module):
    """A layer that computes nothing, so that timing it gives the overhead of an op."""

    def forward(self, *values: Any) -> tuple[Any, ...]:
        return values


def _op_overhead(index: int, source: Buffer, context: RankContext, batch: Batch) -> Duration:
    """Return the mean time of a forward and a backward of a stage that computes nothing."""
    stage = Stage({index: _PassOn()}, plain_context(context))
    target = Buffer(context.device, [])
    slots = zip(source.views, source.layout.slots, strict=True)
    differentiable = tuple(view for view, slot in slots if slot.requires_grad)
    gradient = packed(Message.of(differentiable, context.device), context.device)

    def forward_and_backward() -> None:
        message = stage.forward(batch, 0, source)
        assert message
        target.pack(message)
        target.pack(stage.backward(0, gradient, split=False))

    (both,) = map(median_of, timed_runs(context.device, forward_and_backward))
    return Duration(both.host_s / 2, both.device_s / 2)
