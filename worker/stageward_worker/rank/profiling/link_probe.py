"""Times transfers and sums between ranks 0 and 1, which stand for all pairs of ranks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from stageward.streams import CollectiveKind
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.groups import MonitoredGroup
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.profiling.timing import median_of, timed_runs

_LARGEST_SAMPLE_BYTES = 32 << 20


class LinkTimes(NamedTuple):
    """The times of the link between two ranks, in seconds. With one rank they are all 0."""

    transfer: float = 0.0
    least_sum: float = 0.0
    """An all-reduce of one number."""
    sum_per_byte: float = 0.0
    copy_per_byte: float = 0.0
    """Moving a gradient into its bucket."""


def measure_link(
    backend: Backend, hosts: HostGroup, progress: Progress, message_bytes: int, gradient_bytes: int
) -> LinkTimes:
    """Measure with messages and gradients of these sizes. Every rank of the probe calls it, and gets rank 0's times."""
    # Both ranks have to use the same sizes, even if a workload's shapes are random.
    sizes = hosts.gather("the probe", torch.tensor([message_bytes, gradient_bytes]))
    message_bytes, gradient_bytes = sizes.amax(0).tolist()
    times = LinkTimes()
    if hosts.size > 1 and hosts.rank < 2:
        times = _time_link(backend, hosts.rank, progress, message_bytes, gradient_bytes)
    times_by_rank = hosts.gather("the probe", torch.tensor(times))
    return LinkTimes(*times_by_rank[0].tolist())


def _time_link(backend: Backend, rank: int, progress: Progress, message_bytes: int, gradient_bytes: int) -> LinkTimes:
    device = backend.device
    wires = [
        backend.wire("the link from rank 0 to rank 1", 0, 1),
        backend.wire("the link from rank 1 to rank 0", 1, 0),
    ]
    peers = MonitoredGroup(backend, progress, "the probe", (0, 1))
    message = torch.zeros(max(1, message_bytes), dtype=torch.uint8, device=device)
    gradient_elements = max(1, min(gradient_bytes, _LARGEST_SAMPLE_BYTES) // 4)
    gradient, bucket = torch.zeros(2, gradient_elements, device=device)

    def there_and_back(message: torch.Tensor) -> None:
        for sender, wire in enumerate(wires):
            if rank == sender:
                wire.send(message)
            else:
                wire.receive(message)

    def run(call: Callable[[torch.Tensor], None], tensor: torch.Tensor) -> None:
        peers.run(CollectiveKind.OUTSIDE_STEP, "measuring the link", call, tensor)
        if device.type != "cuda":  # A GPU's events time it, without the host's time to notice its end.
            peers.settle()

    timings = timed_runs(
        device,
        partial(run, there_and_back, message),
        partial(run, peers.communicator.all_reduce, gradient[:1]),
        partial(run, peers.communicator.all_reduce, gradient),
        lambda: bucket.copy_(gradient).sum(),
        runs=range(5, 6),
        before=partial(meet, peers, device),
    )
    peers.settle()
    round_trip, least_sum, large_sum, copy = map(median_of, timings)
    return LinkTimes(
        transfer=round_trip.working_s / 2,
        least_sum=max(least_sum),
        sum_per_byte=max(0.0, large_sum.working_s - least_sum.working_s) / gradient.nbytes,
        copy_per_byte=copy.working_s / gradient.nbytes,
    )


def meet(peers: MonitoredGroup, device: torch.device) -> None:
    """Let the group's GPUs wait for each other, so that none times its wait for another's longer head start."""
    if device.type == "cuda":
        token = torch.zeros(1, device=device)
        peers.run(CollectiveKind.OUTSIDE_STEP, "meeting before a timed run", peers.communicator.all_reduce, token)
