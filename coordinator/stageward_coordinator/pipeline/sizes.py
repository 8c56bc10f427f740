"""The sizes at which a pipeline job can run, while a lost node has no spare."""

import asyncio
from typing import cast

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward.spec.sizes import JobSize, at_size, full_size, sizes_of
from stageward_coordinator.pipeline.planning import PipelinePlanning
from stageward_coordinator.pipeline.plans import make_plan
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_proto import control_pb2 as pb


def launch_at(job: Job, size: JobSize) -> Launch:
    launcher = pb.HUGGINGFACE_WORKLOAD if job.workload.huggingface else pb.PYTHON_WORKLOAD
    group_size = job.tensor_parallel.ranks
    return Launch(size.pipeline_ranks * size.data_ranks * group_size, group_size, launcher, size)


class PipelineSizes:
    """Implements `ChangesSize`, within the `min_ranks` of the job file."""

    starts_smaller = False

    def __init__(self, planning: PipelinePlanning) -> None:
        self._planning = planning
        self._can_plan: dict[JobSize, bool] = {full_size(planning.full_job): True}
        self.launch = launch_at(planning.full_job, planning.size)

    def fewest_ranks(self) -> int:
        return min(launch_at(self._planning.full_job, size).ranks for size in self._candidates())

    async def launch_within(self, slots: int) -> Launch | None:
        for size in self._candidates():
            launch = launch_at(self._planning.full_job, size)
            if launch.ranks > slots:
                continue
            if size not in self._can_plan:
                self._can_plan[size] = await asyncio.to_thread(self._try_to_plan, size)
            if self._can_plan[size]:
                return launch
        return None

    def resize(self, launch: Launch | None) -> None:
        self._planning.change_size(cast(JobSize, launch.size) if launch else None)
        self.launch = launch_at(self._planning.full_job, self._planning.size)

    def can_grow_now(self, job: JobView) -> bool:
        """The ranks save before they end, so they have to be able to."""
        return not any(view.cannot_write for view in job.unusual)

    def describe_change(self, step: int) -> str:
        size = self.describe_size() or "all its ranks again"
        return (
            f"From step {step + 1} the job runs with {size}, on the same batches. Equal bits end there: it is now "
            "within the reference tolerance of an undisturbed job."
        )

    def describe_size(self) -> str:
        size = self._planning.notes.size
        if not size:
            return ""
        full = full_size(self._planning.full_job)
        parts = []
        if size.pipeline_ranks != full.pipeline_ranks:
            parts.append(f"{size.pipeline_ranks} of its {full.pipeline_ranks} pipeline ranks")
        if size.data_ranks != full.data_ranks:
            parts.append(f"{size.data_ranks} of its {full.data_ranks} replicas")
        return " and ".join(parts)

    def _candidates(self) -> list[JobSize]:
        """Return the sizes to try, best first."""
        # A job is probed at its full size, since what is safe there is safe with fewer ranks too.
        if not self._planning.notes.costs:
            return [self._planning.size]
        return sizes_of(self._planning.full_job)

    def _try_to_plan(self, size: JobSize) -> bool:
        """Whether there is a plan at this size, within the job's memory limit."""
        costs = self._planning.notes.costs
        assert costs
        try:
            make_plan(at_size(self._planning.full_job, size), None, costs, ())
        except BadInput:
            return False
        return True
