"""Makes a pipeline job's plan from what its probe has measured, keeps it, and gives each rank its part."""

import asyncio
from contextlib import suppress
from typing import cast

from stageward.errors import BadInput
from stageward.plans.costs import Costs, mean_costs
from stageward.plans.plan import Plan
from stageward.spec.job import Job
from stageward.spec.sizes import JobSize, at_size, full_size
from stageward_coordinator.pipeline.plans import PlanNotes, PreparedPlan, SizePeriod, make_plan, plan_from_text
from stageward_coordinator.pipeline.view import PipelineView
from stageward_coordinator.records import PlanSummary
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb

_KEPT_PERIODS = 8


class PipelinePlanning:
    """Implements `FollowsPlan`. It owns the job's stored notes, which have its costs, its plans and its size."""

    def __init__(self, stored: StoredJob, nodes: Nodes) -> None:
        self._stored = stored
        self._nodes = nodes
        self.notes = stored.read_notes(PlanNotes)
        self.plan: PreparedPlan | None = None
        """None until the job has been probed, and again after each change of size."""

    @property
    def full_job(self) -> Job:
        """The job as it was submitted."""
        return cast(Job, self._stored.spec.job)

    @property
    def summary(self) -> PlanSummary | None:
        return self._stored.record.plan

    @property
    def size(self) -> JobSize:
        return self.notes.size or full_size(self.full_job)

    @property
    def job(self) -> Job:
        """The job at the size in force."""
        return at_size(self.full_job, self.size)

    async def load(self) -> None:
        text = self.notes.plan
        if text:
            self.plan = await asyncio.to_thread(lambda: self.prepare(plan_from_text(text)))
            if not self.notes.size_periods:  # The first release did not store them.
                self._begin_period(0)

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        if order.kind != pb.Order.TRAIN:
            return order
        assert self.plan
        pipeline_rank = self.plan.topology.pipeline(rank)
        ranks_order = pb.Order(
            findings_json=self.notes.findings_json,
            program=self.plan.programs[pipeline_rank],
            memory=self.plan.memory[pipeline_rank],
        )
        if rank == 0:
            ranks_order.plan_json = self.notes.first_plan or ""
        ranks_order.MergeFrom(order)
        return ranks_order

    async def take_results(self, done: pb.Order, job: PipelineView) -> None:
        """Note what a finished order has brought, and make a plan if the job has its costs and lacks one."""
        given_plan = self.notes.given_plan
        if done.kind == pb.Order.CONVERT:  # Snapshots from earlier sizes are of no more use.
            del self.notes.size_periods[:-1]
            self._save()
        elif done.kind == pb.Order.PROBE:
            self._note_probe(job)
            given_plan = given_plan or self._plan_of_continued_job(job)
        if self.notes.costs and not self.plan:
            is_shrunk = self.notes.size is not None
            await self._make_plan(job, None if is_shrunk else given_plan, done.attempt)

    def training_settings(self) -> pb.Order:
        """Return the fields that every order to train has, whatever state it goes on from."""
        notes = self.notes
        settings = pb.Order(resume_checkpoint=notes.resume_checkpoint, announce_shapes=notes.announces_shapes)
        if notes.size:
            settings.size.CopyFrom(pb.Size(**notes.size._asdict()))
        return settings

    def outdated_ranks(self, job: PipelineView) -> tuple[int, ...]:
        """Return the ranks that need new processes before they can follow the plan in force."""
        outdated = set(self.notes.outdated_processes)
        return tuple(view.rank for view in job.ranks if view.state.process in outdated)

    def period_of(self, attempt: int) -> SizePeriod | None:
        """Return the period that an attempt belongs to, or None if its snapshots are of no more use."""
        for period in reversed(self.notes.size_periods):
            if period.from_attempt <= attempt:
                return period
        return None

    def prepare(self, plan: Plan) -> PreparedPlan:
        assert self.notes.costs
        return PreparedPlan.of(self.job, plan, self.notes.costs)

    def adopt(self, plan: PreparedPlan) -> None:
        self.plan = plan
        self.notes.plan = plan.text
        self.notes.first_plan = self.notes.first_plan or plan.text
        self._save()

    def adopt_smaller(self, plan: PreparedPlan, summary: PlanSummary, failed_peaks: dict[int, float]) -> None:
        """Go on with a plan that needs less memory. It becomes the output's plan too, for later runs to use."""
        assert self.plan
        notes = self.notes
        supervision = self._stored.supervision
        if plan.training.plan.layers_per_stage != self.plan.training.plan.layers_per_stage:
            notes.recuts += 1
            self._begin_period(supervision.attempt + 1)
        if notes.size is None:
            notes.first_plan = plan.text
        notes.failed_peaks = failed_peaks
        notes.outdated_processes = [placed.process for placed in supervision.ranks]
        self._stored.record.plan = summary
        self.adopt(plan)

    def note_retry(self, step: int) -> None:
        self.notes.retried_step = step
        self._save()

    def change_size(self, size: JobSize | None) -> None:
        """Drop the plan, so that the next is made for this size. None stands for the full one."""
        size = None if size == full_size(self.full_job) else size
        if size == self.notes.size:  # The job only moves, and equal bits depend on its plan.
            return
        self.notes.size = size
        self.notes.plan = None
        self.notes.failed_peaks = {}
        self.notes.recuts = 0
        self.plan = None
        self._save()

    def announce_shapes_from_now(self) -> None:
        self.notes.announces_shapes = True
        self._save()

    def _note_probe(self, probed: PipelineView) -> None:
        notes = self.notes
        first = probed.ranks[0].report
        measured = [view.report.costs_json for view in probed.ranks if view.report.costs_json]
        notes.costs = mean_costs([Costs.model_validate_json(text) for text in measured])
        notes.findings_json = first.findings_json
        notes.resume_checkpoint = notes.resume_checkpoint or first.resume_checkpoint

    def _plan_of_continued_job(self, probed: PipelineView) -> str | None:
        """Return the plan of the job whose output this one continues, if there is one and it fits the model."""
        assert self.notes.costs
        text = probed.ranks[0].report.earlier_plan_json
        with suppress(BadInput, ValueError):
            if sum(plan_from_text(text).layers_per_stage or ()) == len(self.notes.costs.layers):
                return text
        return None

    async def _make_plan(self, placed: PipelineView, given: str | None, attempt: int) -> None:
        job = self.job
        costs = self.notes.costs
        assert costs
        marked_nodes = {node.name for node in self._nodes if node.record.rerouted}
        rerouted = {job.topology.pipeline(view.rank) for view in placed.ranks if view.node in marked_nodes}
        plan, self._stored.record.plan = await asyncio.to_thread(
            lambda: make_plan(job, plan_from_text(given) if given else None, costs, rerouted)
        )
        prepared = await asyncio.to_thread(self.prepare, plan)
        self._begin_period(attempt)
        self.adopt(prepared)

    def _begin_period(self, attempt: int) -> None:
        period = SizePeriod(from_attempt=attempt, size=self.size)
        self.notes.size_periods = [*self.notes.size_periods, period][-_KEPT_PERIODS:]

    def _save(self) -> None:
        self._stored.write_notes(self.notes)
