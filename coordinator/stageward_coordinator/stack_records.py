"""Stacks, as the REST API shows them and the store keeps them."""

from pydantic import BaseModel, ConfigDict

from stageward_proto import control_pb2 as pb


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

    model_config = ConfigDict(from_attributes=True)

    name: str
    frames: list[FrameOfStack]
    is_stalled: bool
    """Whether it shows where the rank stands still, if that does, or has raised. At most one of a rank's does."""


class StackGroup(BaseModel):
    """Ranks whose threads all stand at the same places."""

    ranks: list[int]
    started_by: int | None
    """If several ranks have started ranks that are numbered alike: the one that has started these."""
    threads: list[StackOfThread]
    note: str
    """Why there are no threads, what NCCL reports, or the exception that was raised."""

    @classmethod
    def of(cls, stack: pb.RankStack, ranks: list[int], started_by: int | None = None) -> "StackGroup":
        threads = list(map(StackOfThread.model_validate, stack.threads))
        return cls(ranks=ranks, started_by=started_by, threads=threads, note=stack.note)
