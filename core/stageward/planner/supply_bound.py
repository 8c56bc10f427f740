"""A step time that no plan can beat, because too little work has reached the ranks while the pipeline fills.

A micro-batch is in one place at a time, and a slow layer lets the micro-batches pass only one by one. So until enough
gradients are on their way back, some ranks have nothing to do, wherever the layers are.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stageward.planner.placement_bound import LeastCosts
from stageward.plans.costs import Costs


class _Stream(NamedTuple):
    """The earliest times at which the micro-batches can come by: the first, and then one in each `interval`."""

    first_at: float
    interval: float

    def after(self, duration: float) -> "_Stream":
        """Return the stream that leaves an op of this duration."""
        return _Stream(self.first_at + duration, max(self.interval, duration))

    def work_by(self, time: float, duration: float, microbatches: int) -> float:
        """Return how much of an op's work on this stream can be done by `time`."""
        if not duration or time <= self.first_at:
            return 0.0
        whole, rest = divmod(time - self.first_at, max(self.interval, duration))
        return min(whole * duration + min(rest, duration), microbatches * duration)


def supply_bound(costs: Costs, ranks: int, microbatches: int) -> float:
    """Bound the last op's end by the work that must be left at some time, shared evenly among the ranks.

    Any time gives a bound. The best are those at which another gradient leaves the last layer, and more work with it.
    """
    layers = [LeastCosts.of(layer, costs.memory_limit, microbatches) for layer in costs.layers]
    inputs, gradients = _streams(layers, least_transfers=(ranks - 1) * costs.transfer)
    all_work = microbatches * sum(layer.forward + layer.inputs + layer.weights for layer in layers)

    def done_by(time: float) -> float:
        done = 0.0
        for layer, own_inputs, own_gradients in zip(layers, inputs, gradients, strict=True):
            forwards = own_inputs.work_by(time, layer.forward, microbatches)
            backwards = own_gradients.work_by(time, layer.inputs + layer.weights, microbatches)
            done += min(forwards + backwards, max(0.0, time - own_inputs.first_at))
        return done

    leaving = gradients[-1].after(layers[-1].inputs)
    times = [leaving.first_at + index * leaving.interval for index in range(min(microbatches, ranks))]
    return max(time + (all_work - done_by(time)) / ranks for time in times)


def _streams(layers: Sequence[LeastCosts], least_transfers: float) -> tuple[list[_Stream], list[_Stream]]:
    """Return the stream of inputs to each layer, and that of gradients.

    The transfers may come anywhere before the last layer. That one has to run a forward for each of its backwards.
    """
    inputs = [_Stream(0.0, 0.0)]
    for layer in layers[:-1]:
        inputs.append(inputs[-1].after(layer.forward))
    inputs[-1] = _Stream(inputs[-1].first_at + least_transfers, inputs[-1].interval)

    last = layers[-1]
    gradients = [_Stream(inputs[-1].first_at + last.forward, max(inputs[-1].interval, last.forward + last.inputs))]
    for layer in reversed(layers[1:]):
        gradients.append(gradients[-1].after(layer.inputs))
    return inputs, gradients[::-1]
