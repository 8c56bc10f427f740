"""How much is kept of jobs that have ended."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from stageward_coordinator.records import JobRecord


class Retention(NamedTuple):
    """Of how many ended jobs the records with their incidents are kept, and of how many the logs and metrics too."""

    jobs: int = 2000
    logs: int = 200

    def expired(self, records: Iterable[JobRecord], alerted: Container[str]) -> tuple[list[str], list[str]]:
        """Return the jobs to forget, and those whose logs to drop. One that has an open alert keeps all."""
        ended = sorted((r for r in records if r.ended), key=lambda r: r.ended_at or r.submitted_at, reverse=True)
        forgotten, without_logs = ended[self.jobs :], [r for r in ended[self.logs : self.jobs] if r.has_logs]
        return [r.id for r in forgotten if r.id not in alerted], [r.id for r in without_logs if r.id not in alerted]
