"""The seam between the watchdog and what it watches."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.stragglers import StragglerSearch
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.events import NextStep, Remedy, StateChosen
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_proto import control_pb2 as pb

View = TypeVar("View", bound=JobView)


class JobKind(Protocol[View]):
    """All that the watchdog asks about one job. The asynchronous methods may take seconds, and may raise `BadInput`."""

    # How to start a rank.

    launch: Launch

    async def load(self) -> None:
        """Get ready to go on with a job that another coordinator began."""

    def has_resumed(self) -> None:
        """Take note that an attempt has finished a step."""

    def close(self) -> None:
        """Give up what is held for the job, as it has ended or has passed to another coordinator."""

    async def next_step(self, done: pb.Order, job: View) -> NextStep:
        """Say what follows, now that every rank has carried out the order `done`."""

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        """Add to the job's order what only this rank needs."""

    # At which sizes it can run.

    def fewest_ranks(self) -> int: ...

    async def launch_within(self, slots: int) -> Launch | None:
        """Return the best launch that needs no more slots than these, if there is one."""

    def resize(self, launch: Launch | None) -> None:
        """Make this the job's `launch`, or else its full one. All ranks get new processes."""

    def describe_size(self) -> str:
        """Say what the job has shrunk to, in words that follow "with". This is empty at its full size."""

    # What progress is.

    progress_file: str
    """A file that grows while the job makes progress."""

    def find_stragglers(self) -> StragglerSearch:
        """Begin to look for ranks that hold the others up in step after step."""

    # How to diagnose.

    def view(self, ranks: Sequence[RankView]) -> View:
        """Join the ranks' reports into a view that knows whom their ops wait for."""

    def diagnose(self, job: View) -> Diagnosis | None: ...

    def slow_work(self, job: View) -> Iterator[Incident]:
        """Yield the work that has run long enough for an alert, though not for a restart."""

    # Which remedies exist.

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        """Offer a remedy of the kind's own. With none, the watchdog restarts the culprit."""


@runtime_checkable
class KeepsState(Protocol):
    """What a kind of job offers besides, if Stageward holds its training state."""

    async def newest_state(self, job: JobView, spoiled_step: int | None) -> StateChosen:
        """Say what there is to save, now that all ranks are at rest. No state from `spoiled_step` on counts."""
