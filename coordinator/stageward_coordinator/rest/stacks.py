"""The route that reads the stacks of a running job's ranks."""

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from stageward_coordinator.cluster import Conflict
from stageward_coordinator.rest.access import Leader, TheJob
from stageward_coordinator.watchdog.jobs.stacks import SharedStack, read_stacks, stacks_text

router = APIRouter(prefix="/jobs", tags=["Jobs"])


class FrameOfStack(BaseModel):
    """One call in a stack."""

    model_config = ConfigDict(from_attributes=True)

    file: str
    line: int
    function: str
    source: str
    """Empty if the node could not read it."""
    is_users: bool
    """Whether it is the user's own code, and not that of Python, of a library or of Stageward."""


class StackOfThread(BaseModel):
    """A thread of a rank, or of a process that works for it. The innermost frame is the last."""

    name: str
    frames: list[FrameOfStack]


class StackGroup(BaseModel):
    """Ranks whose threads all stand at the same places."""

    ranks: list[int]
    started_by: int | None
    """If several ranks have started ranks that are numbered alike: the one that has started these."""
    threads: list[StackOfThread]
    note: str
    """Why there are no threads, or what NCCL reports."""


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
    stacks = await read_stacks(job.supervision.ranks, cluster.nodes)
    return JobStacks(groups=list(map(_group, stacks)), text=stacks_text(stacks))


def _group(shared: SharedStack) -> StackGroup:
    threads = [
        StackOfThread(name=thread.name, frames=list(map(FrameOfStack.model_validate, thread.frames)))
        for thread in shared.stack.threads
    ]
    return StackGroup(ranks=shared.ranks, started_by=shared.started_by, threads=threads, note=shared.stack.note)
