"""A job's plans: what can be checked at submission, and what is made once the workload has been probed."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from stageward.errors import BadInput
from stageward.files import read_plan, read_schedule
from stageward.job import Job, is_csv
from stageward.planner.auto import choose
from stageward.planner.cuts import Choice, check_cut, cut_for
from stageward.plans.builtin_schedules import check_schedule_size, make_schedule, stage_count
from stageward.plans.costs import Costs
from stageward.plans.lowering import Routing, lower, lower_again
from stageward.plans.plan import Plan, check_size, dump_plan
from stageward.plans.simulator import PlanDeadlocks, simulate
from stageward.plans.verifier import verify
from stageward.uploads import unpack
from stageward_coordinator.diagnosis.job_view import PlanIndex
from stageward_coordinator.records import PlanSummary

DEFAULT_MICROBATCHES = 8


def admit(job: Job) -> tuple[Job, str | None]:
    """The job with its micro-batch count settled, and the text of its plan if its own files give one."""
    pipeline = job.pipeline
    with tempfile.TemporaryDirectory() as uploaded:
        unpack(
            {name: job.files[name] for name in (pipeline.plan, pipeline.schedule) if name in job.files}, Path(uploaded)
        )
        plan = _given_plan(job, Path(uploaded))
    microbatches = plan.schedule.microbatches if plan else pipeline.microbatches or DEFAULT_MICROBATCHES
    if plan:
        key = "pipeline.plan" if pipeline.plan else "pipeline.schedule"
        for name, wanted, held in (
            ("ranks", pipeline.ranks, len(plan.ranks)),
            ("microbatches", pipeline.microbatches, microbatches),
            ("layers_per_stage", pipeline.layers_per_stage, plan.layers_per_stage),
        ):
            if wanted and held and wanted != held:
                raise BadInput(
                    f"pipeline.{name}: it is {wanted}, but the file under {key} has {held}. Make them agree."
                )
        stages = plan.schedule.stages
    elif pipeline.schedule == "auto":
        stages = max(pipeline.ranks, len(pipeline.layers_per_stage or ()))
        check_size(stages * microbatches * 7)
    else:
        stages = stage_count(pipeline.schedule, pipeline.ranks, pipeline.chunks)
        check_schedule_size(pipeline.schedule, pipeline.ranks, microbatches, pipeline.chunks)
    check_cut(stages, None, pipeline.layers_per_stage)
    check_size(stages * 3 * (job.eval.microbatches if job.eval else 0))
    settled = job.model_copy(update={"pipeline": pipeline.model_copy(update={"microbatches": microbatches})})
    return settled, dump_plan(plan) if plan else None


def _given_plan(job: Job, uploaded: Path) -> Plan | None:
    pipeline = job.pipeline
    try:
        if not pipeline.plan:
            return lower(read_schedule(uploaded / pipeline.schedule), Routing()) if is_csv(pipeline.schedule) else None
        plan = read_plan(uploaded / pipeline.plan)
    except BadInput as error:
        raise BadInput(
            f"pipeline.{'plan' if pipeline.plan else 'schedule'}: {error}".replace(f"{uploaded}/", "")
        ) from None
    finding = verify(plan)
    risky = finding.verdict in ("deadlock", "needs_concurrency")
    if finding.verdict != "safe" and not (risky and pipeline.allow_unsafe):
        cure = " To run it as it is, set pipeline.allow_unsafe." if risky else ""
        raise BadInput(f"pipeline.plan: its verdict is {finding.verdict}, not safe. {finding.message}{cure}")
    return plan


@dataclass(frozen=True)
class JobPlans:
    training: PlanIndex
    evaluation: PlanIndex | None
    compute_s: list[float]
    """What the costs predict for each pipeline rank in a step."""

    @classmethod
    def of(cls, job: Job, plan: Plan, costs: Costs) -> "JobPlans":
        assert plan.layers_per_stage
        verdict = verify(plan).verdict
        assert verdict == "safe" or job.pipeline.allow_unsafe, verdict
        evaluation = None
        if job.eval:
            forwards = plan.schedule.forward_only(job.eval.microbatches)
            evaluation = PlanIndex(lower(forwards, Routing.of_plan(plan)), safe=True)
        stage_costs = costs.of_stages(plan.layers_per_stage)
        compute_s = [sum(map(stage_costs.time, ops)) for ops in plan.schedule.ranks]
        return cls(PlanIndex(plan, safe=verdict == "safe"), evaluation, compute_s)


def make_plan(job: Job, given: Plan | None, costs: Costs, rerouted: Iterable[int]) -> tuple[Plan, PlanSummary]:
    """`rerouted` are the pipeline ranks that sit on a node where a transfer once stuck."""
    pipeline = job.pipeline
    choice = _choose(job, given, costs)
    if given and pipeline.plan:
        plan = replace(given, layers_per_stage=tuple(choice.layers_per_stage))
    else:
        plan = lower(
            choice.schedule,
            Routing.of_policy(pipeline.streams, pipeline.ranks),
            choice.layers_per_stage,
            costs,
        )
    reason, routing = choice.reason, Routing.of_plan(plan)
    if (cautious := routing.with_receives(rerouted)) != routing:
        plan = lower_again(plan, cautious, costs)
        reason += " Receives start on the default stream on nodes where a transfer once stuck."
    try:
        predicted_s = simulate(plan, costs.of_stages(choice.layers_per_stage)).step_time
    except PlanDeadlocks:  # It was admitted under `allow_unsafe`.
        predicted_s = None
    summary = PlanSummary(
        schedule=choice.name,
        layers_per_stage=list(choice.layers_per_stage),
        rank_of_stage=plan.schedule.placement,
        reason=reason.strip(),
        collective_streams=job.collective_streams(),
        predicted_step_s=predicted_s,
    )
    return plan, summary


def _choose(job: Job, given: Plan | None, costs: Costs) -> Choice:
    pipeline = job.pipeline
    assert pipeline.microbatches
    if given:
        name = Path(pipeline.plan or pipeline.schedule).name
        return cut_for(name, given.schedule, costs, given.layers_per_stage or pipeline.layers_per_stage)
    if pipeline.schedule == "auto":
        limited = costs.model_copy(update={"memory_limit": pipeline.memory_limit_mb})
        return choose(limited, pipeline.ranks, pipeline.microbatches, pipeline.layers_per_stage)
    schedule = make_schedule(pipeline.schedule, pipeline.ranks, pipeline.microbatches, pipeline.chunks)
    return cut_for(pipeline.schedule, schedule, costs, pipeline.layers_per_stage)
