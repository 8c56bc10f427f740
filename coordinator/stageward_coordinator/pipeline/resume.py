"""Decides where training goes on from, given the state that each rank and each node holds. It does no I/O."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from stageward_proto import control_pb2 as pb


class Holding(NamedTuple):
    """One snapshot of one rank, on a node that can hand it out."""

    snapshot: pb.HeldSnapshot
    node: str
    address: str


class WholeSnapshot(NamedTuple):
    """A snapshot of which every rank's part is somewhere."""

    id: pb.SnapshotId
    holdings: list[Holding]
    """These are in the order of preference."""

    def sources(self, nodes: Sequence[str] = ()) -> dict[int, str]:
        """Return where each rank is to fetch its part. `nodes` has each rank's node, whose own slots need no fetch."""
        sources = {holding.snapshot.rank: holding.address for holding in reversed(self.holdings)}
        for snapshot, node, address in self.holdings:
            if snapshot.rank < len(nodes) and nodes[snapshot.rank] == node:
                sources[snapshot.rank] = address
        for snapshot, node, _ in self.holdings:
            if snapshot.rank < len(nodes) and nodes[snapshot.rank] == node and not snapshot.is_copy:
                sources.pop(snapshot.rank, None)
        return sources


def last_commit(ranks: Sequence[pb.HeldState]) -> pb.Commit | None:
    """Return the newest commit, if every rank has it or can catch up with it."""
    if all(held.HasField("committed") for held in ranks):
        newest = max((held.committed for held in ranks), key=lambda commit: commit.step)
        # A step is finished once any rank has committed it. The others still hold its gradients.
        if all(held.committed.step + held.gradients >= newest.step for held in ranks):
            return newest
    return None


def newest_snapshot(holdings: Iterable[Holding], ranks_in: Callable[[int], int]) -> WholeSnapshot | None:
    """`ranks_in` tells how many ranks the job had in an attempt, or 0 if that attempt's snapshots are of no use."""
    by_id: dict[tuple[int, int], list[Holding]] = {}
    for holding in holdings:
        by_id.setdefault((holding.snapshot.id.attempt, holding.snapshot.id.step), []).append(holding)
    for (attempt, step), found in sorted(by_id.items(), reverse=True, key=lambda item: item[0]):
        if {holding.snapshot.rank for holding in found} == set(range(ranks_in(attempt))):
            return WholeSnapshot(pb.SnapshotId(step=step, attempt=attempt), found)
    return None
