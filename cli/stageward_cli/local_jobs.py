"""Lets other commands find a `run` or a `launch`, whose coordinator has a free port and a token of its own.

While it runs, each keeps a note in the state folder that only its user can read.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from stageward.errors import BadInput
from stageward_cli.settings import state_folder, write_secret
from stageward_coordinator.tokens import Tokens


class LocalJob(BaseModel):
    """Where the coordinator of one such job listens, and the process that holds it."""

    id: str
    name: str
    url: str
    viewer_token: str
    host: str
    pid: int

    @property
    def is_here(self) -> bool:
        """Machines may share the state folder."""
        return self.host == socket.gethostname()


@contextmanager
def announced(id: str, name: str, url: str, token: str) -> Iterator[None]:
    """Keep a note of this process's job. If none can be written, the job runs all the same."""
    viewer_token = Tokens(token).by_role["viewer"]
    job = LocalJob(id=id, name=name, url=url, viewer_token=viewer_token, host=socket.gethostname(), pid=os.getpid())
    local_jobs()
    path = _folder() / f"{id}.json"
    with suppress(BadInput):
        write_secret(path, job.model_dump_json())
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def local_jobs() -> list[LocalJob]:
    """Return the jobs that have a note, and remove the notes that killed processes have left on this machine."""
    jobs = []
    with suppress(OSError):
        for path in sorted(_folder().glob("*.json")):
            with suppress(OSError, ValidationError):
                job = LocalJob.model_validate_json(path.read_bytes())
                if job.is_here and not psutil.pid_exists(job.pid):
                    path.unlink()
                else:
                    jobs.append(job)
    return jobs


def _folder() -> Path:
    return state_folder() / "running"
