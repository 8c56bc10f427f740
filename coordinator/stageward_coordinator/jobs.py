"""All that the coordinator keeps about one job, and how it is stored."""

from pydantic import BaseModel

from stageward.job import Job
from stageward.plans.costs import Costs
from stageward_coordinator.crew import Seat
from stageward_coordinator.journal import Journal
from stageward_coordinator.ledger import Ledger
from stageward_coordinator.records import JobRecord


class Brief(BaseModel):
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
    def __init__(self, ledger: Ledger, record: JobRecord, brief: Brief, run: Run, journal: Journal) -> None:
        self._ledger = ledger
        self.record, self.brief, self.run, self.journal = record, brief, run, journal

    @classmethod
    def load_all(cls, ledger: Ledger) -> list["StoredJob"]:
        briefs, runs, journals = (
            ledger.take("brief", Brief),
            ledger.take("run", Run),
            ledger.take("journal", Journal),
        )
        records = sorted(ledger.take("job", JobRecord).values(), key=lambda record: record.submitted_at)
        return [cls(ledger, r, briefs[r.id], runs[r.id], journals.get(r.id) or Journal()) for r in records]

    def save(self) -> None:
        self._ledger.put("job", self.record.id, self.record)
        self._ledger.put("run", self.record.id, self.run)

    def save_brief(self) -> None:
        self._ledger.put("brief", self.record.id, self.brief)

    def drop_upload(self) -> None:
        if self.brief.job.files:
            self.brief.job = self.brief.job.model_copy(update={"files": {}})
            self.save_brief()

    def save_journal(self) -> None:
        self._ledger.put("journal", self.record.id, self.journal)

    def delete(self) -> None:
        for kind in ("job", "run", "brief", "journal"):
            self._ledger.put(kind, self.record.id, None)
