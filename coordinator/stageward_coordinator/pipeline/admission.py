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


def admit(job: Job) -> tuple[Job, str | None]:
    """Return the job with its micro-batch count settled, and the text of its plan if its own files give one."""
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
        check_size(stages * microbatches * MOST_OPS_EACH)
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
