"""Builds the workload that a job names."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward.spec.job import Job
from stageward_worker.extras import require
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.start import Start
from stageward_worker.workloads.whole.workload import WholeModelWorkload, has_whole_model


def load_workload(job: Job, start: Start | None = None) -> CheckedWorkload:
    start = start or Start()
    if job.workload.python:
        build = workload_builder(job, start.uploaded)
        source = build()
        if has_whole_model(source):
            return WholeModelWorkload(source, job, build, start.device)
        return CheckedWorkload(source, job, build)
    require("transformers", "workload.huggingface")
    from stageward_worker.workloads.huggingface.workload import HuggingFaceWorkload

    return HuggingFaceWorkload(job, start)


def import_workload(job: Job, uploaded: Path) -> None:
    """Make the classes in a workload's file known, without building the workload."""
    if job.workload.python:
        file, _ = job.workload.python.rsplit(":", 1)
        _import(uploaded / file)


def workload_builder(job: Job, uploaded: Path) -> Callable[[], Any]:
    """Import a workload in Python, and return what makes the user's object."""
    assert job.workload.python
    file, name = job.workload.python.rsplit(":", 1)
    path = uploaded / file
    if not path.is_file():
        raise BadInput(f"workload.python: there is no file {path}. Relative paths start at the job file's folder.")
    module = _import(path)
    make = getattr(module, name, None)
    if not callable(make):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise BadInput(f"workload.python: {path.name} has no class {name}. {suggest(name, known)}")
    _check_arguments(make, name, job.workload.args)
    return partial(make, **job.workload.args)


def _check_arguments(make: Callable[..., Any], name: str, args: Mapping[str, Any]) -> None:
    """Refuse `args` that do not fit the signature. `bind` tells only its first problem, so each is also bound alone."""
    signature = inspect.signature(make)
    bindings = [partial(signature.bind_partial, **{key: value}) for key, value in args.items()]
    bindings.append(partial(signature.bind, **args))
    problems = []
    for bind in bindings:
        try:
            bind()
        except TypeError as error:
            if str(error) not in problems:
                problems.append(str(error))
    if problems:
        raise BadInput(f"workload.args: {'; '.join(problems)}. {name} takes {signature}.")


def _import(path: Path) -> ModuleType:
    """Import a file as `python FILE` would run it, with its neighbours importable, but not as `__main__`."""
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_workload"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
