"""Routes about jobs."""

import asyncio
import os
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request

from stageward.schema import load_json
from stageward.spec.script_job import parse_job
from stageward_coordinator.records import JobRecord, JobState
from stageward_coordinator.rest.access import Leader, TheJob, read_body
from stageward_coordinator.rest.paging import Page
from stageward_coordinator.watchdog.jobs.history import LogLine

router = APIRouter(prefix="/jobs", tags=["Jobs"])

MAX_BODY_BYTES = 24 << 20
"""A full upload in base64, and the job itself."""
_JOB_BODY = {
    "required": True,
    "content": {
        "application/json": {
            "schema": {"anyOf": [{"$ref": f"#/components/schemas/{kind}"} for kind in ("Job", "ScriptJob")]}
        }
    },
}
_WithIncidents = Annotated[bool, Query(description="If false, the incidents are only counted. A month's are many.")]
_Folder = Annotated[
    str | None,
    Query(
        pattern=r"^/[^\x00]*$",
        max_length=2048,
        description="Where relative paths start, as the nodes see it.",
    ),
]
_CodeOrigin = Annotated[
    str, Query(max_length=2048, description="The folder that `files` are from. Stacks name them by their paths there.")
]


@router.post("", status_code=201, openapi_extra={"requestBody": _JOB_BODY})
async def submit_job(
    request: Request,
    cluster: Leader,
    folder: _Folder = None,
    code_origin: _CodeOrigin = "",
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> JobRecord:
    """Takes a job file as JSON. Repeating a request with the same `Idempotency-Key` returns the same job."""
    body = await read_body(request, MAX_BODY_BYTES)
    job = await asyncio.to_thread(lambda: parse_job(load_json(body)))
    return await cluster.submit(job, folder or os.getcwd(), idempotency_key, code_origin)


@router.get("")
async def list_jobs(
    cluster: Leader,
    page: Page,
    state: JobState | None = None,
    ended: bool | None = None,
    search: Annotated[str, Query(description="Words from a job's name, id or state, in any letter case.")] = "",
    incidents: _WithIncidents = True,
) -> list[JobRecord]:
    """Newest first. With `ended=true`, that goes by the time of ending."""
    words = search.casefold().split()

    def is_wanted(record: JobRecord) -> bool:
        text = f"{record.name} {record.id} {record.state}".casefold()
        is_found = all(word in text for word in words)
        return state in (None, record.state) and ended in (None, record.ended) and is_found

    newest_first = [stored.record for stored in reversed(cluster.jobs.values())]
    if ended:
        newest_first.sort(key=lambda record: record.ended_at or record.submitted_at, reverse=True)
    records = page.of({record.id: record for record in newest_first}, is_wanted)
    return records if incidents else [record.without_incidents() for record in records]


@router.get("/{id}")
async def get_job(job: TheJob, cluster: Leader, incidents: _WithIncidents = True) -> JobRecord:
    record = await cluster.left_checkpoints.in_record(job.record)
    return record if incidents else record.without_incidents()


@router.post("/{id}/stop")
async def stop_job(job: TheJob, cluster: Leader) -> JobRecord:
    """The job saves a checkpoint after the step under way, and becomes `stopped`. If stalled, it stops within 10 s.

    A script's ranks are sent SIGTERM instead, and are killed after `script.shutdown_s`.
    """
    supervisor = cluster.supervisors.get(job.record.id)
    if supervisor:
        supervisor.stop("It was stopped on request.")
        await cluster.writer.flush()
    return job.record


@router.delete("/{id}", status_code=204)
async def delete_job(job: TheJob, cluster: Leader, force: bool = False) -> None:
    """Forgets a job, with its logs and alerts. Its output folder stays.

    A job that is recovering, or has been told to stop, ends at once without saving. Any other needs `force`.
    """
    cluster.delete(job, force=force)
    await cluster.writer.flush()


@router.get("/{id}/logs")
async def get_logs(job: TheJob, after: int = 0, rank: int | None = None) -> list[LogLine]:
    """What the ranks have printed. To follow, ask again for what comes `after` the last `number`."""
    return [line for line in (await job.load_history()).lines if line.number > after and rank in (None, line.rank)]


@router.get("/{id}/metrics")
async def get_metrics(job: TheJob, after: int = 0) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl` for the steps `after` this one. A long job's older steps are thinned out."""
    return [line for line in (await job.load_history()).steps if line["step"] > after]
