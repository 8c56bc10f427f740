"""The pipeline job, as the watchdog sees it."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial

from stageward.job import Job
from stageward.plans.costs import Costs, mean_costs
from stageward.plans.lowering import lower_again
from stageward.plans.plan import Plan
from stageward.plans.schedule import CyclicOrder
from stageward.streams import DEFAULT_STREAM
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.diagnosis.verdicts import Diagnosis
from stageward_coordinator.jobs.events import Finished, NextStep, OrderChosen, Remedy, StateLost
from stageward_coordinator.jobs.kind import Launch
from stageward_coordinator.jobs.stored import StoredJob
from stageward_coordinator.nodes.registry import Nodes
from stageward_coordinator.pipeline.plans import PlanNotes, PreparedPlan, make_plan, plan_from_text
from stageward_coordinator.pipeline.reroutes import choose_reroute, stream_changes
from stageward_coordinator.pipeline.resume import resume_point
from stageward_coordinator.pipeline.verdicts import diagnose_pipeline
from stageward_coordinator.pipeline.view import PipelineView
from stageward_coordinator.records import Incident
from stageward_proto import control_pb2 as pb


class PipelineJob:
    """Implements `JobKind`. Its ranks first probe the workload, and then train by the plan that is made from that."""

    def __init__(self, stored: StoredJob, nodes: Nodes) -> None:
        self._stored, self._nodes = stored, nodes
        self._notes = stored.read_notes(PlanNotes)
        self._plan: PreparedPlan | None = None
        job = stored.spec.job
        launcher = pb.HUGGINGFACE_WORKLOAD if job.workload.huggingface else pb.PYTHON_WORKLOAD
        self.launch = Launch(job.world_size, job.tensor_parallel.ranks, launcher)
        self.progress_file = os.path.join(stored.record.output, "metrics.jsonl")

    @property
    def _job(self) -> Job:
        return self._stored.spec.job

    async def load(self) -> None:
        if text := self._notes.plan:
            self._plan = await asyncio.to_thread(lambda: self._prepare(plan_from_text(text)))

    async def next_step(self, done: pb.Order, job: PipelineView) -> NextStep:
        if done.kind == pb.Order.TRAIN:
            return self._finish(job)
        if done.kind == pb.Order.PROBE:
            await self._make_first_plan(job)
        order = resume_point([view.report.held for view in job.ranks]) if self._plan else pb.Order()
        if order is None:
            return StateLost(tuple(view.rank for view in job.ranks if view.report.held.built))
        order.kind = pb.Order.TRAIN if self._plan else pb.Order.PROBE
        order.rendezvous, order.no_forecasts = job.ranks[0].report.rendezvous, self._notes.no_forecasts
        return OrderChosen(order)

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        if order.kind != pb.Order.TRAIN:
            return order
        assert self._plan
        own = pb.Order(program=self._plan.programs[self._job.topology.pipeline(rank)])
        own.plan_json = "" if rank else self._notes.first_plan or ""
        own.findings_json = self._notes.findings_json
        own.MergeFrom(order)
        return own

    def expected_compute_s(self, rank: int) -> float:
        assert self._plan
        return self._plan.compute_s[self._job.topology.pipeline(rank)]

    def view(self, ranks: Sequence[RankView]) -> PipelineView:
        plan = self._plan
        return PipelineView(ranks, self._job, plan.training if plan else None, plan.evaluation if plan else None)

    def diagnose(self, job: PipelineView) -> Diagnosis | None:
        return diagnose_pipeline(job)

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        incident, failure = diagnosis.incident, diagnosis.failure
        if failure and failure.forecast:
            warning = (
                f"A message's shape changed in step {incident.step}, and rank {incident.rank} could not simply run "
                f"that step again: {failure.summary}. The job went back to its last snapshot, and from there on tells "
                "each receiver its shapes."
            )
            return Remedy("restart", warning, apply=self._end_forecasts, is_incident=False)
        if failure and failure.copies_differ:
            return Remedy("fail", "The job has failed, as it no longer trains one model. Its checkpoints are kept.")
        if not (diagnosis.receivers and self._plan):
            return None
        self._remember_node(incident)
        return await asyncio.to_thread(self._reroute, diagnosis, self._plan.training.plan)

    async def _make_first_plan(self, probed: PipelineView) -> None:
        job, notes = self._job, self._notes
        measured = [view.report.costs_json for view in probed.ranks if view.report.costs_json]
        notes.costs = costs = mean_costs([Costs.model_validate_json(text) for text in measured])
        notes.findings_json = probed.ranks[0].report.findings_json
        marked_nodes = {node.name for node in self._nodes if node.record.rerouted}
        rerouted = {job.topology.pipeline(view.rank) for view in probed.ranks if view.node in marked_nodes}
        plan, self._stored.record.plan = await asyncio.to_thread(
            lambda: make_plan(job, plan_from_text(notes.given_plan) if notes.given_plan else None, costs, rerouted)
        )
        self._adopt(await asyncio.to_thread(self._prepare, plan))

    def _prepare(self, plan: Plan) -> PreparedPlan:
        assert self._notes.costs
        return PreparedPlan.of(self._job, plan, self._notes.costs)

    def _adopt(self, plan: PreparedPlan) -> None:
        self._plan, self._notes.plan = plan, plan.text
        self._notes.first_plan = self._notes.first_plan or plan.text
        self._stored.write_notes(self._notes)

    def _finish(self, job: PipelineView) -> Finished:
        record, step = self._stored.record, job.ranks[0].report.held.committed.step
        unsaved = next((view.report.save_error for view in job.ranks if view.report.save_error), "")
        saved = f"{unsaved}." if unsaved else f"The checkpoint of step {step} is in {record.output}."
        return Finished(complete=step == record.steps, saved=saved)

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
