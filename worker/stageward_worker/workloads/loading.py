"""Builds the workload that a job names."""

import importlib.util
import inspect
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward.spec.job import Job
from stageward_worker.extras import require
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.start import Start


def load_workload(job: Job, start: Start | None = None) -> CheckedWorkload:
    start = start or Start()
    if job.workload.python:
        file, name = job.workload.python.rsplit(":", 1)
        return _from_file(job, start.uploaded / file, name)
    require("transformers", "workload.huggingface")
    from stageward_worker.workloads.huggingface.workload import HuggingFaceWorkload

    return HuggingFaceWorkload(job, start)


def import_workload(job: Job, uploaded: Path) -> None:
    """Make the classes in a workload's file known, without building the workload."""
    if job.workload.python:
        _import(uploaded / job.workload.python.rsplit(":", 1)[0])


def _from_file(job: Job, path: Path, name: str) -> CheckedWorkload:
    if not path.is_file():
        raise BadInput(f"workload.python: there is no file {path}. Relative paths start at the job file's folder.")
    module = _import(path)
    classes = {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("_")}
    if not callable(make := getattr(module, name, None)):
        raise BadInput(f"workload.python: {path.name} has no class {name}. {suggest(name, classes)}")
    signature = inspect.signature(make)
    problems = []
    calls = [partial(signature.bind_partial, **{key: value}) for key, value in job.workload.args.items()]
    for bind in [*calls, partial(signature.bind, **job.workload.args)]:  # Each call tells only its first problem.
        try:
            bind()
        except TypeError as error:
            problems.append(str(error))
    if problems:
        raise BadInput(f"workload.args: {'; '.join(dict.fromkeys(problems))}. {name} takes {signature}.")
    build = partial(make, **job.workload.args)
    return CheckedWorkload(build(), job, build)


def _import(path: Path) -> Any:
    """Import a file as `python FILE` would run it, with its neighbours importable, but not as `__main__`."""
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_workload"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
