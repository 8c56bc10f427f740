"""`stageward stacks`, which finds a running job and prints where its ranks are."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, NamedTuple

import typer

from stageward.errors import BadInput, Unreachable
from stageward_cli.client import ENDED, Client
from stageward_cli.local_jobs import LocalJob, local_jobs
from stageward_cli.terminal import AsJson, show_either

_HOW_TO_REACH = (
    "For a `stageward launch` or `run`, use this command on its first node, as the same user and with the same "
    "STAGEWARD_STATE. Or send that process SIGQUIT (Ctrl-\\ in its terminal), and it prints the stacks itself."
)


class _Found(NamedTuple):
    """A job, and how to reach its coordinator. Without an address, that is the usual one."""

    id: str
    name: str = ""
    address: str | None = None
    token: str | None = None


def stacks(
    id: Annotated[str | None, typer.Argument(metavar="[JOB_ID]", help="Left out: the only running job.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print every rank's stack now, with equal ones grouped. The job runs on."""
    local = local_jobs()
    try:
        job = _with_id(id, local) if id else _only_job(local)
        with Client(job.address, job.token) as client:
            record = client.stacks(job.id)
    except Unreachable as error:
        raise Unreachable(f"{error}\n{_advice(local)}") from None
    show_either(record, record["text"], as_json=as_json)


def _with_id(id: str, local: list[LocalJob]) -> _Found:
    return next((job for job in _running_here(local) if job.id == id), _Found(id))


def _only_job(local: list[LocalJob]) -> _Found:
    running = list(_running_here(local))
    try:
        with Client() as client:
            records = [job for job in client.jobs() if job["state"] not in (*ENDED, "queued")]
    except Unreachable:
        if not running:
            raise
        records = []
    of_coordinator = [_Found(record["id"], record["name"]) for record in records]
    if of_coordinator and os.environ.get("STAGEWARD_ADDRESS"):  # The user has said which coordinator is meant.
        running = []
    running += of_coordinator
    if not running:
        raise BadInput(f"No job is running. {_advice(local)}")
    if len(running) > 1:
        listed = ", ".join(f"{job.id} ({job.name})" for job in running)
        raise BadInput(f"Several jobs are running, so give the id of one: {listed}.")
    return running[0]


def _running_here(local: list[LocalJob]) -> Iterator[_Found]:
    for job in local:
        if job.is_here:
            with suppress(Unreachable, BadInput), Client(job.url, job.viewer_token) as client:
                yield _Found(job.id, client.job(job.id)["name"], job.url, job.viewer_token)


def _advice(local: list[LocalJob]) -> str:
    elsewhere = [f"Job {job.id} ({job.name}) was launched on {job.host}." for job in local if not job.is_here]
    return " ".join([_HOW_TO_REACH, *elsewhere[:5]])
