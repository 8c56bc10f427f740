"""A pipeline job's plan: making it from the measured costs, and the forms in which it is stored and used."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pydantic import BaseModel, Field

from stageward.planner.choice import choice_for
from stageward.planner.cuts import Choice
from stageward.planner.memory import MIB, predicted_peak, training_peaks
from stageward.plans.costs import Costs, ranges_by_stage
from stageward.plans.lowering import Routing, lower, lower_again
from stageward.plans.plan import Plan, dump_plan, parse_plan
from stageward.plans.simulator import PlanDeadlocks, simulate
from stageward.plans.verifier import verify
from stageward.spec.job import Job
from stageward.spec.sizes import JobSize
from stageward.topology import Topology
from stageward.wording import names_by_stage
from stageward_coordinator.pipeline.view import PlanIndex
from stageward_coordinator.records import PlanSummary
from stageward_proto import control_pb2 as pb
from stageward_proto.programs import program_of

_ASKED_TO_RECOMPUTE = "It recomputes its layers, as its job file asks."


class SizePeriod(BaseModel):
    """The job's size and cut from some attempt on. A snapshot is whole with a part from each rank of its period."""

    from_attempt: int
    size: JobSize


class PlanNotes(BaseModel):
    """What the store keeps about a job's plans. Each plan is the text of a plan file. An alias is a stored name."""

    given_plan: str | None = None
    """The job's own plan, from `pipeline.plan` or a CSV schedule."""
    costs: Costs | None = None
    findings_json: str = ""
    """What the probe has found out about the workload, for the ranks to train by."""
    first_plan: str | None = None
    plan: str | None = None
    """The plan in force, which differs from the first after a reroute."""
    announces_shapes: bool = Field(default=False, alias="no_forecasts")
    """Set once trusting the shapes of messages has cost the job a return to its snapshot."""
    size: JobSize | None = None
    """The numbers of ranks in force, while the job has shrunk."""
    size_periods: list[SizePeriod] = Field(default=[], alias="spreads")
    """The last few, oldest first. Snapshots from before the first are of no more use."""
    resume_checkpoint: str = ""
    """What the job's `resume` path has been resolved to."""
    outdated_processes: list[str] = []
    """Those that ran before the plan was changed to save memory. Their stages were built for the old one."""
    failed_peaks: dict[int, float] = {}
    """For each pipeline rank that has run out of memory at this size, the peak that was then predicted for it."""
    recuts: int = 0
    """How often the cut has been changed to save memory."""
    retried_step: int = -1
    """The last step in which a GPU has run out of memory with no plan left to try. The probe is step 0."""


def plan_from_text(text: str) -> Plan:
    return parse_plan(json.loads(text))


@dataclass(frozen=True)
class PreparedPlan:
    """A plan with all that is derived from it. For a large one that takes seconds, so it is made on a thread."""

    text: str
    topology: Topology
    training: PlanIndex
    evaluation: PlanIndex | None
    programs: list[pb.Program]
    """What each pipeline rank is sent."""
    compute_s: list[float]
    """For how long each pipeline rank computes in a step, as the costs predict."""
    memory: list[pb.MemoryOrder]
    """What each pipeline rank is told about its memory."""

    @classmethod
    def of(cls, job: Job, plan: Plan, costs: Costs) -> "PreparedPlan":
        assert plan.layers_per_stage
        verdict = verify(plan).verdict
        assert verdict == "safe" or job.pipeline.allow_unsafe, verdict
        forwards = None
        if job.eval:
            forwards = lower(plan.schedule.forward_only(job.eval.microbatches), Routing.of_plan(plan))
        stage_costs = costs.of_stages(plan.layers_per_stage, plan.recomputed_stages)
        streams = job.collective_streams()
        names = names_by_stage(costs.names, plan.layers_per_stage) if costs.names else []
        return cls(
            text=dump_plan(plan),
            topology=job.topology,
            training=PlanIndex(plan, safe=verdict == "safe", names_by_stage=names),
            evaluation=PlanIndex(forwards, safe=True) if forwards else None,
            programs=[program_of(rank, plan, forwards, streams) for rank in range(len(plan.ranks))],
            compute_s=[sum(map(stage_costs.time, ops)) for ops in plan.schedule.ranks],
            memory=_memory_orders(choice_in(plan), costs),
        )


def choice_in(plan: Plan, name: str = "") -> Choice:
    """Return what planning has decided in a job's plan."""
    assert plan.layers_per_stage
    return Choice(name, plan.schedule, plan.layers_per_stage, recomputed_stages=plan.recomputed_stages)


def _memory_orders(choice: Choice, costs: Costs) -> list[pb.MemoryOrder]:
    placement = choice.schedule.placement
    optimizer_states = choice.stage_costs(costs).optimizer_states(placement)
    orders = [
        pb.MemoryOrder(optimizer_bytes=int(optimizer_mib * MIB), peak_bytes=int(peak_mib * MIB))
        for optimizer_mib, peak_mib in zip(optimizer_states, training_peaks(choice, costs), strict=True)
    ]
    layers_of = ranges_by_stage(choice.layers_per_stage)
    for stage in choice.recomputed_stages:
        orders[placement[stage]].recomputed_layers.extend(layers_of[stage])
    return orders


def make_plan(job: Job, given: Plan | None, costs: Costs, rerouted: Iterable[int]) -> tuple[Plan, PlanSummary]:
    """Make the job's first plan at one size.

    `rerouted` are the pipeline ranks that sit on a node where a transfer once stuck.
    """
    pipeline = job.pipeline
    choice = choice_for(pipeline, given, costs)
    if given and pipeline.plan:
        plan = replace(
            given, layers_per_stage=tuple(choice.layers_per_stage), recomputed_stages=choice.recomputed_stages
        )
    else:
        plan = lower(
            choice.schedule,
            Routing.of_policy(pipeline.streams, pipeline.ranks),
            choice.layers_per_stage,
            costs,
            choice.recomputed_stages,
        )
    routing = Routing.of_plan(plan)
    cautious = routing.with_receives(rerouted)
    if cautious != routing:
        plan = lower_again(plan, cautious, costs)
        caution = "Receives start on the default stream on nodes where a transfer once stuck."
        choice = replace(choice, reason=f"{choice.reason} {caution}")
    return plan, summary_of(job, choice, plan, costs)


def summary_of(job: Job, choice: Choice, plan: Plan, costs: Costs) -> PlanSummary:
    try:
        predicted_s = simulate(plan, choice.stage_costs(costs)).step_time
    except PlanDeadlocks:  # It was admitted under `allow_unsafe`.
        predicted_s = None
    return PlanSummary(
        schedule=choice.name,
        layers_per_stage=list(choice.layers_per_stage),
        layer_names=list(costs.names or ()),
        rank_of_stage=plan.schedule.placement,
        recomputed_stages=list(choice.recomputed_stages),
        reason=f"{choice.explanation} {_ASKED_TO_RECOMPUTE if job.recompute else ''}".strip(),
        collective_streams=job.collective_streams(),
        predicted_step_s=predicted_s,
        predicted_peak_memory_mb=predicted_peak(choice, costs),
    )
