"""Gets a job file ready for a coordinator on another machine."""

import os
from pathlib import Path
from typing import Any

from stageward.errors import BadInput
from stageward.spec.job import is_csv
from stageward.spec.script_job import AnyJob, ScriptJob
from stageward.spec.uploads import code_beside, pack


def code_origin(job: AnyJob, folder: Path) -> str:
    """Return the folder that the job's uploaded code is from, or nothing if the job brings its `files` itself."""
    if job.files:
        return ""
    file = job.script.file if isinstance(job, ScriptJob) else (job.workload.python or "").rpartition(":")[0]
    return str((folder / file).parent) if file else ""


def for_remote_nodes(job: AnyJob, folder: Path) -> dict[str, Any]:
    """Return the job as a document for nodes that do not share this machine's files.

    Its code and its plan or CSV schedule go into `files`, and its paths are changed to point there. This shell's
    `NCCL_*` variables go into `env`, unless the job sets them itself.
    """
    document = job.model_dump(mode="json")
    document["env"] = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")} | job.env
    paths: dict[str, Path] = {}
    if isinstance(job, ScriptJob):
        if job.script.file and not job.files:
            script = folder / job.script.file
            if not script.is_file():
                raise BadInput(
                    f"script.command: there is no file {script}. If only the nodes have it, use --no-upload."
                )
            paths = code_beside(script)
        return document | {"files": job.files | pack(paths)}
    if job.workload.python and not job.files:
        file, name = job.workload.python.rsplit(":", 1)
        if not os.path.isfile(file):
            raise BadInput(f"workload.python: there is no file {file}. If only the nodes have it, use --no-upload.")
        paths |= code_beside(Path(file))
        document["workload"]["python"] = f"{Path(file).name}:{name}"
    for key in ("plan", "schedule"):
        path = document["pipeline"][key]
        if path and (key == "plan" or is_csv(path)) and path not in job.files:
            uploaded_name = f".{key}/{Path(path).name}"
            document["pipeline"][key] = uploaded_name
            paths[uploaded_name] = Path(path)
    return document | {"files": job.files | pack(paths)}
