"""How much is kept of jobs that have ended."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from stageward_coordinator.records import JobRecord


class Retention(NamedTuple):
    """How many ended jobs keep their record and incidents, and how many of those their logs and metrics too."""

    jobs: int = 2000
    logs: int = 200

    def expired(self, records: Iterable[JobRecord], alerted: Container[str]) -> tuple[list[str], list[str]]:
        """Return the jobs to forget, and those whose logs to drop. One that has an open alert keeps all."""
        ended = [record for record in records if record.ended]
        ended.sort(key=lambda record: record.ended_at or record.submitted_at, reverse=True)
        to_forget = [record.id for record in ended[self.jobs :] if record.id not in alerted]
        past_logs = ended[self.logs : self.jobs]
        to_drop_logs = [record.id for record in past_logs if record.has_logs and record.id not in alerted]
        return to_forget, to_drop_logs
