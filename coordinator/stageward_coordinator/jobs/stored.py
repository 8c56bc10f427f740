"""All that the coordinator keeps about one job, and how it is stored."""

from pydantic import BaseModel

from stageward.job import Job
from stageward.plans.costs import Costs
from stageward_coordinator.jobs.history import History
from stageward_coordinator.jobs.placement import Seat
from stageward_coordinator.records import JobRecord
from stageward_coordinator.store.write_behind import WriteBehind


class JobSpec(BaseModel):
    """What was submitted, and what was planned for it. Large, and seldom changed."""

    job: Job
    folder: str = ""
    idempotency_key: str | None = None
    digest: str = ""
    """Of the request, to tell a repeat from another job under the same key."""
    given_plan: str | None = None
    costs: Costs | None = None
    first_plan: str | None = None
    plan: str | None = None


class Run(BaseModel):
    """What another coordinator needs to take the job up."""

    seats: list[Seat] = []
    attempt: int = 0
    training_order: str | None = None
    """While ranks train: the message that they all share, in hex, so that it can be repeated unchanged."""
    recoveries: int = 0
    errors: list[str] = []
    no_forecasts: bool = False
    """Set once trusting the shapes of messages has cost the job a return to its snapshot."""
    stopping: str = ""
    """The reason for a stop that has been asked for."""


class StoredJob:
    def __init__(self, writer: WriteBehind, record: JobRecord, spec: JobSpec, run: Run, history: History) -> None:
        self._writer = writer
        self.record, self.spec, self.run, self.history = record, spec, run, history

    @classmethod
    def load_all(cls, writer: WriteBehind) -> list["StoredJob"]:
        specs, runs, histories = (
            writer.take("brief", JobSpec),
            writer.take("run", Run),
            writer.take("journal", History),
        )
        records = sorted(writer.take("job", JobRecord).values(), key=lambda record: record.submitted_at)
        return [cls(writer, r, specs[r.id], runs[r.id], histories.get(r.id) or History()) for r in records]

    def save(self) -> None:
        self._writer.put("job", self.record.id, self.record)
        self._writer.put("run", self.record.id, self.run)

    def save_spec(self) -> None:
        self._writer.put("brief", self.record.id, self.spec)

    def drop_upload(self) -> None:
        if self.spec.job.files:
            self.spec.job = self.spec.job.model_copy(update={"files": {}})
            self.save_spec()

    def save_history(self) -> None:
        self._writer.put("journal", self.record.id, self.history)

    def delete(self) -> None:
        for kind in ("job", "run", "brief", "journal"):
            self._writer.put(kind, self.record.id, None)
