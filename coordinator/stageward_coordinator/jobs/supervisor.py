"""Sees one job through: seat, muster, probe, plan, train, and recover as often as it may."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from stageward.errors import BadInput
from stageward.plans.costs import Costs, mean_costs
from stageward.plans.lowering import lower_again
from stageward.plans.plan import Plan, dump_plan, parse_plan
from stageward.streams import DEFAULT_STREAM
from stageward_coordinator.alerts.registry import Alerts
from stageward_coordinator.diagnosis.job_view import JobView, RankView
from stageward_coordinator.diagnosis.stragglers import Stragglers
from stageward_coordinator.diagnosis.verdicts import Diagnosis, diagnose, slow_work
from stageward_coordinator.jobs.placement import Placement
from stageward_coordinator.jobs.recorder import Recorder
from stageward_coordinator.jobs.stored import StoredJob
from stageward_coordinator.nodes.registry import SILENT_S, Nodes
from stageward_coordinator.pipeline.plans import JobPlans, make_plan
from stageward_coordinator.pipeline.remedies import decide, resume_point, signature, stream_changes
from stageward_coordinator.records import JobState
from stageward_proto import control_pb2 as pb
from stageward_proto.conversions import program_of
from stageward_proto.exits import GPU_SPOILT
from stageward_proto.timing import AwakeClock, wait_at_most

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.3
"""If no heartbeat comes sooner."""
_BRIEF_S = 0.005
_SAVE_EVERY_S = 5.0
_STACK_TIMEOUT_S = 3.5
_SLOW_ALERTS = 3
_MOST_UNRECORDED_ATTEMPTS = 100
_RANKS_AT_ONCE = 256
"""Looking at thousands without a break would hold up requests and heartbeats."""


class _Trouble(Exception):
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis


class _End(Exception):
    def __init__(self, state: JobState, reason: str = "") -> None:
        self.state, self.reason = state, reason


class Supervisor:
    def __init__(self, stored: StoredJob, nodes: Nodes, alerts: Alerts, clock: AwakeClock) -> None:
        self.stored, self._nodes, self._clock = stored, nodes, clock
        self._record, self._spec, self._run = stored.record, stored.spec, stored.run
        self.placement = Placement(stored.record.id, stored.spec.job, stored.spec.folder, stored.run.seats, nodes)
        self.recorder = Recorder(stored, alerts)
        self.news = asyncio.Event()
        self.plans: JobPlans | None = None
        self._order = pb.Order(attempt=self._run.attempt)
        self.last_seen: Sequence[RankView] = []
        self._stragglers = Stragglers()
        self._highest_step = 0
        self._output_seen = 0, -float("inf")
        self._saved_at = clock.now()

    async def take_up(self) -> None:
        """Repeat what the last coordinator had ordered. Agents must not attach before this, or they would end it."""
        if self._spec.plan:
            await self._adopt(await asyncio.to_thread(lambda: _parse(self._spec.plan)))
        run = self._run
        if run.seats:  # It may have begun attempts that it could not record, and no number may be used twice.
            run.attempt += min(_MOST_UNRECORDED_ATTEMPTS, 3 * (self.placement.job.max_recoveries - run.recoveries + 1))
        if run.training_order is not None:
            self._give(pb.Order.FromString(bytes.fromhex(run.training_order)))
        elif run.seats:
            self._call_muster()

    async def supervise(self) -> None:
        try:
            while True:
                try:
                    await self._attempt()
                except _Trouble as trouble:
                    await self._recover(trouble.diagnosis)
        except _End as end:
            state, reason = end.state, end.reason
        except BadInput as refusal:
            state, reason, self._record.refused = "failed", str(refusal), True
        except Exception as error:
            log.exception("Job %s met a fault in the coordinator.", self._record.id)
            state, reason = "failed", f"The coordinator met a fault of its own: {error!r}. Its log has more."
        self.placement.vacate(range(len(self.placement.seats)))
        self.recorder.state(state, reason)

    def seat(self) -> None:
        """Called by the cluster when it is this job's turn, and there is room."""
        placement, record = self.placement, self._record
        placement.take_seats()
        record.nodes = sorted({seat.node for seat in placement.seats})
        if placement.job.device == "auto":
            has_gpus = all(self._nodes.by_name[name].record.gpus for name in record.nodes)
            placement.job = self._spec.job = placement.job.model_copy(update={"device": "cuda" if has_gpus else "cpu"})
            self.stored.save_spec()
        self.recorder.sharing_gpus(placement.sharing_gpus())
        self._call_muster()
        self.recorder.state(
            *(("running", "") if record.state == "queued" else ("recovering", "Starting on a spare node."))
        )
        self.news.set()

    def stop(self, reason: str) -> None:
        if not self._run.stopping:
            self._run.stopping = reason
            if self._run.seats:
                self._give(self._order)
            self.stored.save()
            self.news.set()

    async def _scene(self) -> JobView:
        order, count = (self._order.attempt, self._order.kind), len(self.placement.seats)
        views: list[RankView] = []
        for first in range(0, count, _RANKS_AT_ONCE):
            if first:
                await asyncio.sleep(0)
            views += [
                RankView(rank, self.placement.observation(rank), order)
                for rank in range(first, min(count, first + _RANKS_AT_ONCE))
            ]
        plans = self.plans
        return (
            JobView(self.placement.job, views, plans.training, plans.evaluation)
            if plans
            else JobView(self.placement.job, views)
        )

    async def _attempt(self) -> None:
        if self._run.training_order is None:
            await self._seated()
            scene = await self._mustered()
            if self.plans is None:
                self._give(self._next_order(pb.Order.PROBE, scene))
                await self._plan(await self._watch())
            while (order := resume_point([view.report.holdings for view in scene.ranks])) is None:
                self.placement.replace(view.rank for view in scene.ranks if view.report.holdings.built)
                self._call_muster()
                scene = await self._mustered()
            order.MergeFrom(self._next_order(pb.Order.TRAIN, scene))
            self._run.training_order = order.SerializeToString().hex()
            self._give(order)
        scene = await self._watch()
        if (step := scene.ranks[0].report.holdings.committed.step) == self._record.steps:
            raise _End("succeeded")
        unsaved = next((view.report.save_error for view in scene.ranks if view.report.save_error), "")
        outcome = f"{unsaved}." if unsaved else f"The checkpoint of step {step} is in {self._record.output}."
        raise _End("stopped", f"{self._run.stopping or 'A rank or its agent was told to stop.'} {outcome}")

    async def _seated(self) -> None:
        """The cluster hands out seats, in the order of submission."""
        while self.placement.vacancies():
            self._check_stop()
            await self._pause()

    def _call_muster(self) -> None:
        """Begin a new attempt. Every rank aborts what it does, and says what state it holds."""
        self._run.attempt += 1
        self._give(pb.Order(attempt=self._run.attempt))

    async def _mustered(self) -> JobView:
        scene = await self._watch()
        self._highest_step = max(self._highest_step, *(view.report.holdings.committed.step for view in scene.ranks))
        return scene

    def _next_order(self, kind: pb.Order.Kind, mustered: JobView) -> pb.Order:
        run, rendezvous = self._run, mustered.ranks[0].report.rendezvous
        return pb.Order(attempt=run.attempt, kind=kind, rendezvous=rendezvous, no_forecasts=run.no_forecasts)

    async def _plan(self, probed: JobView) -> None:
        job, spec = self.placement.job, self._spec
        measured = [view.report.costs_json for view in probed.ranks if view.report.costs_json]
        costs = mean_costs([Costs.model_validate_json(text) for text in measured])
        nodes = [self.placement.node_of(rank) for rank in range(job.world_size)]
        rerouted = {job.topology.pipeline(rank) for rank, node in enumerate(nodes) if node and node.record.rerouted}
        plan, self._record.plan = await asyncio.to_thread(
            lambda: make_plan(job, _parse(spec.given_plan) if spec.given_plan else None, costs, rerouted)
        )
        spec.costs = costs
        await self._adopt(plan)
        spec.first_plan = spec.plan

    async def _adopt(self, plan: Plan) -> None:
        job, costs = self.placement.job, self._spec.costs
        assert costs

        def prepare() -> tuple[JobPlans, list[pb.Program], str]:
            plans = JobPlans.of(job, plan, costs)
            evaluation = plans.evaluation.plan if plans.evaluation else None
            streams = job.collective_streams()
            programs = [program_of(rank, plan, evaluation, streams) for rank in range(len(plan.ranks))]
            return plans, programs, dump_plan(plan)

        self.plans, self._programs, self._spec.plan = await asyncio.to_thread(prepare)
        self.stored.save_spec()

    def _give(self, order: pb.Order) -> None:
        def order_for(rank: int) -> pb.Order:
            if order.kind != pb.Order.TRAIN:
                return order
            own = pb.Order(program=self._programs[self.placement.job.topology.pipeline(rank)])
            own.plan_json = "" if rank else self._spec.first_plan or ""
            own.MergeFrom(order)
            return own

        self._order, self.placement.stop = order, bool(self._run.stopping)
        self.placement.give(order_for, self._run.recoveries)
        self.stored.save()

    async def _watch(self) -> JobView:
        """Until every rank has carried the order out."""
        while True:
            began = time.perf_counter()
            scene = await self._scene()
            self.last_seen = scene.ranks
            if self._order.kind == pb.Order.TRAIN:
                self._follow_training(scene)
            if self._order.kind == pb.Order.MUSTER and self._replace_spoilt(scene):
                continue
            if all(view.done for view in scene.ranks):
                return scene
            if any(view.node_silent_s > SILENT_S for view in scene.ranks):
                scene.output_still_s = await self._output_still_s()
            if diagnosis := diagnose(scene):
                raise _Trouble(diagnosis)
            slow = list(islice(slow_work(scene), _SLOW_ALERTS))
            self._check_stop(can_save=not slow)
            busy_s = time.perf_counter() - began
            await self.recorder.slow_work(self._run.attempt, slow, self._read_stack)
            if busy_s > _BRIEF_S or len(self._record.nodes) > 2:  # Heartbeats come too often to look after each.
                await asyncio.sleep(min(max(10 * busy_s, 10 * _BRIEF_S), _LOOK_EVERY_S))
            await self._pause()

    def _replace_spoilt(self, scene: JobView) -> bool:
        if ranks := [view.rank for view in scene.ranks if view.state.exit_code == GPU_SPOILT]:
            self.placement.replace(ranks)
            self.recorder.spoilt_gpus(ranks)
            self._give(self._order)
        return bool(ranks)

    def _follow_training(self, scene: JobView) -> None:
        assert self.plans
        leader = scene.ranks[0].report
        is_news = self._record.state == "recovering" or leader.resumed_step > self._record.step
        if is_news and all(view.current and view.report.HasField("resumed_step") for view in scene.ranks):
            self.recorder.resumed(leader.resumed_step, max(self._highest_step, leader.recorded_step))
            self._highest_step = 0
        for incident in self._stragglers.update(scene, self.plans.compute_s, self._clock.now()):
            if not any((i.kind, i.rank) == ("straggler", incident.rank) for i in self._record.incidents):
                self.recorder.incident(incident)
        self.recorder.stragglers(self._stragglers.current)
        self.recorder.findings(scene)
        if self._clock.now() - self._saved_at > _SAVE_EVERY_S:
            self._saved_at = self._clock.now()
            self.stored.save()
            self.stored.save_history()

    def _check_stop(self, *, can_save: bool = False) -> None:
        """A stop waits for the ranks to save, unless they have nothing to save or are in no state to."""
        if not self._run.stopping:
            return
        if self._order.kind != pb.Order.TRAIN and not self._record.step:
            raise _End("stopped", f"{self._run.stopping} It had not begun to train.")
        if not can_save:
            raise _End("stopped", f"{self._run.stopping} It was stalled, so no new checkpoint was saved.")

    async def _recover(self, diagnosis: Diagnosis) -> None:
        incident, job, run = diagnosis.incident, self.placement.job, self._run
        if diagnosis.failure and diagnosis.failure.refusal:
            raise BadInput(diagnosis.failure.summary)
        if diagnosis.failure and diagnosis.failure.forecast and incident.rank is not None:
            # It happens once at the most and is nobody's fault, so it is no incident and does not count as a recovery.
            run.no_forecasts, run.training_order = True, None
            self.recorder.forecast_failed(incident.step, incident.rank, diagnosis.failure.summary)
            self.placement.replace([incident.rank])
            self._call_muster()
            return
        if incident.kind in ("stuck_transfer", "stuck_compute", "rank_frozen") and incident.rank is not None:
            incident.stack = await self._read_stack(incident.rank)
        plan = self.plans.training.plan if self.plans else None
        decision = await asyncio.to_thread(decide, diagnosis, job, plan, run.recoveries, run.errors)
        if decision.routing and plan:
            rerouted = await asyncio.to_thread(lower_again, plan, decision.routing, self._spec.costs)
            await self._adopt(rerouted)
            incident.stream_changes = stream_changes(plan, rerouted)

        incident.action = decision.action
        incident.explanation += f"\n{decision.sentence}"
        self.recorder.incident(incident)
        self._remember_node(diagnosis)
        if decision.action == "fail":
            evidence = incident.stack or "\n".join(incident.log_tail)
            raise _End("failed", f"{incident.explanation}\n{evidence}".strip())
        run.recoveries, run.training_order = run.recoveries + 1, None
        run.errors += [signature(diagnosis)] if diagnosis.failure else []
        self._highest_step = max(self._highest_step, incident.step - 1)
        self.recorder.state("recovering", incident.explanation.partition("\n")[0])
        if incident.kind == "node_lost":
            self.placement.vacate(rank for rank, seat in enumerate(self.placement.seats) if seat.node == incident.node)
        elif decision.action == "restart" and incident.rank is not None:
            self.placement.replace([incident.rank])
        self._call_muster()

    def _remember_node(self, diagnosis: Diagnosis) -> None:
        incident = diagnosis.incident
        node = self.placement.node_of(diagnosis.receivers[0]) if diagnosis.receivers else None
        if node and incident.kind == "stuck_transfer" and incident.stream != DEFAULT_STREAM:
            node.record.rerouted = f"{incident.ops[0]} stuck on stream {incident.stream} in job {self._record.id}."
            self._nodes.save(node)

    async def _read_stack(self, rank: int) -> str:
        node = self.placement.node_of(rank)
        return await node.read_stack(self.placement.seats[rank].process, _STACK_TIMEOUT_S) if node else ""

    async def _output_still_s(self) -> float:
        with suppress(OSError):  # A time-out is one too. The coordinator need not see the job's storage.
            path = os.path.join(self._record.output, "metrics.jsonl")
            size = await asyncio.wait_for(asyncio.to_thread(os.path.getsize, path), SILENT_S / 4)
            if size != self._output_seen[0]:
                self._output_seen = size, self._clock.now()
        return self._clock.now() - self._output_seen[1]

    async def _pause(self) -> None:
        await wait_at_most(self.news, _LOOK_EVERY_S)
        self.news.clear()


def _parse(text: str | None) -> Plan:
    assert text
    return parse_plan(json.loads(text))
