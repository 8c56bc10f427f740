"""Works out what each layer's ops take within a step, from their times for the host and for the GPU.

The host launches kernels ahead of the GPU, so an op in which it falls behind costs nothing if it catches up in another.
A layer therefore takes the larger of the two totals over its forward and its backward. Other layers could hide more of
the host's time, but which of them share its rank is not known yet.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from stageward_worker.rank.profiling.timing import Duration, Timings, mean_to_median, median_of


class OpTimes(NamedTuple):
    """The seconds of a layer's ops, named as in its `LayerCost`."""

    forward: float
    backward: float
    backward_input: float
    backward_weight: float


def op_times(layers: Sequence[Timings], overhead: Duration) -> tuple[list[OpTimes], float]:
    """Return each layer's times, and the seconds that a stage adds to each of its ops.

    A layer's timings are of a forward and a backward, and perhaps of another forward and the halves of its backward.
    Each was a stage of its own, so its host's times include the `overhead`.
    """
    calls = [durations for timings in layers for durations in timings]
    host_noise = mean_to_median([duration.host_s for duration in durations] for durations in calls)
    device_noise = mean_to_median([duration.device_s for duration in durations] for durations in calls)

    def expected(durations: Sequence[Duration]) -> Duration:
        median = median_of(durations)
        return Duration(median.host_s * host_noise, median.device_s * device_noise).less_on_host(overhead.host_s)

    expected_by_layer = [list(map(expected, timings)) for timings in layers]
    # A stage's own time on the host is hidden too, where its layers leave the host ahead.
    host_bound_share = statistics.mean(_is_bound_by_host(durations) for durations in expected_by_layer)
    overhead_s = overhead.device_s + host_bound_share * _lag_s(overhead)
    return list(map(_of_layer, expected_by_layer)), overhead_s


def _of_layer(durations: Sequence[Duration]) -> OpTimes:
    forward_s, backward_s = _overlapped(durations[:2])
    if not durations[2:]:
        return OpTimes(forward_s, backward_s, backward_s, 0.0)
    second_forward_s, input_s, weight_s = _overlapped(durations[2:])
    return OpTimes((forward_s + second_forward_s) / 2, backward_s, input_s, weight_s)


def _overlapped(ops: Sequence[Duration]) -> list[float]:
    """Return the seconds of ops that take turns. What the GPU waits for the host goes to those in which that lags."""
    waiting_s = sum(op.host_s - op.device_s for op in ops)
    waited_share = waiting_s / sum(map(_lag_s, ops)) if waiting_s > 0 else 0.0
    return [op.device_s + waited_share * _lag_s(op) for op in ops]


def _is_bound_by_host(ops: Sequence[Duration]) -> bool:
    return sum(op.host_s for op in ops) >= sum(op.device_s for op in ops)


def _lag_s(op: Duration) -> float:
    return max(0.0, op.host_s - op.device_s)
