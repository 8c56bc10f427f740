"""Finds a job's newest whole snapshot, in what each node says that it holds. It does no I/O."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from stageward_coordinator.watchdog.nodes.registry import Node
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
        node_of_rank = dict(enumerate(nodes))
        local = [holding for holding in self.holdings if node_of_rank.get(holding.snapshot.rank) == holding.node]
        for holding in local:  # A copy on the rank's own node is the nearest to fetch.
            sources[holding.snapshot.rank] = holding.address
        for holding in local:
            if not holding.snapshot.is_copy:
                sources.pop(holding.snapshot.rank, None)
        return sources


def holdings_of(job: str, nodes: Iterable[Node]) -> list[Holding]:
    """Return the parts of the job's snapshots that can be had.

    A node that is cut off cannot hand anything out, and any other that is quarantined comes last.
    """
    holdings = []
    for node in sorted(nodes, key=lambda node: node.record.quarantine is not None):
        quarantine = node.record.quarantine
        if node.present and not (quarantine and quarantine.unreachable):
            held = [snapshot for snapshot in node.heartbeat.snapshots if snapshot.job == job]
            holdings += [Holding(snapshot, node.name, node.peer_address) for snapshot in held]
    return holdings


def newest_snapshot(holdings: Iterable[Holding], ranks_in: Callable[[int], int]) -> WholeSnapshot | None:
    """Return the newest snapshot of which every rank's part is among the holdings.

    `ranks_in` tells how many ranks the job had in an attempt, or 0 if that attempt's snapshots are of no use.
    """
    by_id: dict[tuple[int, int], list[Holding]] = {}
    for holding in holdings:
        by_id.setdefault((holding.snapshot.id.attempt, holding.snapshot.id.step), []).append(holding)
    for attempt, step in sorted(by_id, reverse=True):
        parts = by_id[attempt, step]
        if {holding.snapshot.rank for holding in parts} == set(range(ranks_in(attempt))):
            return WholeSnapshot(pb.SnapshotId(step=step, attempt=attempt), parts)
    return None
