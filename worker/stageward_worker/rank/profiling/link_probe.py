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
from stageward_worker.rank.profiling.timing import typical_times

_LARGEST_SAMPLE_BYTES = 32 << 20


class LinkTimes(NamedTuple):
    """In seconds. With one rank they are all 0."""

    transfer: float = 0.0
    least_sum: float = 0.0
    """An all-reduce of one number."""
    sum_per_byte: float = 0.0
    copy_per_byte: float = 0.0
    """Moving a gradient into its bucket."""


def measure_link(
    backend: Backend, hosts: HostGroup, progress: Progress, message_bytes: int, gradient_bytes: int
) -> LinkTimes:
    device = backend.device
    # Both ranks have to use the same sizes, even if a workload's shapes are random.
    sizes = hosts.gather("the probe", torch.tensor([message_bytes, gradient_bytes]))
    message_bytes, gradient_bytes = sizes.amax(0).tolist()
    times = LinkTimes()
    if hosts.size > 1 and hosts.rank < 2:
        wires = [backend.wire(f"the link from rank {a} to rank {b}", a, b) for a, b in ((0, 1), (1, 0))]
        peers = MonitoredGroup(backend, progress, "the probe", (0, 1))
        message = torch.zeros(max(1, message_bytes), dtype=torch.uint8, device=device)
        sample, bucket = torch.zeros(2, max(1, min(gradient_bytes, _LARGEST_SAMPLE_BYTES) // 4), device=device)

        def there_and_back(message: torch.Tensor) -> None:
            for sender, wire in enumerate(wires):
                (wire.send if hosts.rank == sender else wire.receive)(message)

        def run(call: Callable[[torch.Tensor], None], tensor: torch.Tensor) -> None:
            peers.run(CollectiveKind.OUTSIDE_STEP, "measuring the link", call, tensor)
            peers.settle()

        sums = [partial(run, peers.communicator.all_reduce, tensor) for tensor in (sample[:1], sample)]
        round_trip, least, summing, copying = typical_times(
            device, partial(run, there_and_back, message), *sums, lambda: bucket.copy_(sample).sum(), runs=range(5, 6)
        )
        times = LinkTimes(round_trip / 2, least, max(0.0, summing - least) / sample.nbytes, copying / sample.nbytes)
    return LinkTimes(*hosts.gather("the probe", torch.tensor(times))[0].tolist())
