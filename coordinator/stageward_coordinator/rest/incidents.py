"""The history of incidents across all jobs."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query
from pydantic import AwareDatetime

from stageward_coordinator.records import Incident, IncidentKind, JobRecord, JobState
from stageward_coordinator.rest.access import Leader
from stageward_coordinator.rest.paging import Page

router = APIRouter(prefix="/incidents", tags=["Jobs"])

_EVIDENCE = {"stack", "stacks", "log_tail", "waits", "streams"}


class ListedIncident(Incident):
    """An incident without its stacks, logs and waits, and with the job that it is of."""

    job: str
    job_name: str
    job_state: JobState
    index: int


class _Entry(NamedTuple):
    """An incident, and where it is in its job's record."""

    incident: Incident
    record: JobRecord
    number: int


@router.get("")
async def list_incidents(
    cluster: Leader,
    page: Page,
    job: str | None = None,
    node: Annotated[str | None, Query(description="The culprit's node, or that of a rank in a deadlock.")] = None,
    kind: IncidentKind | None = None,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
) -> list[ListedIncident]:
    """Newest first."""

    def is_wanted(entry: _Entry) -> bool:
        incident = entry.incident
        nodes = [incident.node] if incident.node else incident.node_of_rank.values()
        is_in_time = until is None or incident.detected_at <= until
        return kind in (None, incident.kind) and (node is None or node in nodes) and is_in_time

    entries: list[_Entry] = []
    for id, stored in cluster.jobs.items():
        if job in (None, id):
            entries += _entries_since(stored.record, since)
    entries.sort(key=lambda entry: entry.incident.detected_at, reverse=True)
    by_id = {f"{entry.record.id}-{entry.number}": entry for entry in entries}
    return [_listed(entry) for entry in page.of(by_id, is_wanted)]


def _entries_since(record: JobRecord, since: datetime | None) -> Iterator[_Entry]:
    for number in reversed(range(len(record.incidents))):
        incident = record.incidents[number]
        if since and incident.detected_at < since:
            return
        yield _Entry(incident, record, number)


def _listed(entry: _Entry) -> ListedIncident:
    record = entry.record
    fields = entry.incident.model_dump(exclude=_EVIDENCE)
    return ListedIncident(**fields, job=record.id, job_name=record.name, job_state=record.state, index=entry.number)
