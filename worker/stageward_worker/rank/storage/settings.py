"""What a checkpoint keeps of its job's settings: enough to tell which have changed, and no value that is a secret."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stageward.spec.finetuning import Arguments
from stageward.spec.job import Job

Settings = dict[str, str]
"""A hash of each setting that is not at its default, by its key in the job file."""

DATA = "the workload's data"
"""The key of a hash of the first micro-batch, which counts as a setting too."""
_NOT_SETTINGS = {"version", "name", "output", "resume", "files"}
_NEEDED_BY_EXPORT = {"text", "revision", "tokenizer", "chat_template", "from_scratch", "config", "lora", "dtype"}


def settings_of(job: Job, uploaded: Path) -> Settings:
    """Return a job's settings. A workload in Python counts by its file's content, wherever that lies."""
    document = job.model_dump(mode="json", exclude=_NOT_SETTINGS, exclude_defaults=True)
    document["workload"] = _plain_workload(document["workload"])
    if job.workload.python:
        file, class_name = job.workload.python.rsplit(":", 1)
        file_hash = hashlib.sha256((uploaded / file).read_bytes()).hexdigest()
        document["workload"]["python"] = [class_name, file_hash]
    return dict(_hashes(document))


def settings_of_workload(workload: Mapping[str, Any]) -> Settings:
    """Return the settings in a whole `workload`, which is all that checkpoints without `settings` have."""
    return dict(_hashes({"workload": _plain_workload(workload)}))


def workload_for_export(job: Job) -> dict[str, Any]:
    """Return the job's `workload`, with only those `args` that say what model it is."""
    workload = job.workload
    if workload.python:
        return {"python": workload.python}
    args = Arguments.parse(workload.args).model_dump(mode="json", include=_NEEDED_BY_EXPORT, exclude_defaults=True)
    return {"huggingface": workload.huggingface, "args": args}


def hash_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _plain_workload(workload: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `workload` without its Python file, and with a Hugging Face model's `args` in a standard form.

    So neither their spelling counts, nor whether a default is written out.
    """
    args = workload.get("args", {})
    name = workload.get("huggingface")
    if name:
        return {"huggingface": name, "args": Arguments.parse(args).model_dump(mode="json", exclude_defaults=True)}
    return {"args": args}


def _hashes(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _hashes(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", hash_of(value)
