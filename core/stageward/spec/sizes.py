"""The smaller sizes to which a job may shrink, and what its job file comes to at each."""

from typing import NamedTuple

from stageward.spec.job import Job, is_csv


class JobSize(NamedTuple):
    """The numbers of ranks that can change while a job runs. A tensor group always stays as it is."""

    pipeline_ranks: int
    data_ranks: int


def full_size(job: Job) -> JobSize:
    return JobSize(job.pipeline.ranks, job.data_parallel.ranks)


def sizes_of(job: Job) -> list[JobSize]:
    """Every size that the job's `min_ranks` allow, the fastest first. Of two that are as fast, the smaller is first."""
    pipeline, data = job.pipeline, job.data_parallel
    sizes = [
        JobSize(stages, replicas)
        for stages in range(pipeline.min_ranks or pipeline.ranks, pipeline.ranks + 1)
        for replicas in range(data.min_ranks or data.ranks, data.ranks + 1)
    ]
    return sorted(
        sizes,
        key=lambda size: (
            _share(job, pipeline.microbatches or 1, size) / size.pipeline_ranks,
            size != full_size(job),
            size.pipeline_ranks * size.data_ranks,
        ),
    )


def microbatches_of(replica: int, replicas: int, total: int) -> range:
    """Return which of a step's `total` micro-batches a replica works on. The first replicas may have one more."""
    each, rest = divmod(total, replicas)
    first = replica * each + min(replica, rest)
    return range(first, first + each + (replica < rest))


def fixed_cut(job: Job) -> tuple[int, ...] | None:
    """Return the job's `layers_per_stage`, if it keeps that at every size."""
    pipeline, data = job.pipeline, job.data_parallel
    loses_stages, loses_replicas = ((each.min_ranks or each.ranks) < each.ranks for each in (pipeline, data))
    has_own_plan = pipeline.plan or is_csv(pipeline.schedule)
    return None if loses_stages or (loses_replicas and has_own_plan) else pipeline.layers_per_stage


def at_size(job: Job, size: JobSize) -> Job:
    """Return the job as it runs at this size. Each replica takes more micro-batches, so the global batch stays.

    Where the replicas do not divide them, those with one less begin with a micro-batch that counts for nothing.
    """
    if size == full_size(job):
        return job
    pipeline = job.pipeline
    assert pipeline.microbatches
    changes: dict[str, object] = {
        "ranks": size.pipeline_ranks,
        "microbatches": _share(job, pipeline.microbatches, size),
    }
    if size.pipeline_ranks != pipeline.ranks:
        changes["layers_per_stage"] = None
    if pipeline.plan or is_csv(pipeline.schedule):  # Those files are for the full size.
        changes |= {"plan": None, "schedule": "auto", "layers_per_stage": None}
    evaluation = job.eval and job.eval.model_copy(update={"microbatches": _share(job, job.eval.microbatches, size)})
    return job.model_copy(
        update={
            "pipeline": pipeline.model_copy(update=changes),
            "data_parallel": job.data_parallel.model_copy(update={"ranks": size.data_ranks}),
            "eval": evaluation,
        }
    )


def _share(job: Job, each: int, size: JobSize) -> int:
    """How many micro-batches a replica has at this size, if it has `each` at the full one."""
    return -(-each * job.data_parallel.ranks // size.data_ranks)
