"""Looks at a job's ranks and at the links between their nodes, and says what is new."""

import asyncio
import os
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from stageward_coordinator import storage
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis import gpus, links
from stageward_coordinator.watchdog.diagnosis.job_view import JobView, NodePair
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.stalls import StallClock
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.inquiry import inquire
from stageward_coordinator.watchdog.jobs.kind import JobKind
from stageward_coordinator.watchdog.jobs.placement import Placement
from stageward_coordinator.watchdog.jobs.readings import NodeReading, RanksOnDemand
from stageward_coordinator.watchdog.jobs.shares import NodeShares
from stageward_coordinator.watchdog.jobs.stacks import StackEvidence, of_many_ranks, read_stacks
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock

_NODES_AT_ONCE = 64
"""Looking at thousands of ranks without a break would hold up requests and heartbeats."""
_WITNESSES = 2
"""How many nodes outside the job help to try its links."""
_KEEP_TRYING_S = 3.0
"""How long the agents go on trying each other after the last cause for suspicion."""
_MOST_STACKS = 64


class Observer:
    """Gathers all that the diagnosis reads about one job, and the stacks that go into an incident."""

    def __init__(
        self, stored: StoredJob, kind: JobKind[Any], placement: Placement, nodes: Nodes, clock: AwakeClock
    ) -> None:
        self._stored = stored
        self._kind = kind
        self._placement = placement
        self._nodes = nodes
        self._clock = clock
        state = kind.capabilities.state
        self._progress_file = _GrowingFile(state.progress_file, clock) if state else None
        self._stall = StallClock()
        self._pairs: set[NodePair] = set()
        self._suspicious_at = 0.0
        self._readings: list[NodeReading] = []
        self._diagnosed: JobView = kind.view([])
        """The view that the last diagnosis was made from."""

    async def read_ranks(self, order: pb.Order) -> JobView:
        """Return a view of the job, as it is now under this order."""
        job = await self._view(in_force=(order.attempt, order.kind))
        job.stalled_s = self._stall.stalled_s(job, self._clock.now())
        job.warm_up_s = self._stored.supervision.warm_up_s
        job.links = self._nodes.links(self._pairs)
        job.health_of = self._nodes.health_of
        if self._progress_file and any(view.node_may_be_gone for view in job.unusual):
            job.output_still_s = await self._progress_file.still_s()
        return job

    async def _view(self, in_force: tuple[int, int]) -> JobView:
        """Return a view in which the reports have been read of those nodes that have no summary."""
        shares = self._placement.by_node()
        self._readings = self._read_nodes(shares, in_force)
        advances = []
        unsummarised = []
        for reading in self._readings:
            advance = reading.advance
            if advance:
                advances.append(advance)
            else:
                unsummarised.append(reading)
        notable: list[RankView] = []
        for count, reading in enumerate(unsummarised, start=1):
            notable += reading.views.values()
            if count % _NODES_AT_ONCE == 0:
                await asyncio.sleep(0)
        notable.sort(key=attrgetter("rank"))
        job: JobView = self._kind.view(RanksOnDemand(shares, self._readings) if advances else notable)
        job.notable = notable
        job.advances = advances
        job.nodes = [share.node for share in shares.shares]
        return job

    def _read_nodes(self, shares: NodeShares, in_force: tuple[int, int]) -> list[NodeReading]:
        """Return a reading for each share. That of a node with no new heartbeat is used again."""
        readings = []
        for share, reading in zip_longest(shares.shares, self._readings[: len(shares.shares)]):
            node = self._nodes.by_name.get(share.node)
            if node and node.record.instance != share.instance:
                node = None
            if not (reading and reading.is_of(share, node, in_force)):
                reading = NodeReading(self._stored.record.id, share, node, in_force)
            reading.age(node)
            readings.append(reading)
        return readings

    def diagnose(self, job: JobView) -> links.Review:
        """Ask the kind for its verdict, and have the agents try their links while the network may be at fault."""
        self._diagnosed = job
        diagnosis = self._kind.diagnose(job)
        if len(self._nodes.by_name) > 1 and links.is_suspicious(job, diagnosis):
            self._suspicious_at = self._clock.now()
            witnesses = self._placement.other_nodes()[:_WITNESSES]
            self._watch(self._pairs | links.pairs_to_try(job, diagnosis, [node.name for node in witnesses]))
            job.links = self._nodes.links(self._pairs)
        elif self._clock.now() - self._suspicious_at > _KEEP_TRYING_S:
            self.stop_watching()
        review = links.review(job, diagnosis)
        return review if review.diagnosis else review._replace(diagnosis=gpus.unnoticed_fault(job))

    def stop_watching(self) -> None:
        self._watch(set())

    async def with_evidence(self, diagnosis: Diagnosis) -> Diagnosis:
        """Return the diagnosis with its cause, stacks, the nodes of the ranks involved, and their last output."""
        diagnosis = await inquire(self._stored.record, self._diagnosed, diagnosis, self._nodes, self._clock)
        incident = diagnosis.incident.model_copy()
        if not incident.stack:
            incident.stack, incident.stacks = await self._read_stacks(diagnosis)
        if incident.kind == "rank_died" and incident.exit_code is None and not incident.node_of_rank:
            incident.exit_code = self._diagnosed.ranks[diagnosis.culprits[0]].state.exit_code
        involved = [] if incident.rank is None else [incident.rank]
        for wait in incident.waits:
            involved += [wait.rank, wait.on_rank]
        if incident.node_of_rank:  # The kind has numbers of its own for these ranks.
            involved = []
        else:
            incident.node_of_rank = {rank: self._placement.ranks[rank].node for rank in involved}
        history = self._stored.history
        if incident.rank is None:
            incident.log_tail = history.tail_of_all(set(involved) or range(len(self._placement.ranks)))
        else:
            incident.log_tail = history.tail(diagnosis.culprits[0])
        return replace(diagnosis, incident=incident)

    async def _read_stacks(self, diagnosis: Diagnosis) -> StackEvidence:
        """Ask the agents for the stacks that could explain an incident, for which the ranks have sent none."""
        incident = diagnosis.incident
        if incident.kind == "unexplained_stall":
            stacks = await read_stacks(self._placement.ranks, self._nodes)
            stacks.sort(key=lambda shared: set(shared.ranks).isdisjoint(diagnosis.culprits))
            return of_many_ranks(stacks[:_MOST_STACKS])
        if incident.rank is not None and incident.kind in ("stuck_transfer", "stuck_compute", "rank_frozen"):
            return await self._placement.read_stack(diagnosis.culprits[0])
        return StackEvidence("", [])

    def _watch(self, pairs: set[NodePair]) -> None:
        if pairs != self._pairs:
            self._pairs = pairs
            self._nodes.watch(self._stored.record.id, pairs)


class _GrowingFile:
    """Tells how long ago a file was last seen to grow. The coordinator need not be able to see it at all."""

    def __init__(self, path: str, clock: AwakeClock) -> None:
        self._path = path
        self._clock = clock
        self._size = 0
        self._grew_at = -float("inf")
        self._asking: Future[int] | None = None

    async def still_s(self) -> float:
        # If the last call has not returned, the storage hangs, and there is no use in another.
        if self._asking is None or self._asking.done():
            with suppress(OSError):  # This includes the time-out.
                self._asking = storage.begin(lambda: _fresh_size(self._path))
                size = await asyncio.wait_for(asyncio.wrap_future(self._asking), deadlines.STORAGE_S)
                if size != self._size:
                    self._size = size
                    self._grew_at = self._clock.now()
        return self._clock.now() - self._grew_at


def _fresh_size(path: str) -> int:
    # NFS answers `stat` from its cache for up to a minute, but asks the server whenever a file is opened.
    with open(path, "rb") as file:
        return os.fstat(file.fileno()).st_size
