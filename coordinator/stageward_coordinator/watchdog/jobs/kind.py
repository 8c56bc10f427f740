"""The seam between the watchdog and what it watches.

Every kind of job implements all of `JobKind`. What only some kinds can do is a small interface of its own, which a kind
offers in its `Capabilities`. Any asynchronous method here may take seconds, and may raise `BadInput`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.stragglers import StragglerSearch
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis
from stageward_coordinator.watchdog.jobs.commands import LastSave
from stageward_coordinator.watchdog.jobs.events import Remedy, StateChosen, Surveyed, TrainingOutcome
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.lost_steps import LostSteps, ResumptionNote
from stageward_coordinator.watchdog.jobs.recoveries import RecoveryPolicy
from stageward_proto import control_pb2 as pb

View = TypeVar("View", bound=JobView)


class FollowsPlan(Protocol):
    """The ranks train by a plan that the coordinator makes and keeps."""

    async def load(self) -> None:
        """Read the stored plan of a job that another coordinator began."""

    def order_for(self, rank: int, order: pb.Order) -> pb.Order:
        """Add this rank's part of the plan to the job's order."""


class KeepsState(Protocol):
    """Stageward holds the job's training state, so it owns the output folder and has to save before the job ends."""

    progress_file: str
    """A file in the output folder that grows while the job makes progress."""

    def take_over(self) -> None:
        """Take up the output folder of a job that another coordinator began."""

    def note_resumed(self) -> None:
        """Take note that the ranks have restored their state and finished a step."""

    async def newest_state(self, job: JobView, spoiled_step: int | None) -> StateChosen:
        """Say what there is to save, now that all ranks are at rest. No state from `spoiled_step` on counts."""

    def release(self) -> None:
        """Give up the output folder, as the job has ended or has passed to another coordinator."""


class KeepsSnapshots(Protocol):
    """The job's own code holds its state, and may hand snapshots to the agents. Those are saved if it ends early."""

    def is_in_use(self, job: JobView) -> bool:
        """Whether the ranks have turned out to take snapshots."""

    async def newest_state(self, job: JobView, spoiled_step: int | None) -> StateChosen:
        """Say what there is to save, now that all ranks have ended."""

    def account_for(self, saving: LastSave, job: JobView) -> LostSteps:
        """Say what has been saved and what is lost. `job` is the last view of the ranks."""

    def discard(self) -> None:
        """Have any state deleted that an earlier launch has saved, as the job has succeeded."""


class ChangesSize(Protocol):
    """The job can go on with fewer ranks while a node is missing, and grow back later."""

    starts_smaller: bool
    """Whether it also begins with fewer ranks, rather than wait for all."""

    def fewest_ranks(self) -> int: ...

    async def launch_within(self, slots: int) -> Launch | None:
        """Return the best launch that needs no more slots than these, if there is one."""

    def resize(self, launch: Launch | None) -> None:
        """Make this the kind's `launch`, or with None its full one. All ranks get new processes."""

    def can_grow_now(self, job: JobView) -> bool:
        """Whether the ranks can be ended now without harm to a save."""

    def describe_size(self) -> str:
        """Say what the job has shrunk to, in words that follow "with". This is empty at its full size."""

    def describe_change(self, step: int) -> str:
        """Say that the job has gone on at its present size after `step`, and what that means for its results."""


class Adjusts(Protocol):
    """The kind has remedies that change how the job runs, such as a reroute."""

    def apply(self, adjustment: object) -> None:
        """Carry out the `Remedy.adjustment` of a remedy that the kind has offered, and the machine has taken."""


@dataclass(frozen=True)
class Capabilities:
    """What a kind of job can do besides `JobKind`. It leaves out what it cannot."""

    plan: FollowsPlan | None = None
    state: KeepsState | None = None
    snapshots: KeepsSnapshots | None = None
    size: ChangesSize | None = None
    adjustments: Adjusts | None = None


class JobKind(Protocol[View]):
    """What the watchdog asks about every job."""

    capabilities: Capabilities

    # How to start the ranks.

    @property
    def launch(self) -> Launch: ...

    async def survey(self, done: pb.Order, job: View) -> Surveyed:
        """Take in the results of the order `done`, which was not to train, and say what training could start from."""

    # What progress is.

    def record_steps(self, results: Sequence[pb.StepResult]) -> None:
        """Add finished steps to the job's history."""

    def outcome(self, job: View) -> TrainingOutcome:
        """Say how far the ranks have got, given that they have ended their training."""

    # Who waits for whom.

    def view(self, ranks: Sequence[RankView]) -> View:
        """Join the ranks' reports into a view that knows whom their ops wait for."""

    def diagnose(self, job: View) -> Diagnosis | None: ...

    def slow_work(self, job: View) -> Iterator[Incident]:
        """Yield the work that has run long enough for an alert, though not for a restart."""

    def find_stragglers(self) -> StragglerSearch:
        """Begin to look for ranks that hold the others up in step after step."""

    # Which remedies exist.

    recovery_policy: RecoveryPolicy

    async def remedy_for(self, diagnosis: Diagnosis) -> Remedy | None:
        """Offer a remedy of the kind's own. With none, the watchdog restarts the culprit."""

    # What users are told.

    def describe_resumption(self, step: int, steps_lost: int) -> ResumptionNote:
        """Say how the job has gone on after a recovery. `steps_lost` is what the ranks' step numbers suggest."""

    def describe_stop(self, job: View) -> str:
        """Say what a job that has been told to stop is waiting for."""
