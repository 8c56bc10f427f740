"""Times calls on a machine whose speed is not steady, for the host and for its GPU apart."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from stageward_worker.private_torch import sleep_kernel, sleep_kernels
from stageward_worker.rank.comm.devices import synchronize

Call = Callable[[], object]

RUNS = range(3, 8)
"""How often a call is timed. With fewer than three runs, a first one on untouched memory would shift the median."""
_ENOUGH_S = 0.02
_STEADY = 1.15
"""The times count as steady if their medians are within this factor of their least."""
_LONGEST_HICCUP = 2
"""As a multiple of the median. Whatever takes longer, such as a compilation, is unlikely to happen again."""
_HEAD_START = 2
"""As a multiple of the host's time for a call. It leaves room for a slower run, and for a GPU with a faster clock."""
_LONGEST_HEAD_START_S = 0.05
"""A host has filled the GPU's queue of launches by then, so in a step it is no further ahead either."""
_GPU_CYCLES_PER_S = 2e9


class Duration(NamedTuple):
    """The seconds that the host takes to make a call, and that the GPU takes for it if the host is ahead.

    On the CPU it is all the host's.
    """

    host_s: float
    device_s: float = 0.0

    @property
    def working_s(self) -> float:
        """The time of the processor that does the work, which leaves out a GPU's launches."""
        return self.device_s or self.host_s

    def less_on_host(self, seconds: float) -> "Duration":
        return Duration(max(0.0, self.host_s - seconds), self.device_s)


Timings = list[tuple[Duration, ...]]
"""For each of some calls, what it took in each run."""


def timed_runs(device: torch.device, *calls: Call, runs: range = RUNS, before: Call = lambda: None) -> Timings:
    """Make the calls in turn, several times over, and return each one's times.

    The fewest `runs` are made if the times are long enough and agree, and otherwise more. `before` is not timed.
    """
    samples: list[list[Duration]] = []
    while len(samples) < runs.start or (len(samples) < runs.stop - 1 and not _are_enough(samples)):
        samples.append(_one_run(device, calls, before))
    return list(zip(*samples, strict=True))


def typical_times(device: torch.device, *calls: Call, runs: range = RUNS) -> list[float]:
    """Return each call's seconds, for the host or for the GPU, whichever takes longer."""
    return [max(median_of(durations)) for durations in timed_runs(device, *calls, runs=runs)]


def median_of(durations: Iterable[Duration]) -> Duration:
    return Duration(*map(statistics.median, zip(*durations, strict=True)))


def are_alike(ones: Timings, others: Timings) -> bool:
    """Whether two timings of the same calls differ by no more than steady times do."""
    totals = [sum(max(median_of(durations)) for durations in timings) for timings in (ones, others)]
    return max(totals) <= _STEADY * min(totals)


def mean_to_median(times_by_call: Iterable[Sequence[float]]) -> float:
    """Return how much longer these calls take on average than their medians say.

    Medians compare layers best, but a step adds up its ops with all their hiccups.
    """
    total_of_means = 0.0
    total_of_medians = 0.0
    for times in times_by_call:
        median = statistics.median(times)
        total_of_medians += median
        total_of_means += statistics.mean(min(time_s, _LONGEST_HICCUP * median) for time_s in times)
    return total_of_means / total_of_medians if total_of_medians else 1.0


def _one_run(device: torch.device, calls: Sequence[Call], before: Call) -> list[Duration]:
    """On a GPU the calls are made twice, since one that waits for the device would count a head start as the host's."""
    host_times_s = [_host_time_s(device, call, before) for call in calls]
    if device.type != "cuda":
        return list(map(Duration, host_times_s))
    pairs = zip(calls, host_times_s, strict=True)
    return [Duration(host_s, _device_time_s(call, before, host_s)) for call, host_s in pairs]


def _host_time_s(device: torch.device, call: Call, before: Call) -> float:
    before()
    synchronize(device)
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def _device_time_s(call: Call, before: Call, host_s: float) -> float:
    """Keep the GPU busy while the host launches the call's kernels, as earlier ops do in a step, and time those.

    A call that waits for the device loses that head start, here as in a step, and the GPU's idling after it counts.
    """
    sleep_kernels.try_out()
    if sleep_kernels.holds:
        head_start_s = min(_HEAD_START * host_s, _LONGEST_HEAD_START_S)
        sleep_kernel(int(head_start_s * _GPU_CYCLES_PER_S))()
    before()
    stream = torch.cuda.current_stream()
    began = stream.record_event(torch.cuda.Event(enable_timing=True))
    call()
    ended = stream.record_event(torch.cuda.Event(enable_timing=True))
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000


def _are_enough(samples: list[list[Duration]]) -> bool:
    """Whether the samples are long and steady enough.

    Noise only ever adds time, so medians far above the least times are themselves disturbed.
    """
    times_by_call = [list(map(max, durations)) for durations in zip(*samples, strict=True)]
    is_steady = sum(map(statistics.median, times_by_call)) <= _STEADY * sum(map(min, times_by_call))
    return is_steady and sum(map(sum, times_by_call)) >= _ENOUGH_S
