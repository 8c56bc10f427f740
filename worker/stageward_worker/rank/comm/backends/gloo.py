"""The CPU back end's collectives."""

from typing import Any

import torch

from stageward_worker.rank.comm.backends.base import as_real
from stageward_worker.rank.comm.host_group import HostGroup


class GlooGroup:
    """A `Group` over gloo. Each call blocks until its collective is over, through `HostGroup.wait`."""

    def __init__(self, hosts: HostGroup, group: Any) -> None:
        self._hosts = hosts
        self._group = group

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._hosts.wait(lambda: self._group.allreduce([as_real(tensor)]).wait())

    def reduce(self, tensor: torch.Tensor, root: int) -> None:
        self._hosts.wait(lambda: self._group.reduce(as_real(tensor), root).wait())

    def reduce_scatter(self, flat: torch.Tensor) -> None:
        """Exchange the shares and sum them here. gloo's own is an all-reduce, which moves twice as much."""
        shares = as_real(flat).view(self._group.size(), -1)
        arrived = torch.empty_like(shares)
        self._hosts.wait(lambda: self._group.alltoall_base(arrived, shares, [], []).wait())
        torch.sum(arrived, dim=0, dtype=shares.dtype, out=shares[self._group.rank()])

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        self._hosts.wait(lambda: self._group.broadcast(as_real(tensor), root).wait())

    def all_gather(self, flat: torch.Tensor) -> None:
        """Broadcast each share from its owner. That works in place, whereas gloo's own makes two copies."""
        shares = as_real(flat).chunk(self._group.size())

        def broadcast_shares() -> None:
            broadcasts = [self._group.broadcast(share, root) for root, share in enumerate(shares)]
            for broadcast in broadcasts:
                broadcast.wait()

        self._hosts.wait(broadcast_shares)
