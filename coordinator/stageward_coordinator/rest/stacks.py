"""The route that reads the stacks of a running job's ranks."""

from fastapi import APIRouter
from pydantic import BaseModel

from stageward_coordinator.cluster import Conflict
from stageward_coordinator.rest.access import Leader, TheJob
from stageward_coordinator.stack_records import StackGroup
from stageward_coordinator.watchdog.jobs.stacks import of_many_ranks, read_stacks

router = APIRouter(prefix="/jobs", tags=["Jobs"])


class JobStacks(BaseModel):
    """The stacks of all of a job's ranks at one moment."""

    groups: list[StackGroup]
    text: str
    """The same, as `stageward stacks` prints it."""


@router.get("/{id}/stacks")
async def get_stacks(job: TheJob, cluster: Leader) -> JobStacks:
    """Read every rank's stack now. The job runs on."""
    record = job.record
    if record.ended or not job.supervision.ranks:
        raise Conflict(f"Job {record.id} has no ranks that run: its state is {record.state}.")
    stacks = of_many_ranks(await read_stacks(job.supervision.ranks, cluster.nodes))
    return JobStacks(groups=stacks.groups, text=stacks.text)
