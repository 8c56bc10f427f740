"""A job as it was submitted, in the form that the store keeps.

The watchdog sees job files only through `JobSpec.job`, whose type lets it read no key but those that all kinds have.
"""

from pydantic import BaseModel, ConfigDict

from stageward.spec.job import Job
from stageward.spec.script_job import AnyJob, ScriptJob


class JobSpec(BaseModel):
    """What was submitted. It is large, and seldom changes. Any further fields are the notes of the job's kind."""

    model_config = ConfigDict(extra="allow")

    job: AnyJob
    folder: str = ""
    code_origin: str = ""
    """The user's folder from which its files were uploaded, if that is known."""
    idempotency_key: str | None = None
    digest: str = ""
    """A hash of the request, to tell a repeat from another job under the same key."""

    @classmethod
    def stand_in(cls) -> "JobSpec":
        """Return a spec for a job whose own the store has lost. It is never run."""
        return cls(job=Job.parse({"steps": 1, "workload": {"python": "unknown.py:Unknown"}, "pipeline": {"ranks": 1}}))


def without_secrets(job: AnyJob) -> AnyJob:
    """Blank all that may hold a secret: the files, the values of `env` and `args`, and a script's arguments."""
    blanked: dict[str, object] = {"files": {}, "env": dict.fromkeys(job.env, "")}
    if isinstance(job, ScriptJob):
        blanked["script"] = job.script.model_copy(update={"command": job.script.command[:1]})
    else:
        blanked["workload"] = job.workload.model_copy(update={"args": dict.fromkeys(job.workload.args)})
    return job.model_copy(update=blanked)
