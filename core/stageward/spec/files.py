"""Reads the files that users write. Apart from `uploads`, it is the only module of this package that does I/O."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stageward.errors import BadInput
from stageward.plans.costs import Costs
from stageward.plans.plan import MalformedOp, Plan, parse_plan
from stageward.plans.schedule import Schedule
from stageward.plans.schedule_csv import parse_schedule_csv
from stageward.schema import load_json
from stageward.spec.job import MAX_JOB_BYTES
from stageward.spec.overrides import with_overrides
from stageward.spec.script_job import AnyJob, parse_job
from stageward.spec.yaml_loader import load_yaml

MAX_PLAN_BYTES = 128 << 20
MAX_TABLE_BYTES = 16 << 20


def read_job(path: Path, overrides: Iterable[str] = ()) -> AnyJob:
    """Read a job file and make its paths absolute. A job that has no name is named after the file."""
    with _reading(path, MAX_JOB_BYTES) as data:
        document = load_json(data) if path.suffix.lower() == ".json" else load_yaml(data)
        job = parse_job(with_overrides(document, overrides))
        if "name" not in job.model_fields_set:
            job = job.model_copy(update={"name": path.stem[:200]})
        return job.anchored(str(path.absolute().parent), os.path.exists)


def read_plan(path: Path) -> Plan:
    with _reading(path, MAX_PLAN_BYTES) as data:
        return parse_plan(load_json(data))


def read_schedule(path: Path) -> Schedule:
    with _reading(path, MAX_TABLE_BYTES) as data:
        return parse_schedule_csv(data)


def read_costs(path: Path) -> Costs:
    with _reading(path, MAX_TABLE_BYTES) as data:
        return Costs.parse(load_json(data))


@contextmanager
def _reading(path: Path, limit: int) -> Iterator[bytes]:
    """Yield a file's bytes, and add its path to the message of any `BadInput` that parsing them raises.

    `MalformedOp` passes unchanged, because `stageward verify` turns it into the verdict `invalid`.
    """
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise BadInput(f"{path} is larger than the limit of {limit >> 20} MiB.")
    try:
        yield data
    except MalformedOp:
        raise
    except BadInput as error:
        # An indented line continues the message before it.
        lines = [line if line.startswith(" ") else f"{path}: {line}" for line in str(error).splitlines()]
        raise BadInput("\n".join(lines)) from None
