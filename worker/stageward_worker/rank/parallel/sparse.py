"""Keeps sparse gradients sparse across a sum over ranks.

They are summed as dense tensors, and with them goes a count of the ranks that have each row. A row that is present but
zero is not the same as an absent one: `SparseAdam` decays the moments of the first alone.
"""

from collections.abc import Iterable, Mapping

import torch

from stageward.streams import CollectiveKind
from stageward_worker.private_torch import raw_indices
from stageward_worker.rank.comm.groups import MonitoredGroup
from stageward_worker.rank.parallel.sharding import Sharding


class SparseRows:
    """The rows that one step's sparse gradients have. Make it before the first sum."""

    def __init__(self, sharding: Sharding, sparse: Mapping[str, int]) -> None:
        self._sharding = sharding
        self._counts: dict[str, torch.Tensor] = {}
        self._summed: set[str] = set()
        for name in sparse.keys() & sharding.trainable.keys():
            parameter = sharding.trainable[name]
            counts = parameter.new_zeros(parameter.shape[: sparse[name]], dtype=torch.int32)
            self._counts[name] = counts
            if parameter.grad is not None:
                rows = tuple(raw_indices(parameter.grad)) if parameter.grad.is_sparse else ...
                counts[rows] = counts.new_ones(())

    def add_up(self, peers: MonitoredGroup, names: Iterable[str]) -> None:
        for name in sorted(self._counts.keys() & set(names)):
            purpose = f"the sum of the rows of {name}"
            peers.run(CollectiveKind.GRADIENTS, purpose, peers.communicator.all_reduce, self._counts[name])
            self._summed.add(name)

    def make_sparse(self) -> None:
        """Turn the summed gradients back. This is valid only after a drain."""
        for name in self._summed & self._sharding.shards.keys():
            shard, elements = self._sharding.shards[name]
            whole = self._sharding.trainable[name]
            if shard.grad is None:
                continue
            present = self._counts[name] > 0
            if shard is not whole:  # A run of elements has no rows, so each element is present or not.
                by_element = present.view(-1).repeat_interleave(whole.numel() // present.numel())
                present = by_element[elements.start : elements.stop].view(shard.shape)
            shard.grad = torch.sparse_coo_tensor(
                present.nonzero().T, shard.grad[present], shard.shape, check_invariants=False, is_coalesced=True
            )
