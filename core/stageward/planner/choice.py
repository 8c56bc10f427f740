"""The schedule and the cut for a job's `pipeline`, whether it gives them or leaves them open."""

from pathlib import Path

from stageward.job import Pipeline
from stageward.planner.auto import choose
from stageward.planner.cuts import Choice, cut_for, within_limit
from stageward.plans.builtin_schedules import make_schedule
from stageward.plans.costs import Costs
from stageward.plans.plan import Plan


def choice_for(pipeline: Pipeline, given: Plan | None, costs: Costs) -> Choice:
    """`given` is the job's own plan, from a plan file or a CSV schedule."""
    assert pipeline.microbatches
    cut, limit = pipeline.layers_per_stage, pipeline.memory_limit_mb
    if given:
        name, schedule, cut = (
            Path(pipeline.plan or pipeline.schedule).name,
            given.schedule,
            given.layers_per_stage or cut,
        )
    elif pipeline.schedule == "auto":
        return choose(costs.model_copy(update={"memory_limit": limit}), pipeline.ranks, pipeline.microbatches, cut)
    else:
        name = pipeline.schedule
        schedule = make_schedule(name, pipeline.ranks, pipeline.microbatches, pipeline.chunks)
    choice = cut_for(name, schedule, costs, cut)
    return within_limit(choice, costs, limit, may_move=not cut) if limit else choice
