"""What can be checked about a pipeline job when it is submitted, before any rank has built its workload."""

import tempfile
from pathlib import Path

from stageward.errors import BadInput
from stageward.planner.cuts import check_cut
from stageward.plans.builtin_schedules import check_schedule_size, stage_count
from stageward.plans.lowering import Routing, lower
from stageward.plans.plan import MOST_OPS_EACH, Plan, check_size, dump_plan
from stageward.plans.verifier import verify
from stageward.spec.files import read_plan, read_schedule
from stageward.spec.job import Job, is_csv
from stageward.spec.uploads import unpack

DEFAULT_MICROBATCHES = 8
_EVALUATION_OPS_EACH = 3
"""For each stage and micro-batch: a receive, a forward and a send."""


def admit(job: Job) -> tuple[Job, str | None]:
    """Return the job with its micro-batch count settled, and the text of its plan if its own files give one."""
    pipeline = job.pipeline
    with tempfile.TemporaryDirectory() as uploaded:
        own_files = {name: job.files[name] for name in (pipeline.plan, pipeline.schedule) if name in job.files}
        unpack(own_files, Path(uploaded))
        plan = _given_plan(job, Path(uploaded))
    microbatches = plan.schedule.microbatches if plan else pipeline.microbatches or DEFAULT_MICROBATCHES
    if plan:
        _check_agreement(job, plan)
        stages = plan.schedule.stages
    elif pipeline.schedule == "auto":
        stages = max(pipeline.ranks, len(pipeline.layers_per_stage or ()))
        check_size(stages * microbatches * MOST_OPS_EACH)
    else:
        stages = stage_count(pipeline.schedule, pipeline.ranks, pipeline.chunks)
        check_schedule_size(pipeline.schedule, pipeline.ranks, microbatches, pipeline.chunks)
    check_cut(stages, None, pipeline.layers_per_stage)
    if job.eval:
        check_size(stages * job.eval.microbatches * _EVALUATION_OPS_EACH)
    settled = job.model_copy(update={"pipeline": pipeline.model_copy(update={"microbatches": microbatches})})
    return settled, dump_plan(plan) if plan else None


def _key_of_given_plan(job: Job) -> str:
    return "pipeline.plan" if job.pipeline.plan else "pipeline.schedule"


def _check_agreement(job: Job, plan: Plan) -> None:
    """Refuse a job whose keys contradict the plan or the schedule in its own file."""
    pipeline = job.pipeline
    key = _key_of_given_plan(job)
    for name, in_job, in_file in (
        ("ranks", pipeline.ranks, len(plan.ranks)),
        ("microbatches", pipeline.microbatches, plan.schedule.microbatches),
        ("layers_per_stage", pipeline.layers_per_stage, plan.layers_per_stage),
    ):
        if in_job and in_file and in_job != in_file:
            raise BadInput(f"pipeline.{name}: it is {in_job}, but the file under {key} has {in_file}. Make them agree.")


def _given_plan(job: Job, uploaded: Path) -> Plan | None:
    """Read the job's plan file or CSV schedule, if it has either."""
    pipeline = job.pipeline
    if not pipeline.plan and not is_csv(pipeline.schedule):
        return None
    try:
        if not pipeline.plan:
            return lower(read_schedule(uploaded / pipeline.schedule), Routing())
        plan = read_plan(uploaded / pipeline.plan)
    except BadInput as error:
        problem = str(error).replace(f"{uploaded}/", "")
        raise BadInput(f"{_key_of_given_plan(job)}: {problem}") from None
    finding = verify(plan)
    risky = finding.verdict in ("deadlock", "needs_concurrency")
    if finding.verdict != "safe" and not (risky and pipeline.allow_unsafe):
        cure = " To run it as it is, set pipeline.allow_unsafe." if risky else ""
        raise BadInput(f"pipeline.plan: its verdict is {finding.verdict}, not safe. {finding.message}{cure}")
    return plan
