"""How global ranks map to pipeline, data and tensor ranks."""

from collections.abc import Sequence
from typing import NamedTuple


class Topology(NamedTuple):
    """A job's counts of pipeline, data and tensor ranks, and where each global rank lies among them.

    With D data ranks and T tensor ranks, a global rank is `(pipeline * D + data) * T + tensor`.
    """

    pipeline_ranks: int
    data_ranks: int = 1
    tensor_ranks: int = 1

    @property
    def replicas(self) -> int:
        """How many ranks run each list of the plan."""
        return self.data_ranks * self.tensor_ranks

    @property
    def size(self) -> int:
        return self.pipeline_ranks * self.replicas

    def pipeline(self, rank: int) -> int:
        return rank // self.replicas

    def data(self, rank: int) -> int:
        return rank % self.replicas // self.tensor_ranks

    def tensor(self, rank: int) -> int:
        return rank % self.tensor_ranks

    def peer(self, rank: int, pipeline: int) -> int:
        """Return the global rank that has pipeline rank `pipeline`, and the same data and tensor rank as `rank`."""
        return pipeline * self.replicas + rank % self.replicas

    def tensor_group(self, rank: int) -> range:
        first = rank - self.tensor(rank)
        return range(first, first + self.tensor_ranks)

    def data_group(self, rank: int) -> range:
        first = rank - self.data(rank) * self.tensor_ranks
        return range(first, first + self.replicas, self.tensor_ranks)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return a phrase for a message, such as "ranks 0, 1 and 2". A long list is cut short."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 8:
        return f"ranks {', '.join(map(str, ranks[:6]))} and {len(ranks) - 6} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
