"""The shell around a job's state machine. It turns what it sees into events, and carries out the commands."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, assert_never

from stageward.errors import BadInput
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs.kind import JobKind, KeepsState
from stageward_coordinator.watchdog.jobs.machine import transition
from stageward_coordinator.watchdog.jobs.observer import Observer
from stageward_coordinator.watchdog.jobs.placement import Placement
from stageward_coordinator.watchdog.jobs.recorder import Recorder
from stageward_coordinator.watchdog.jobs.state import Mode
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes import quarantine
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.exits import GPU_UNUSABLE
from stageward_proto.phases import Phase
from stageward_proto.timing import AwakeClock, wait_at_most

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.3
"""How often it looks at the ranks if no heartbeat comes sooner."""
_QUICK_LOOK_S, _LONGEST_REST_S = 0.005, 1.0
_MOST_SLOW_ALERTS = 3

Question = Callable[[], Coroutine[Any, Any, on.Event | None]]


class Supervisor:
    """Does all the I/O for one job that has not ended. Every decision is made by `machine.transition`."""

    def __init__(
        self,
        stored: StoredJob,
        kind: JobKind[Any],
        nodes: Nodes,
        alerts: Alerts,
        clock: AwakeClock,
        on_vacancy: Callable[[], None],
    ) -> None:
        """`on_vacancy` is called when the job needs slots again."""
        self.stored, self._kind, self._nodes, self._clock, self._on_vacancy = stored, kind, nodes, clock, on_vacancy
        self.placement = Placement(stored, kind.launch, nodes)
        self.recorder = Recorder(stored, alerts)
        self._observer = Observer(stored, kind, self.placement, nodes, clock)
        self.news = asyncio.Event()
        """Set to make it look at the ranks now."""
        self.view: JobView = kind.view([])
        """The ranks as they were last seen."""
        self._state = stored.read_state(
            restarts_together=kind.launch.restarts_together, keeps_state=isinstance(kind, KeepsState)
        )
        self._question: Question | None = None
        """What has been asked, and has yet to be answered."""
        self._stragglers = kind.find_stragglers()
        self._cramped_at = 0.0
        """When the job last had no room to grow."""
        self._resized_at = -float("inf")

    @property
    def is_stopping(self) -> bool:
        return bool(self._state.stop_reason or self._state.ending)

    @property
    def is_resizing(self) -> bool:
        """Whether it has just given up its slots in order to take others."""
        return self._state.mode is Mode.PLACING and self._clock.now() - self._resized_at < deadlines.RESIZE_S

    async def take_over(self) -> None:
        """Go on with a stored job. No agent may attach before this, or it would be told to end the job's ranks."""
        await self._kind.load()
        self._handle(on.TakenOver(placed=not self.placement.unplaced()))

    def place(self) -> None:
        """Called by the queue when it is this job's turn, and there is room."""
        self.placement.take_slots()
        self._handle(on.Placed())

    def stop(self, reason: str) -> None:
        if self._handle(on.StopRequested(reason)):
            self.recorder.stopping(self.view)
        self.news.set()

    def catch_up(self, attempt: int) -> None:
        """Called with the attempt that an agent's ranks are in, before it is told anything."""
        if attempt > self._state.order.attempt:
            self._handle(on.AttemptSeen(attempt, placed=not self.placement.unplaced()))

    def abandon(self) -> None:
        self._handle(on.Abandoned())

    async def run(self) -> None:
        """Return when the job has ended."""
        with closing(self._kind):
            await self._run()

    async def _run(self) -> None:
        while self._state.mode is not Mode.ENDED:
            try:
                if question := self._question:
                    self._question = None
                    await self._ask(question)
                elif self._state.mode is Mode.PLACING:
                    await self._await_slots()
                else:
                    await self._look()
            except BadInput as refusal:
                self._handle(on.Failed(str(refusal), refused=True))
            except Exception as error:
                log.exception("Job %s met a fault in the coordinator.", self.stored.record.id)
                reason = f"The coordinator met a fault of its own: {error!r}. Its log has more."
                self._handle(on.Failed(reason, refused=False))

    def _handle(self, event: on.Event) -> bool:
        """Return whether the event has changed anything. This never awaits, so no other can come in between."""
        state, commands = transition(self._state, event, self._clock.now())
        if state.mode is not self._state.mode:
            self._question = None
        for command in commands:
            self._carry_out(command)
        if has_changed := bool(commands) or state != self._state:
            self._state = state
            self.stored.write_state(state)
            self.news.set()
        if state.ending and state.mode is not Mode.ENDED and not self.placement.ranks:
            self._handle(on.Failed("No node is left to do it on", refused=False))
        return has_changed

    def _carry_out(self, command: do.Command) -> None:
        match command:
            case do.GiveOrder(order, stop, restarts):
                self.placement.give(lambda rank: self._kind.order_for(rank, order), stop=stop, restarts=restarts)
                if not order.interrupt:
                    self.recorder.placement(self.placement)
            case do.ReplaceRanks(ranks):
                self.placement.replace(ranks)
            case do.VacateSlots(ranks):
                self.placement.vacate(ranks)
                self._observer.stop_watching()
                self._on_vacancy()
            case do.Resize(launch):
                self._resized_at = self._clock.now()
                self._kind.resize(launch)
                self.placement.resize(self._kind.launch)
                self._stragglers = self._kind.find_stragglers()
                self._on_vacancy()
            case do.Regroup(without):
                self.placement.regroup(without)
                self._observer.stop_watching()
            case do.QuarantineNode(bad):
                if node := self._nodes.by_name.get(bad.name):
                    self.recorder.quarantine(
                        node.name, quarantine.impose(self._nodes, node, bad.reason, bad.unreachable)
                    )
            case do.LeaveStrikes(name, count):
                if node := self._nodes.by_name.get(name):
                    quarantine.add_strikes(self._nodes, node, count)
            case do.AskNextStep(done):
                self._question = partial(self._kind.next_step, done, self.view)
            case do.AskNewestState(spoiled_step):
                assert isinstance(self._kind, KeepsState)
                self._question = partial(self._kind.newest_state, self.view, spoiled_step)
            case do.Investigate(diagnosis):
                self._question = partial(self._investigate, diagnosis)
            case do.ApplyRemedy(apply):
                apply()
            case do.RecordStatus(state, reason):
                self.recorder.status(state, reason)
            case do.RecordIncident(incident, joins):
                self.recorder.incident(incident, joins=joins)
            case do.RecordResumption(step, steps_lost):
                self._kind.has_resumed()
                self.recorder.resumption(step, steps_lost, self._kind.describe_size())
            case do.RecordLostGpus(ranks):
                self.recorder.lost_gpus(ranks)
            case do.RecordWarning(text):
                self.recorder.warning(text)
            case do.End():
                self.placement.release()
                self._observer.stop_watching()
                self.recorder.end(command)
            case _:
                assert_never(command)

    async def _ask(self, question: Question) -> None:
        """Wait for the answer, for as long as the machine stays in its mode. Time goes on passing for it meanwhile."""
        answer, mode = asyncio.create_task(question()), self._state.mode
        try:
            while self._state.mode is mode and not (await asyncio.wait([answer], timeout=_LOOK_EVERY_S))[0]:
                self._handle(on.Unchanged(self.stored.record.step, moving=mode is Mode.TRAINING))
        finally:
            answer.cancel()
        if self._state.mode is mode and (event := answer.result()):
            self._handle(event)

    async def _await_slots(self) -> None:
        self._handle(on.Unchanged(self.stored.record.step))
        waits_for_spare = self._state.mode is Mode.PLACING and self._state.attempt > 0
        if waits_for_spare and self._clock.now() - self._state.since > deadlines.SPARE_S:
            await self._ask(self._smaller_size)
        await self._await_news()

    async def _smaller_size(self) -> on.FitsSmaller | None:
        launch = await self._kind.launch_within(self.placement.capacity())
        if launch and launch != self._kind.launch:
            return on.FitsSmaller(launch)
        if self.stored.record.waiting_for:
            self.recorder.no_spare(self._state.attempt)
        return None

    async def _larger_size(self) -> on.FitsLarger | None:
        self._cramped_at = self._clock.now()
        launch = await self._kind.launch_within(self.placement.capacity())
        return on.FitsLarger() if launch and launch.ranks > self._kind.launch.ranks else None

    async def _look(self) -> None:
        began = time.perf_counter()
        order = self._state.order
        job = self.view = await self._observer.read_ranks(order)
        if self._state.mode is Mode.ENDED or self._state.order != order:
            return
        self.recorder.reports(job)
        if self.is_stopping:
            self.recorder.stopping(job, is_saving=self._state.ending is not None)
        if order.kind == pb.Order.TRAIN:
            self.recorder.training(job, self._stragglers.update(job, self._clock.now()), self._stragglers.current)
            self.placement.tend_copies(order.attempt, (v.current and v.report.snapshot_safe for v in job.ranks))
        if self._handle_news_in(job):
            return
        slow = list(islice(self._kind.slow_work(job), _MOST_SLOW_ALERTS))
        if self._handle(self._unchanged(job, slow=bool(slow))):
            return
        self._consider_growing(job)
        busy_s = time.perf_counter() - began
        await self.recorder.slow_work(self._state.attempt, slow, self.placement.read_stack)
        if busy_s > _QUICK_LOOK_S or len(self.stored.record.nodes) > 2:  # Heartbeats come too often to look after each.
            await asyncio.sleep(rest_after_look_s(busy_s))
        await self._await_news()

    def _unchanged(self, job: JobView, *, slow: bool) -> on.Unchanged:
        seen = on.Unchanged(self.stored.record.step, slow=slow, moving=job.is_moving)
        if not self.is_stopping:  # Each further pass over thousands of ranks is dear.
            return seen
        saving = any(view.report.saving_s or view.phase in (Phase.SAVING, Phase.EXPORTING) for view in job.ranks)
        return replace(seen, saving=saving, late=tuple(view.rank for view in job.ranks if not view.done))

    def _consider_growing(self, job: JobView) -> None:
        """The room has to have been there for a while, and the job has to be able to save."""
        is_shrunk = self._state.mode is Mode.TRAINING and self._kind.describe_size()
        can_save = is_shrunk and not any(view.cannot_write for view in job.unusual)
        if not (can_save and self.placement.capacity() > self._kind.launch.ranks):
            self._cramped_at = self._clock.now()
        elif self._clock.now() - self._cramped_at > deadlines.GROW_S:
            self._question = self._larger_size

    async def _await_news(self) -> None:
        if self._state.mode is not Mode.ENDED:
            await wait_at_most(self.news, _LOOK_EVERY_S)
            self.news.clear()

    def _handle_news_in(self, job: JobView) -> bool:
        first, is_done = job.ranks[0].report, all(view.done for view in job.ranks)
        if job.is_told_to_stop and not (self.is_stopping or self._state.growing):
            return self._handle(on.StopRequested("A rank or its agent was told to stop."))
        left = tuple(view.rank for view in job.unusual if view.state.exit_code == GPU_UNUSABLE)
        if left and not self._kind.launch.restarts_together and self._handle(on.GpusLost(left)):
            return True
        if (
            (is_done or job.has_stepped)
            and job.has_resumed
            and self._handle(on.Resumed(first.resumed_step, first.recorded_step))
        ):
            return True
        if is_done:
            commits = (view.report.held.committed for view in job.ranks)
            committed_step = max([first.recorded_step, *(commit.step for commit in commits if commit.attempt)])
            trouble = max(view.storage_problems.get(pb.StorageProblem.CHECKPOINT, "") for view in job.ranks)
            return self._handle(on.OrderDone(committed_step, trouble))
        diagnosis, slow_link = self._observer.diagnose(job)
        if slow_link:
            self.recorder.warning(slow_link)
        return bool(diagnosis and self._handle(on.Diagnosed(diagnosis)))

    async def _investigate(self, diagnosis: Diagnosis) -> on.Investigated:
        diagnosis, placement = await self._observer.with_evidence(diagnosis), self.placement
        offer, node = await self._kind.remedy_for(diagnosis), diagnosis.incident.node
        return on.Investigated(
            diagnosis,
            offer,
            step=self.stored.record.step,
            on_node=placement.ranks_on(node),
            can_leave=placement.capacity(without=node) >= self._kind.fewest_ranks(),
            has_other_nodes=any(other.name != node and other.takes_ranks for other in self._nodes),
            earlier_strikes=sum(len(quarantine.recent_strikes(each)) for each in self._nodes if each.name == node),
        )


def rest_after_look_s(busy_s: float) -> float:
    """A slow look is followed by as long a rest. Otherwise heartbeats would queue up, and sound nodes seem silent."""
    usual_s = min(10 * max(busy_s, _QUICK_LOOK_S), _LOOK_EVERY_S / 3)
    return max(usual_s, min(busy_s, _LONGEST_REST_S))
