"""The schema of a job that runs a plain script, which `docs/scripts.md` describes.

The docstrings of the `Section` classes appear in the REST API's documentation, so they are written for users.
"""

import os
import re
import shlex
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from stageward.errors import BadInput
from stageward.schema import AnyCase, Count, Index, Positive, Section, Text
from stageward.spec.finetuning import Arguments
from stageward.spec.job import MAX_RANKS, Environment, Job, JobFile, Name, Upload, Verbatim, check_job_extent

_as_words = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


class Script(Section):
    """What every rank runs, as under torchrun, on `nodes` nodes with `ranks_per_node` ranks each.

    `command` is what follows `python`, such as `[train.py, --lr, "3e-4"]` or `[-m, package.train]`. With `no_python` it
    is any program. A rank that is told to stop is killed after `shutdown_s`. With `watch_only`, hangs are told
    of, and the script is never ended or restarted for one. With `min_nodes`, it runs on as few nodes as that while
    there are no more, and is restarted on more when they come.
    """

    command: Annotated[tuple[Verbatim, ...], _as_words, Field(min_length=1)]
    nodes: Count = 1
    min_nodes: Count | None = None
    ranks_per_node: Count = 1
    no_python: bool = False
    role: Text = "default"
    run_id: Text | None = None
    """If this is left out, it is the job's id."""
    master_port: Annotated[Count, Field(le=65535)] | None = None
    """If this is left out, each attempt gets a free one."""
    shutdown_s: Positive = 30
    watch_only: bool = False
    keep_state: bool = False
    """Keep the state of a Trainer or of Lightning in memory, and go on from it after a restart."""
    state_folder: Text = ".stageward/kept"
    """Where kept state is written if the job ends unfinished. All nodes have to share it."""

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.fewest_nodes > self.nodes:
            raise ValueError(f"min_nodes is {self.min_nodes}, which is more than nodes ({self.nodes}).")
        return self

    @property
    def fewest_nodes(self) -> int:
        return self.min_nodes or self.nodes

    @property
    def is_program(self) -> bool:
        """Whether the command begins with the program to run, and not with Python's first argument."""
        return self.no_python or bool(re.fullmatch(r"(.*/)?python[\d.]*", self.command[0]))

    @property
    def file(self) -> str | None:
        """The Python file that the command runs, if it plainly runs one."""
        return None if self.is_program or self.command[0].startswith("-") else self.command[0]


class ScriptTimeouts(Section):
    """Limits in seconds, at which a script that only seems to hang is ended. It has none but those that are given.

    Four limit how long ranks may wait for one that does not arrive: `startup_s` while that one imports or compiles,
    `eval_s` while it evaluates, `checkpoint_s` while it saves, and `compute_s` otherwise. `node_s` limits the silence
    of a node's agent, `transfer_s` an op that all have entered and in which no byte moves, and `frozen_s` how long a
    rank may be suspended.
    """

    startup_s: Positive | None = None
    compute_s: Positive | None = None
    eval_s: Positive | None = None
    checkpoint_s: Positive | None = None
    node_s: Positive | None = None
    transfer_s: Positive | None = None
    frozen_s: Positive | None = None


class ScriptJob(JobFile):
    """A job that runs and watches an unchanged script. Only `script.command` is required."""

    version: Literal[1] = 1
    name: Name = "job"
    script: Script
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    """With `cuda`, the job takes only nodes that have GPUs. The script itself chooses what it computes on."""
    output: Text | None = None
    """A folder for a copy of all that each rank prints."""
    timeouts: ScriptTimeouts = ScriptTimeouts()
    max_recoveries: Index | None = None
    """How often the job may restart in all. If this is left out, it may do so five times in a row without progress."""
    env: Environment = Field(default_factory=dict)
    files: Upload = Field(default_factory=dict)
    """Uploaded code, by relative path, in base64. A node runs it unless it has the same script itself."""

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if self.world_size > MAX_RANKS:
            raise ValueError(f"the job would have {self.world_size:,} ranks, and the limit is {MAX_RANKS:,}.")
        return self

    @property
    def world_size(self) -> int:
        return self.script.nodes * self.script.ranks_per_node

    def anchored(self, folder: str, exists: Callable[[str], bool]) -> "ScriptJob":
        """Return the same job with an absolute `output`. The command stays as it is, since it runs in `folder`."""
        output = self.output and os.path.normpath(os.path.join(folder, os.path.expanduser(self.output)))
        return self.model_copy(update={"output": output})


def _kind(job: object) -> str:
    if isinstance(job, ScriptJob):
        return "script"
    if isinstance(job, dict) and any(str(key).lower() == "script" and job[key] is not None for key in job):
        return "script"
    return "pipeline"


AnyJob = Annotated[Annotated[Job, Tag("pipeline")] | Annotated[ScriptJob, Tag("script")], Discriminator(_kind)]


def parse_job(document: object) -> AnyJob:
    """Read a job of either kind. One that has the key `script` is a script job."""
    if _kind(document) == "script":
        return ScriptJob.parse(document)
    try:
        return Job.parse(document)
    except BadInput as error:
        raise BadInput("\n".join([str(error), *_problems_of_args(document)])) from None


def _problems_of_args(document: object) -> list[str]:
    """Return what is wrong with a Hugging Face model's `args`, so that a refused job lists all its problems at once.

    Otherwise it is the ranks that check them.
    """
    workload = _value_of("workload", document)
    args = _value_of("args", workload)
    try:
        if _value_of("huggingface", workload) and isinstance(args, dict):
            check_job_extent(args)
            Arguments.parse(args, "workload", "args")
    except BadInput as error:
        return [str(error)]
    return []


def _value_of(key: str, section: object) -> object:
    """Return the value of a key in any letter case, or None, from a part of a document that has not been checked."""
    if isinstance(section, dict):
        for name, value in section.items():
            if str(name).lower() == key:
                return value
    return None
