"""The shell around a job's state machine. It turns what it sees into events, and carries out the commands."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, assert_never

from stageward.errors import BadInput
from stageward_coordinator import deadlines
from stageward_coordinator.alerts.registry import Alerts
from stageward_coordinator.diagnosis.job_view import JobView
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.diagnosis.stragglers import Stragglers
from stageward_coordinator.diagnosis.verdicts import Diagnosis, slow_work
from stageward_coordinator.jobs import commands as do
from stageward_coordinator.jobs import events as on
from stageward_coordinator.jobs.kind import JobKind
from stageward_coordinator.jobs.machine import Mode, transition
from stageward_coordinator.jobs.placement import Placement
from stageward_coordinator.jobs.recorder import Recorder
from stageward_coordinator.jobs.stored import StoredJob
from stageward_coordinator.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.exits import GPU_UNUSABLE
from stageward_proto.timing import AwakeClock, wait_at_most

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.3
"""How often it looks at the ranks if no heartbeat comes sooner."""
_QUICK_LOOK_S = 0.005
_MOST_SLOW_ALERTS = 3
_RANKS_AT_ONCE = 256
"""Looking at thousands of ranks without a break would hold up requests and heartbeats."""


class Supervisor:
    """Does all the I/O for one job that has not ended. Every decision is made by `machine.transition`."""

    def __init__(self, stored: StoredJob, kind: JobKind[Any], nodes: Nodes, alerts: Alerts, clock: AwakeClock) -> None:
        self.stored, self._kind, self._clock = stored, kind, clock
        self.placement = Placement(stored, kind.launch, nodes)
        self.recorder = Recorder(stored, alerts)
        self.news = asyncio.Event()
        """Set to make it look at the ranks now."""
        self.view: JobView = kind.view([])
        """The ranks as they were last seen."""
        self._state = stored.read_state()
        self._question: Callable[[], Awaitable[on.Event]] | None = None
        """What a command has asked, and has yet to be answered."""
        self._stragglers = Stragglers(kind.expected_compute_s)
        self._output = _GrowingFile(kind.progress_file, clock)

    async def take_over(self) -> None:
        """Go on with a stored job. No agent may attach before this, or it would be told to end the job's ranks."""
        await self._kind.load()
        self._handle(on.TakenOver(placed=not self.placement.unplaced()))

    def place(self) -> None:
        """Called by the queue when it is this job's turn, and there is room."""
        self.placement.take_slots()
        self.recorder.placement(self.placement.node_names(), self.placement.sharing_gpus())
        self._handle(on.Placed())
        self.news.set()

    def stop(self, reason: str) -> None:
        self._handle(on.StopRequested(reason))
        self.news.set()

    async def run(self) -> None:
        """Return when the job has ended."""
        while self._state.mode is not Mode.ENDED:
            try:
                if question := self._question:
                    self._question = None
                    self._handle(await question())
                elif self._state.mode is Mode.PLACING:
                    self._handle(on.Unchanged(self.stored.record.step))
                    await self._await_news()
                else:
                    await self._look()
            except BadInput as refusal:
                self._handle(on.Failed(str(refusal), refused=True))
            except Exception as error:
                log.exception("Job %s met a fault in the coordinator.", self.stored.record.id)
                reason = f"The coordinator met a fault of its own: {error!r}. Its log has more."
                self._handle(on.Failed(reason, refused=False))

    def _handle(self, event: on.Event) -> None:
        """This never awaits, so no other event can come between a transition and its commands."""
        state, commands = transition(self._state, event)
        for command in commands:
            self._carry_out(command)
        if commands or state != self._state:
            self._state = state
            self.stored.write_state(state)

    def _carry_out(self, command: do.Command) -> None:
        match command:
            case do.GiveOrder(order, stop, restarts):
                self.placement.give(lambda rank: self._kind.order_for(rank, order), stop=stop, restarts=restarts)
            case do.ReplaceRanks(ranks):
                self.placement.replace(ranks)
            case do.LeaveNode(node):
                self.placement.vacate(node)
            case do.AskNextStep(done):
                self._question = partial(self._kind.next_step, done, self.view)
            case do.Investigate(diagnosis):
                self._question = partial(self._investigate, diagnosis)
            case do.ApplyRemedy(apply):
                apply()
            case do.RecordStatus(state, reason):
                self.recorder.status(state, reason)
            case do.RecordIncident(incident):
                self.recorder.incident(incident)
            case do.RecordResumption(step, steps_lost):
                self.recorder.resumption(step, steps_lost)
            case do.RecordLostGpus(ranks):
                self.recorder.lost_gpus(ranks)
            case do.RecordWarning(text):
                self.recorder.warning(text)
            case do.End(state, reason, refused):
                self.placement.vacate()
                self.recorder.end(state, reason, refused=refused)
            case _:
                assert_never(command)

    async def _look(self) -> None:
        began = time.perf_counter()
        job = self.view = await self._read_ranks()
        for warning in (warning for view in job.ranks for warning in view.report.warnings):
            self.recorder.warning(warning)
        if self._state.order.kind == pb.Order.TRAIN:
            self.recorder.training(job, self._stragglers.update(job, self._clock.now()), self._stragglers.current)
        if news := self._news_in(job):
            self._handle(news)
            return
        slow = list(islice(slow_work(job), _MOST_SLOW_ALERTS))
        self._handle(on.Unchanged(self.stored.record.step, slow=bool(slow)))
        if self._state.mode is Mode.ENDED:
            return
        busy_s = time.perf_counter() - began
        await self.recorder.slow_work(self._state.attempt, slow, self.placement.read_stack)
        if busy_s > _QUICK_LOOK_S or len(self.stored.record.nodes) > 2:  # Heartbeats come too often to look after each.
            await asyncio.sleep(min(10 * max(busy_s, _QUICK_LOOK_S), _LOOK_EVERY_S))
        await self._await_news()

    async def _await_news(self) -> None:
        if self._state.mode is not Mode.ENDED:
            await wait_at_most(self.news, _LOOK_EVERY_S)
            self.news.clear()

    async def _read_ranks(self) -> JobView:
        order = self._state.order.attempt, self._state.order.kind
        ranks: list[RankView] = []
        for rank in range(self._kind.launch.ranks):
            if rank and rank % _RANKS_AT_ONCE == 0:
                await asyncio.sleep(0)
            ranks.append(RankView(rank, self.placement.observation(rank), order))
        job: JobView = self._kind.view(ranks)
        if any(view.node_silent_s > deadlines.SILENT_NODE_S for view in ranks):
            job.output_still_s = await self._output.still_s()
        return job

    def _news_in(self, job: JobView) -> on.Observed | None:
        mode, first = self._state.mode, job.ranks[0].report
        if mode is Mode.QUIESCING and (left := [v.rank for v in job.ranks if v.state.exit_code == GPU_UNUSABLE]):
            return on.GpusLost(tuple(left))
        if mode is Mode.STARTING and all(view.current and view.report.HasField("resumed_step") for view in job.ranks):
            return on.Resumed(first.resumed_step, first.recorded_step)
        if all(view.done for view in job.ranks):
            return on.OrderDone(max(view.report.held.committed.step for view in job.ranks))
        diagnosis = self._kind.diagnose(job)
        return on.Diagnosed(diagnosis) if diagnosis else None

    async def _investigate(self, diagnosis: Diagnosis) -> on.Investigated:
        incident = diagnosis.incident.model_copy()
        if incident.rank is not None:
            if incident.kind in ("stuck_transfer", "stuck_compute", "rank_frozen"):
                incident.stack = await self.placement.read_stack(incident.rank)
            incident.log_tail = self.stored.history.tail(incident.rank)
        return on.Investigated(replace(diagnosis, incident=incident), await self._kind.remedy_for(diagnosis))


class _GrowingFile:
    """Tells how long ago a file was last seen to grow. The coordinator need not be able to see it at all."""

    def __init__(self, path: str, clock: AwakeClock) -> None:
        self._path, self._clock = path, clock
        self._size, self._grew_at = 0, -float("inf")

    async def still_s(self) -> float:
        with suppress(OSError):  # This includes the time-out.
            size = await asyncio.wait_for(asyncio.to_thread(os.path.getsize, self._path), deadlines.STORAGE_S)
            if size != self._size:
                self._size, self._grew_at = size, self._clock.now()
        return self._clock.now() - self._grew_at
