"""The seam between the watchdog and what it watches."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from stageward_coordinator.diagnosis.job_view import JobView
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.diagnosis.verdicts import Diagnosis
from stageward_coordinator.jobs.events import NextStep, Remedy
from stageward_proto import control_pb2 as pb

View = TypeVar("View", bound=JobView)


class Launch(NamedTuple):
    """The processes that a job needs."""

    ranks: int
    group_size: int
    """Each run of this many consecutive ranks has to be on one node."""
    launcher: pb.Launcher


class JobKind(Protocol[View]):
    """All that the watchdog asks about one job. The asynchronous methods may take seconds, and may raise `BadInput`."""

    # How to start a rank.

    launch: Launch

    async def load(self) -> None:
        """Get ready to go on with a job that another coordinator began."""

    async def next_step(self, done: pb.Order, job: View) -> NextStep:
        """Say what follows, now that every rank has carried out the order `done`."""

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        """Add to the job's order what only this rank needs."""

    # What progress is.

    progress_file: str
    """A file that grows while the job makes progress."""

    def expected_compute_s(self, rank: int) -> float:
        """For how long a rank should compute in each step. One that takes much longer is a straggler."""

    # How to diagnose.

    def view(self, ranks: Sequence[RankView]) -> View:
        """Join the ranks' reports into a view that knows whom their ops wait for."""

    def diagnose(self, job: View) -> Diagnosis | None: ...

    # Which remedies exist.

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        """Offer a remedy of the kind's own. With none, the watchdog restarts the culprit."""
