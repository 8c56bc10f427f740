"""The pipeline job, as the watchdog sees it."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

from stageward.errors import BadInput
from stageward.plans.costs import Costs, mean_costs
from stageward.plans.lowering import lower_again
from stageward.plans.plan import Plan
from stageward.plans.schedule import CyclicOrder
from stageward.spec.checks import Check
from stageward.spec.job import Job
from stageward.spec.sizes import JobSize, at_size, full_size, sizes_of
from stageward.streams import DEFAULT_STREAM
from stageward_coordinator import storage
from stageward_coordinator.pipeline.plans import PlanNotes, PreparedPlan, Spread, make_plan, plan_from_text
from stageward_coordinator.pipeline.reroutes import choose_reroute, stream_changes
from stageward_coordinator.pipeline.resume import Holding, WholeSnapshot, last_commit, newest_snapshot
from stageward_coordinator.pipeline.verdicts import diagnose_pipeline
from stageward_coordinator.pipeline.view import PipelineView
from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.stragglers import Stragglers
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis, slow_work
from stageward_coordinator.watchdog.jobs.events import Finished, NextStep, OrderChosen, Remedy, StateChosen, StateLost
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.output_folder import lock_file

_KEPT_SPREADS = 8
_FETCH_TRIES = 2


class PipelineJob:
    """Implements `JobKind`. Its ranks first probe the workload, and then train by the plan that is made from that."""

    def __init__(self, stored: StoredJob, nodes: Nodes) -> None:
        self._stored, self._nodes = stored, nodes
        self._notes = stored.read_notes(PlanNotes)
        self._plan: PreparedPlan | None = None
        self._can_plan: dict[JobSize, bool] = {full_size(self._full_job): True}
        self._failed_fetches = Counter[tuple[int, str]]()
        """Since the job last trained, how often a rank's snapshot could not be had from an address."""
        self.launch = self._launch_at(self._size)
        self.progress_file = os.path.join(stored.record.output, "metrics.jsonl")
        self._lock = storage.SharedLock(lock_file(Path(stored.record.output), stored.record.id))

    @property
    def _full_job(self) -> Job:
        return cast(Job, self._stored.spec.job)

    @property
    def _size(self) -> JobSize:
        return self._notes.size or full_size(self._full_job)

    @property
    def _job(self) -> Job:
        """The job at the size in force."""
        return at_size(self._full_job, self._size)

    async def load(self) -> None:
        self._lock.hold()
        if text := self._notes.plan:
            self._plan = await asyncio.to_thread(lambda: self._prepare(plan_from_text(text)))
            if not self._notes.spreads:  # The first release did not note it.
                self._note_spread(0)

    def has_resumed(self) -> None:
        self._failed_fetches.clear()
        self._lock.hold()  # The ranks hold it too, but there are times when the job has none.

    def close(self) -> None:
        self._lock.release()

    async def next_step(self, done: pb.Order, job: PipelineView) -> NextStep:
        notes, given = self._notes, self._notes.given_plan
        if done.kind == pb.Order.TRAIN:
            step = job.ranks[0].report.held.committed.step
            return Finished(complete=step == self._stored.record.steps, saved="")
        if done.kind == pb.Order.CONVERT:
            del notes.spreads[:-1]
            self._stored.write_notes(notes)
        if done.kind == pb.Order.PROBE:
            given = self._note_probe(job)
        if notes.costs and not self._plan:
            await self._make_plan(job, None if notes.size else given, done.attempt)
        order = self._resume_point(job) if self._plan else pb.Order(kind=pb.Order.PROBE)
        if order is None:
            return StateLost(tuple(view.rank for view in job.ranks if view.report.held.built))
        order.rendezvous, order.announce_shapes = job.ranks[0].report.rendezvous, notes.no_forecasts
        return OrderChosen(order)

    async def newest_state(self, job: JobView, spoiled_step: int | None) -> StateChosen:
        """Implements `KeepsState`."""
        commit = last_commit([view.report.held for view in job.ranks])
        sound = [each for each in self._holdings() if not spoiled_step or each.snapshot.id.step < spoiled_step]
        if commit and not commit.attempt:  # It is still what a checkpoint or the seed has given them.
            return StateChosen(0, None)
        if commit:
            step, order = commit.step, pb.Order(kind=pb.Order.SAVE, commit=commit)
        elif whole := newest_snapshot(sound, self._ranks_in):
            step, order = whole.id.step, _conversion_of(whole)
        else:
            return StateChosen(0, None)
        order.rendezvous = job.ranks[0].report.rendezvous
        is_saved = step <= max(self._stored.record.checkpoints or (), default=0)
        return StateChosen(step, None if is_saved else order)

    def fewest_ranks(self) -> int:
        return min(self._launch_at(size).ranks for size in self._sizes())

    async def launch_within(self, slots: int) -> Launch | None:
        for size in self._sizes():
            if (launch := self._launch_at(size)).ranks <= slots:
                if size not in self._can_plan:
                    self._can_plan[size] = await asyncio.to_thread(self._try_to_plan, size)
                if self._can_plan[size]:
                    return launch
        return None

    def resize(self, launch: Launch | None) -> None:
        size = cast(JobSize, launch.size) if launch else None
        self._notes.size = None if size == full_size(self._full_job) else size
        self._plan = self._notes.plan = None
        self.launch = self._launch_at(self._size)
        self._stored.write_notes(self._notes)

    def describe_size(self) -> str:
        if not (size := self._notes.size):
            return ""
        counts = zip(size, full_size(self._full_job), ("pipeline ranks", "replicas"), strict=True)
        return " and ".join(f"{now} of its {full} {what}" for now, full, what in counts if now != full)

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        if order.kind != pb.Order.TRAIN:
            return order
        assert self._plan
        own = pb.Order(
            findings_json=self._notes.findings_json,
            program=self._plan.programs[self._plan.topology.pipeline(rank)],
            plan_json="" if rank else self._notes.first_plan or "",
        )
        own.MergeFrom(order)
        return own

    def find_stragglers(self) -> Stragglers:
        return Stragglers(self._expected_compute_s)

    def view(self, ranks: Sequence[RankView]) -> PipelineView:
        plan = self._plan
        return PipelineView(ranks, self._job, plan.training if plan else None, plan.evaluation if plan else None)

    def diagnose(self, job: PipelineView) -> Diagnosis | None:
        return diagnose_pipeline(job)

    def slow_work(self, job: PipelineView) -> Iterator[Incident]:
        return slow_work(job)

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        incident, failure = diagnosis.incident, diagnosis.failure
        if diagnosis.moves:
            return None
        if failure and failure.shapes_changed:
            warning = (
                f"A message's shape changed in step {incident.step}, and rank {incident.rank} could not simply run "
                f"that step again: {failure.summary}. The job went back to its last snapshot, and from there on tells "
                "each receiver its shapes."
            )
            return Remedy("restart", warning, apply=self._end_forecasts, is_incident=False)
        if failure and failure.unfetched:
            note = partial(self._failed_fetches.update, list(failure.unfetched.items()))
            warning = f"{failure.summary}. The job goes on from another copy, or else from its last checkpoint."
            return Remedy("restart", warning, apply=note, is_incident=False)
        if failure and failure.copies_differ:
            return Remedy("fail", "The job has failed, as it no longer trains one model.")
        if failure and failure.replay_differs:
            cure = "Look for data or state that depends on the time, on files or on the process."
            outcome = f"The job has failed, as it would not end with the weights of an undisturbed one. {cure}"
            return Remedy("fail", str(Check.REPLAY.refusal(outcome)))
        if not (diagnosis.receivers and self._plan):
            return None
        self._remember_node(incident)
        return await asyncio.to_thread(self._reroute, diagnosis, self._plan.training.plan)

    def _expected_compute_s(self, rank: int) -> float:
        assert self._plan
        return self._plan.compute_s[self._plan.topology.pipeline(rank)]

    def _note_probe(self, probed: PipelineView) -> str | None:
        """Return the plan to follow, if the job or the one that it continues gives any."""
        notes, first = self._notes, probed.ranks[0].report
        measured = [view.report.costs_json for view in probed.ranks if view.report.costs_json]
        notes.costs = costs = mean_costs([Costs.model_validate_json(text) for text in measured])
        notes.findings_json = first.findings_json
        notes.resume_checkpoint = notes.resume_checkpoint or first.resume_checkpoint
        with suppress(BadInput, ValueError):
            if sum(plan_from_text(first.earlier_plan_json).layers_per_stage or ()) == len(costs.layers):
                return notes.given_plan or first.earlier_plan_json
        return notes.given_plan

    async def _make_plan(self, placed: PipelineView, given: str | None, attempt: int) -> None:
        job, costs = self._job, self._notes.costs
        assert costs
        marked_nodes = {node.name for node in self._nodes if node.record.rerouted}
        rerouted = {job.topology.pipeline(view.rank) for view in placed.ranks if view.node in marked_nodes}
        plan, self._stored.record.plan = await asyncio.to_thread(
            lambda: make_plan(job, plan_from_text(given) if given else None, costs, rerouted)
        )
        prepared = await asyncio.to_thread(self._prepare, plan)
        self._note_spread(attempt)
        self._adopt(prepared)

    def _note_spread(self, attempt: int) -> None:
        spread = Spread(from_attempt=attempt, size=self._size)
        self._notes.spreads = [*self._notes.spreads, spread][-_KEPT_SPREADS:]

    def _resume_point(self, job: PipelineView) -> pb.Order | None:
        """Return the order that goes on from the last commit, or else from a snapshot, or else from the checkpoints.

        None means that some ranks have trained beyond all of these, and have to be started afresh.
        """
        notes, held = self._notes, [view.report.held for view in job.ranks]
        order = pb.Order(kind=pb.Order.TRAIN, resume_checkpoint=notes.resume_checkpoint)
        if notes.size:
            order.size.CopyFrom(pb.Size(**notes.size._asdict()))
        if commit := last_commit(held):
            order.commit.CopyFrom(commit)
        elif whole := newest_snapshot(self._holdings(), self._ranks_in):
            if self._spread_in(whole.id.attempt) is not notes.spreads[-1]:
                return _conversion_of(whole)
            order.snapshot.CopyFrom(whole.id)
            order.snapshot_sources.update(whole.sources([view.node for view in job.ranks]))
        elif any(each.built for each in held):
            return None
        return order

    def _holdings(self) -> list[Holding]:
        """A node that is cut off cannot hand anything out, and any other that is quarantined is asked last."""
        holdings = [
            Holding(snapshot, node.name, node.peer_address)
            for node in sorted(self._nodes, key=lambda node: node.record.quarantine is not None)
            if node.present and not (node.record.quarantine and node.record.quarantine.unreachable)
            for snapshot in node.heartbeat.snapshots
            if snapshot.job == self._stored.record.id
        ]

        def failures(holding: Holding) -> int:
            return self._failed_fetches[holding.snapshot.rank, holding.address]

        return sorted((holding for holding in holdings if failures(holding) < _FETCH_TRIES), key=failures)

    def _spread_in(self, attempt: int) -> Spread | None:
        return next((spread for spread in reversed(self._notes.spreads) if spread.from_attempt <= attempt), None)

    def _ranks_in(self, attempt: int) -> int:
        return self._launch_at(spread.size).ranks if (spread := self._spread_in(attempt)) else 0

    def _sizes(self) -> list[JobSize]:
        """A job is probed at its full size, since what is safe there is safe with fewer ranks too."""
        return sizes_of(self._full_job) if self._notes.costs else [self._size]

    def _launch_at(self, size: JobSize) -> Launch:
        job = self._full_job
        launcher, group = (
            pb.HUGGINGFACE_WORKLOAD if job.workload.huggingface else pb.PYTHON_WORKLOAD,
            job.tensor_parallel.ranks,
        )
        return Launch(size.pipeline_ranks * size.data_ranks * group, group, launcher, size)

    def _try_to_plan(self, size: JobSize) -> bool:
        """Whether there is a plan at this size, within the job's memory limit."""
        assert self._notes.costs
        with suppress(BadInput):
            return bool(make_plan(at_size(self._full_job, size), None, self._notes.costs, ()))
        return False

    def _prepare(self, plan: Plan) -> PreparedPlan:
        assert self._notes.costs
        return PreparedPlan.of(self._job, plan, self._notes.costs)

    def _adopt(self, plan: PreparedPlan) -> None:
        self._plan, self._notes.plan = plan, plan.text
        self._notes.first_plan = self._notes.first_plan or plan.text
        self._stored.write_notes(self._notes)

    def _reroute(self, diagnosis: Diagnosis, plan: Plan) -> Remedy | None:
        if not (reroute := choose_reroute(diagnosis, plan, self._job.topology)):
            return None
        try:
            rerouted = lower_again(plan, reroute.routing, self._notes.costs)
        except CyclicOrder as cycle:
            return Remedy("fail", str(cycle))
        adopt = partial(self._adopt, self._prepare(rerouted))
        return Remedy("reroute", reroute.outcome, adopt, stream_changes(plan, rerouted))

    def _remember_node(self, incident: Incident) -> None:
        """Mark a node on which a side stream's receive has stuck, so that later jobs start rerouted there."""
        node = self._nodes.by_name.get(incident.node or "")
        if node and incident.kind == "stuck_transfer" and incident.stream != DEFAULT_STREAM:
            node.record.rerouted = (
                f"{incident.ops[0]} stuck on stream {incident.stream} in job {self._stored.record.id}."
            )
            self._nodes.save(node)

    def _end_forecasts(self) -> None:
        self._notes.no_forecasts = True
        self._stored.write_notes(self._notes)


def _conversion_of(snapshot: WholeSnapshot) -> pb.Order:
    return pb.Order(kind=pb.Order.CONVERT, snapshot=snapshot.id, snapshot_sources=snapshot.sources())
