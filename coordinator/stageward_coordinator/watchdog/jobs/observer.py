"""Looks at a job's ranks and at the links between their nodes, and says what is new."""

import asyncio
import os
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stageward_coordinator import storage
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis import links
from stageward_coordinator.watchdog.diagnosis.job_view import JobView, NodePair
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.stalls import StallClock
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.kind import JobKind
from stageward_coordinator.watchdog.jobs.placement import Placement
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock

_RANKS_AT_ONCE = 512
"""Looking at thousands of ranks without a break would hold up requests and heartbeats."""
_WITNESSES = 2
_KEEP_TRYING_S = 3.0
"""How long the agents go on trying each other after the last cause for suspicion."""
_MOST_STACKS = 64


class Observer:
    """Gathers all that the diagnosis reads about one job, and the stacks that go into an incident."""

    def __init__(
        self, stored: StoredJob, kind: JobKind[Any], placement: Placement, nodes: Nodes, clock: AwakeClock
    ) -> None:
        self._stored, self._kind, self._placement, self._nodes, self._clock = stored, kind, placement, nodes, clock
        self._output, self._stall = _GrowingFile(kind.progress_file, clock), StallClock()
        self._pairs: set[NodePair] = set()
        self._suspicious_at = 0.0
        self._views: list[RankView] = []

    async def read_ranks(self, order: pb.Order) -> JobView:
        ranks: list[RankView] = []
        in_force, earlier = (order.attempt, order.kind), self._views
        for rank, observation in enumerate(self._placement.observations()):
            if rank and rank % _RANKS_AT_ONCE == 0:
                await asyncio.sleep(0)
            if rank < len(earlier) and (view := earlier[rank]).state is observation.state and view.order == in_force:
                view.age(observation)
            else:
                view = RankView(rank, observation, in_force)
            ranks.append(view)
        self._views = ranks
        job: JobView = self._kind.view(ranks)
        job.stalled_s = self._stall.stalled_s(job, self._clock.now())
        job.warm_up_s, job.links = self._stored.supervision.warm_up_s, self._nodes.links(self._pairs)
        if any(view.node_may_be_gone for view in job.unusual):
            job.output_still_s = await self._output.still_s()
        return job

    def diagnose(self, job: JobView) -> links.Review:
        diagnosis = self._kind.diagnose(job)
        if len(self._nodes.by_name) > 1 and links.is_suspicious(job, diagnosis):
            self._suspicious_at = self._clock.now()
            witnesses = self._placement.other_nodes()[:_WITNESSES]
            self._watch(self._pairs | links.pairs_to_try(job, diagnosis, [node.name for node in witnesses]))
            job.links = self._nodes.links(self._pairs)
        elif self._clock.now() - self._suspicious_at > _KEEP_TRYING_S:
            self.stop_watching()
        return links.review(job, diagnosis)

    def stop_watching(self) -> None:
        self._watch(set())

    async def with_evidence(self, diagnosis: Diagnosis) -> Diagnosis:
        incident, read_stack = diagnosis.incident.model_copy(), self._placement.read_stack
        if incident.stack:
            pass  # The ranks have sent theirs.
        elif incident.kind == "unexplained_stall":
            ranks = list(dict.fromkeys([*diagnosis.culprits, *range(len(self._placement.ranks))]))[:_MOST_STACKS]
            stacks = await asyncio.gather(*(read_stack(rank, deadlines.ALL_STACKS_S) for rank in ranks))
            incident.stack = "\n\n".join(f"Rank {rank}:\n{stack}" for rank, stack in zip(ranks, stacks, strict=True))
        elif incident.rank is not None and incident.kind in ("stuck_transfer", "stuck_compute", "rank_frozen"):
            incident.stack = await read_stack(incident.rank)
        involved = [incident.rank, *(rank for wait in incident.waits for rank in (wait.rank, wait.on_rank))]
        incident.node_of_rank = {rank: self._placement.ranks[rank].node for rank in involved if rank is not None}
        history = self._stored.history
        if incident.rank is None:
            incident.log_tail = history.tail_of_all(incident.node_of_rank or range(len(self._placement.ranks)))
        else:
            incident.log_tail = history.tail(incident.rank)
        return replace(diagnosis, incident=incident)

    def _watch(self, pairs: set[NodePair]) -> None:
        if pairs != self._pairs:
            self._pairs = pairs
            self._nodes.watch(self._stored.record.id, pairs)


class _GrowingFile:
    """Tells how long ago a file was last seen to grow. The coordinator need not be able to see it at all."""

    def __init__(self, path: str, clock: AwakeClock) -> None:
        self._path, self._clock = path, clock
        self._size, self._grew_at = 0, -float("inf")
        self._asking: Future[int] | None = None

    async def still_s(self) -> float:
        """If the last call has not returned, the storage hangs, and there is no use in another."""
        if self._path and (self._asking is None or self._asking.done()):
            with suppress(OSError):  # This includes the time-out.
                self._asking = storage.begin(lambda: _fresh_size(self._path))
                size = await asyncio.wait_for(asyncio.wrap_future(self._asking), deadlines.STORAGE_S)
                if size != self._size:
                    self._size, self._grew_at = size, self._clock.now()
        return self._clock.now() - self._grew_at


def _fresh_size(path: str) -> int:
    """NFS answers `stat` from its cache for up to a minute, but asks the server whenever a file is opened."""
    with open(path, "rb") as file:
        return os.fstat(file.fileno()).st_size
