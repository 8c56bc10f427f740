"""The smaller sizes to which a job may shrink, and what its job file comes to at each."""

from itertools import product
from typing import NamedTuple

from stageward.spec.job import DataParallel, Job, Pipeline, is_csv


class JobSize(NamedTuple):
    """The numbers of ranks that can change while a job runs. A tensor group always stays as it is."""

    pipeline_ranks: int
    data_ranks: int


def full_size(job: Job) -> JobSize:
    return JobSize(job.pipeline.ranks, job.data_parallel.ranks)


def sizes_of(job: Job) -> list[JobSize]:
    """Every size that the job's `min_ranks` allow, the fastest first. Of two that are as fast, the smaller is first."""

    def preference(size: JobSize) -> tuple[float, bool, int]:
        work_per_rank = _microbatches_per_replica(job, job.pipeline.microbatches or 1, size) / size.pipeline_ranks
        return work_per_rank, size != full_size(job), size.pipeline_ranks * size.data_ranks

    sizes = product(_rank_counts(job.pipeline), _rank_counts(job.data_parallel))
    return sorted((JobSize(*size) for size in sizes), key=preference)


def _rank_counts(section: Pipeline | DataParallel) -> range:
    return range(section.min_ranks or section.ranks, section.ranks + 1)


def microbatches_of(replica: int, replicas: int, total: int) -> range:
    """Return which of a step's `total` micro-batches a replica works on. The first replicas may have one more."""
    count, rest = divmod(total, replicas)
    first = replica * count + min(replica, rest)
    if replica < rest:
        count += 1
    return range(first, first + count)


def fixed_cut(job: Job) -> tuple[int, ...] | None:
    """Return the job's `layers_per_stage`, if it keeps that at every size."""
    pipeline = job.pipeline
    may_lose_stages = len(_rank_counts(pipeline)) > 1
    may_lose_replicas = len(_rank_counts(job.data_parallel)) > 1
    has_own_plan = pipeline.plan or is_csv(pipeline.schedule)
    if may_lose_stages or (may_lose_replicas and has_own_plan):
        return None
    return pipeline.layers_per_stage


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
        "microbatches": _microbatches_per_replica(job, pipeline.microbatches, size),
    }
    if size.pipeline_ranks != pipeline.ranks:
        changes["layers_per_stage"] = None
    if pipeline.plan or is_csv(pipeline.schedule):  # Those files are for the full size.
        changes |= {"plan": None, "schedule": "auto", "layers_per_stage": None}
    evaluation = job.eval
    if evaluation:
        microbatches = _microbatches_per_replica(job, evaluation.microbatches, size)
        evaluation = evaluation.model_copy(update={"microbatches": microbatches})
    return job.model_copy(
        update={
            "pipeline": pipeline.model_copy(update=changes),
            "data_parallel": job.data_parallel.model_copy(update={"ranks": size.data_ranks}),
            "eval": evaluation,
        }
    )


def _microbatches_per_replica(job: Job, at_full_size: int, size: JobSize) -> int:
    """How many micro-batches a replica has at this size, rounded up."""
    total = at_full_size * job.data_parallel.ranks
    return (total + size.data_ranks - 1) // size.data_ranks
