"""The history of incidents across all jobs."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import AwareDatetime

from stageward_coordinator.records import Incident, IncidentKind, JobRecord, JobState
from stageward_coordinator.rest.access import Leader
from stageward_coordinator.rest.paging import Page

router = APIRouter(prefix="/incidents", tags=["Jobs"])

_EVIDENCE = {"stack", "log_tail", "waits", "streams"}


class ListedIncident(Incident):
    """An incident without its stacks, logs and waits, and with the job that it is of."""

    job: str
    job_name: str
    job_state: JobState
    index: int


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

    def is_wanted(place: tuple[JobRecord, int]) -> bool:
        incident = place[0].incidents[place[1]]
        nodes = [incident.node] if incident.node else incident.node_of_rank.values()
        is_in_time = until is None or incident.detected_at <= until
        return kind in (None, incident.kind) and (node is None or node in nodes) and is_in_time

    records = (stored.record for id, stored in cluster.jobs.items() if job in (None, id))
    places = [(record, index) for record in records for index in _indices_since(record, since)]
    places.sort(key=lambda place: place[0].incidents[place[1]].detected_at, reverse=True)
    return [_listed(*place) for place in page.of({f"{r.id}-{index}": (r, index) for r, index in places}, is_wanted)]


def _indices_since(record: JobRecord, since: datetime | None) -> Iterator[int]:
    for index in reversed(range(len(record.incidents))):
        if since and record.incidents[index].detected_at < since:
            return
        yield index


def _listed(record: JobRecord, index: int) -> ListedIncident:
    fields = record.incidents[index].model_dump(exclude=_EVIDENCE)
    return ListedIncident(**fields, job=record.id, job_name=record.name, job_state=record.state, index=index)
