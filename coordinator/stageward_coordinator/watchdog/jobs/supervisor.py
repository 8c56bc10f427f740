"""The shell around a job's state machine. It turns what it sees into events, and has the commands carried out."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from stageward.errors import BadInput
from stageward.wording import first_few
from stageward_coordinator.watchdog.alerts.registry import Alerts
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs import commands as do
from stageward_coordinator.watchdog.jobs import events as on
from stageward_coordinator.watchdog.jobs import moves
from stageward_coordinator.watchdog.jobs.effects import Effects
from stageward_coordinator.watchdog.jobs.kind import JobKind
from stageward_coordinator.watchdog.jobs.machine import TOLD_TO_STOP, transition
from stageward_coordinator.watchdog.jobs.observer import Observer
from stageward_coordinator.watchdog.jobs.placement import Placement
from stageward_coordinator.watchdog.jobs.recorder import WAITS_FOR_CHECKPOINT, Recorder
from stageward_coordinator.watchdog.jobs.sizing import Sizing
from stageward_coordinator.watchdog.jobs.slow_ranks import SlowRanks
from stageward_coordinator.watchdog.jobs.state import Mode
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes import quarantine
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_proto.timing import AwakeClock, wait_at_most

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.3
"""How often it looks at the ranks if no heartbeat comes sooner."""
_QUICK_LOOK_S = 0.005
_LONGEST_REST_S = 1.0
_RESTS_WHILE_SILENT = 5
_MOST_SLOW_ALERTS = 3

Question = Callable[[], Coroutine[Any, Any, on.Event | None]]
"""Slow work that runs beside the machine, and whose answer is an event."""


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
        self.stored = stored
        self._kind = kind
        self._capabilities = kind.capabilities
        self._nodes = nodes
        self._clock = clock
        self.placement = Placement(stored, kind.launch, kind.recovery_policy, nodes)
        self.recorder = Recorder(stored, alerts)
        self._observer = Observer(stored, kind, self.placement, nodes, clock)
        self._sizing = Sizing(kind, self.placement, self.recorder, clock)
        self._slow_ranks = SlowRanks(kind, stored.record, self.placement, self.recorder, nodes)
        self._effects = Effects(
            kind, nodes, self.placement, self._sizing, self._slow_ranks, self._observer, self.recorder, on_vacancy
        )
        self.news = asyncio.Event()
        """Set to make it look at the ranks now."""
        self.view: JobView = kind.view([])
        """The ranks as they were last seen."""
        keeps_state = kind.capabilities.state is not None
        self._state = stored.read_state(kind.recovery_policy, keeps_state=keeps_state, clock_s=clock.now())
        self._question: Question | None = None
        """What has been asked, and has yet to be answered."""

    @property
    def is_stopping(self) -> bool:
        return bool(self._state.stop_reason or self._state.ending)

    @property
    def is_resizing(self) -> bool:
        """Whether it has just given up its slots in order to take others."""
        return self._state.mode is Mode.PLACING and self._sizing.has_just_resized

    async def take_over(self) -> None:
        """Go on with a stored job. No agent may attach before this, or it would be told to end the job's ranks."""
        if self._capabilities.state:
            self._capabilities.state.take_over()
        if self._capabilities.plan:
            await self._capabilities.plan.load()
        self._handle(on.TakenOver(placed=not self.placement.unplaced()))

    def place(self) -> None:
        """Take free slots. The queue calls this when it is the job's turn, and there is room."""
        self.placement.take_slots()
        self._handle(on.Placed())

    def stop(self, reason: str) -> None:
        self.recorder.stop_request(is_unasked=False)
        if self._handle(on.StopRequested(reason)):
            self.recorder.stopping(self._kind.describe_stop(self.view))
        self.news.set()

    def fail(self, reason: str) -> None:
        self._handle(on.Failed(reason, refused=False))

    def catch_up(self, attempt: int) -> None:
        """Take note of the attempt that an attaching agent's ranks are in, before that agent is told anything."""
        if attempt > self._state.order.attempt:
            self._handle(on.AttemptSeen(attempt, placed=not self.placement.unplaced()))

    def hear_steps(self, results: Sequence[pb.StepResult]) -> None:
        self._kind.record_steps(results)
        self.recorder.steps(results)

    def abandon(self) -> None:
        self._handle(on.Abandoned())

    async def run(self) -> None:
        """Return when the job has ended."""
        try:
            await self._run()
        finally:
            if self._capabilities.state:
                self._capabilities.state.release()

    async def _run(self) -> None:
        while self._state.mode is not Mode.ENDED:
            try:
                if self._question:
                    question = self._question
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
        """Give the machine an event, carry out its commands, and return whether anything has changed.

        This never awaits, so no other event can come in between.
        """
        state, commands = transition(self._state, event, self._clock.now())
        if state.mode is not self._state.mode:
            self._question = None
        for command in commands:
            self._carry_out(command)
        has_changed = bool(commands) or state != self._state
        if has_changed:
            self._state = state
            self.stored.write_state(state, self._clock.now())
            self.news.set()
        if state.ending and state.mode is not Mode.ENDED and not self.placement.ranks:
            self._handle(on.Failed("No node is left to do it on", refused=False))
        return has_changed

    def _carry_out(self, command: do.Command) -> None:
        match command:
            case do.Survey(done):
                self._question = partial(self._kind.survey, done, self.view)
            case do.AskNewestState(spoiled_step):
                holder = self._capabilities.state or self._capabilities.snapshots
                assert holder
                self._question = partial(holder.newest_state, self.view, spoiled_step)
            case do.Investigate(diagnosis):
                self._question = partial(self._investigate, diagnosis)
            case _:
                self._effects.carry_out(command, self.view)

    async def _ask(self, question: Question) -> None:
        """Wait for the answer, for as long as the machine stays in its mode. Time goes on passing for it meanwhile."""
        mode = self._state.mode
        answer = asyncio.create_task(question())
        try:
            while self._state.mode is mode:
                answered, _ = await asyncio.wait([answer], timeout=_LOOK_EVERY_S)
                if answered:
                    break
                self._handle(on.Unchanged(self.stored.record.step, moving=mode is Mode.TRAINING))
        finally:
            answer.cancel()
        if self._state.mode is not mode:
            return
        event = answer.result()
        if event:
            self._handle(event)

    async def _await_slots(self) -> None:
        self._handle(on.Unchanged(self.stored.record.step))
        if self._state.mode is Mode.PLACING and self._sizing.may_shrink(self._state):
            await self._ask(self._smaller_size)
        await self._await_news()

    async def _smaller_size(self) -> on.FitsSmaller | None:
        smaller = await self._sizing.smaller_size()
        if not smaller and self.stored.record.waiting_for and self._state.attempt > 0:
            self.recorder.alerts.no_spare(self._state.attempt)
        return smaller

    async def _look(self) -> None:
        """Read the ranks' reports once, tell the machine what they show, and wait until it is time to look again."""
        began = time.perf_counter()
        order = self._state.order
        job = self.view = await self._observer.read_ranks(order)
        if self._state.mode is Mode.ENDED or self._state.order != order:
            return
        self._record_reports(job)
        if self._handle_news_in(job) or self._handle_stragglers(job):
            return
        slow = list(islice(self._kind.slow_work(job), _MOST_SLOW_ALERTS))
        if self._handle(self._unchanged(job, slow=bool(slow))):
            return
        if self._sizing.may_grow(self._state, job):
            self._question = self._sizing.larger_size
        busy_s = time.perf_counter() - began
        await self.recorder.alerts.slow_work(self._state.attempt, slow, self.placement.read_stack)
        if busy_s > _QUICK_LOOK_S or len(self.stored.record.nodes) > 2:  # Heartbeats come too often to look after each.
            await asyncio.sleep(_rest_after_look_s(busy_s, hears_all_nodes=job.hears_all_nodes))
        await self._await_news()

    def _record_reports(self, job: JobView) -> None:
        self.recorder.reports(job)
        if self._state.ending:
            self.recorder.stopping(WAITS_FOR_CHECKPOINT)
        elif self._state.stop_reason:
            self.recorder.stopping(self._kind.describe_stop(job))
        order = self._state.order
        if order.kind == pb.Order.TRAIN:
            self.recorder.training(job)
            snapshots_are_safe = (view.current and view.report.snapshot_safe for view in job.ranks)
            self.placement.tend_copies(order.attempt, snapshots_are_safe)

    def _unchanged(self, job: JobView, *, slow: bool) -> on.Unchanged:
        seen = on.Unchanged(self.stored.record.step, slow=slow, moving=job.is_moving)
        if not self.is_stopping:  # Each further pass over thousands of ranks is dear.
            return seen
        saving = any(view.report.saving_s or view.phase in (Phase.SAVING, Phase.EXPORTING) for view in job.ranks)
        return replace(seen, saving=saving, late=tuple(view.rank for view in job.ranks if not view.done))

    async def _await_news(self) -> None:
        if self._state.mode is not Mode.ENDED:
            await wait_at_most(self.news, _LOOK_EVERY_S)
            self.news.clear()

    def _handle_news_in(self, job: JobView) -> bool:
        """Give the machine the events that the reports show, until one changes something. Return whether one has."""
        snapshots = self._capabilities.snapshots
        if snapshots and not self._state.has_snapshots and snapshots.is_in_use(job):
            self._handle(on.TakesSnapshots())
        if job.is_told_to_stop and not self.is_stopping and self._handle_signal():
            return True
        without_gpu = job.ranks_without_gpu
        if without_gpu and self._handle(on.GpusLost(without_gpu)):
            return True
        is_done = all(view.done for view in job.ranks)
        if (is_done or job.has_stepped) and job.has_resumed:
            first = job.ranks[0].report
            if self._handle(on.Resumed(first.resumed_step, first.recorded_step)):
                return True
        if is_done:
            return self._handle(self._order_done(job))
        diagnosis, slow_link = self._observer.diagnose(job)
        if slow_link:
            self.recorder.warning(slow_link)
        return diagnosis is not None and self._handle(on.Diagnosed(diagnosis))

    def _handle_stragglers(self, job: JobView) -> bool:
        """Look for stragglers, and return whether one is to be moved now."""
        if self._state.order.kind != pb.Order.TRAIN:
            return False
        move = self._slow_ranks.look(job, self._clock.now(), may_move=moves.may_begin(self._state))
        return move is not None and self._handle(move)

    def _handle_signal(self) -> bool:
        """Deal with ranks that have been told to stop. The job outlives nodes that leave, if the others have room."""
        leaving = self.placement.leaving_nodes()
        if leaving and self._capabilities.size and self._sizing.fits():
            return self._handle(on.NodesLeave(leaving))
        if self._state.growing and not leaving:  # The job has told them itself.
            return False
        reason = TOLD_TO_STOP
        if leaving:
            reason = f"The agent of node {first_few(leaving)} was told to stop, and no other node has room."
        self.recorder.stop_request(is_unasked=True)
        return self._handle(on.StopRequested(reason))

    def _order_done(self, job: JobView) -> on.OrderDone:
        commits = [view.report.held.committed for view in job.ranks]
        trained_steps = [commit.step for commit in commits if commit.attempt]
        if self._state.growing:  # No incident tells how far a script had got, and its ranks have ended.
            trained_steps.append(self.stored.record.step)
        return on.OrderDone(
            committed_step=max([job.ranks[0].report.recorded_step, *trained_steps]),
            save_problem=max(view.storage_problems.get(pb.StorageProblem.CHECKPOINT, "") for view in job.ranks),
            outcome=self._kind.outcome(job),
        )

    async def _investigate(self, diagnosis: Diagnosis) -> on.Investigated:
        diagnosis = await self._observer.with_evidence(diagnosis)
        offer = await self._kind.remedy_for(diagnosis)
        node_name = diagnosis.incident.node
        node = self._nodes.by_name.get(node_name or "")
        return on.Investigated(
            diagnosis,
            offer,
            step=self.stored.record.step,
            on_node=self.placement.ranks_on(node_name),
            can_leave=self._sizing.fits(without=node_name),
            has_other_nodes=any(other.name != node_name and other.takes_ranks for other in self._nodes),
            earlier_strikes=len(quarantine.recent_strikes(node)) if node else 0,
        )


def _rest_after_look_s(busy_s: float, *, hears_all_nodes: bool) -> float:
    """Return how long to rest after a look that took this long.

    A slow look is followed by as long a rest. Otherwise heartbeats would queue up, and sound nodes seem silent.
    While some are silent, no hang can be named, and they may all be waiting to attach. The rest is then longer.
    """
    usual_s = min(10 * max(busy_s, _QUICK_LOOK_S), _LOOK_EVERY_S / 3)
    earned_s = busy_s if hears_all_nodes else _RESTS_WHILE_SILENT * busy_s
    return max(usual_s, min(earned_s, _LONGEST_REST_S))
