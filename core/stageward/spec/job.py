"""The schema of the job file, which `docs/jobs.md` describes key by key.

The docstrings of the `Section` classes appear in the REST API's documentation, so they are written for users.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from stageward.errors import BadInput
from stageward.plans.builtin_schedules import SCHEDULES
from stageward.plans.costs import MAX_LAYERS
from stageward.plans.lowering import StreamPolicy
from stageward.schema import (
    NO_NUL,
    AnyCase,
    Count,
    Index,
    Positive,
    Section,
    Text,
    check_extent,
    one_or_more,
    suggest,
)
from stageward.spec.checks import Check
from stageward.spec.finetuning import may_be_on_hub
from stageward.spec.foreign_keys import ADVICE
from stageward.spec.uploads import check_upload
from stageward.streams import DATA_STREAM, DEFAULT_MAX_CTAS, DEFAULT_STREAM, TENSOR_STREAM, CollectiveKind
from stageward.topology import Topology

MAX_RANKS = 65_536
MAX_JOB_BYTES = 1 << 20
RECOVERIES_IN_A_ROW = 5
_MAX_VALUES = 100_000

Verbatim = Annotated[str, Field(pattern=NO_NUL)]
Name = Annotated[Text, Field(max_length=200)]
Environment = dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], Verbatim]
Upload = Annotated[dict[str, str], AfterValidator(check_upload)]


class JobFile(Section):
    """What the job files of all kinds have in common."""

    @model_validator(mode="wrap")
    @classmethod
    def _bounded(cls, document: object, validate: Callable[[object], Self]) -> Self:
        """This wraps the other validators, so it sees what lies under unknown keys too."""
        check_job_extent(document)
        return validate(document)

    def digest(self, folder: str) -> str:
        """Return a hash that tells a repeated request from another one under the same idempotency key.

        The hash is stored with the job. It leaves out the keys that have their defaults, so that it stays the same when
        a later release adds a key.
        """
        return hashlib.sha256(f"{folder} {self.model_dump_json(exclude_defaults=True)}".encode()).hexdigest()


def check_job_extent(document: object) -> None:
    check_extent(document, _MAX_VALUES)


class Workload(Section):
    """The model, data, loss and optimizer to train.

    Give exactly one of `python` (a class, as `FILE.py:Class`) and `huggingface` (a model's name or folder). `args`
    holds the workload's own settings, which a Python class gets as keyword arguments.
    """

    advice: ClassVar[Mapping[str, str]] = ADVICE

    python: Text | None = None
    huggingface: Text | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.python is None) == (self.huggingface is None):
            raise ValueError("give exactly one of 'python' (FILE.py:Class) and 'huggingface' (a name or folder).")
        return self

    @field_validator("python")
    @classmethod
    def _file_and_class(cls, value: str) -> str:
        file, _, name = value.rpartition(":")
        if not file or not name.isidentifier():
            raise ValueError(f"should be FILE.py:Class, such as train.py:Workload, not {value!r}.")
        return value


class Pipeline(Section):
    """How the model is cut into stages over the pipeline ranks, and the order in which they run the micro-batches.

    `schedule` is `auto`, the name of a built-in schedule, or a CSV file. A plan file, given as `plan`, takes the place
    of `schedule` and `streams`. With `min_ranks`, the job shrinks as far as that while a lost node has no spare.
    """

    advice: ClassVar[Mapping[str, str]] = ADVICE

    ranks: Annotated[Count, Field(le=MAX_LAYERS)]
    microbatches: Count | None = None
    """If this is left out, it is the count in the plan file or the CSV schedule, or else 8."""
    schedule: Text = "auto"
    chunks: Count = 2
    streams: Annotated[StreamPolicy, AnyCase] = "overlap"
    layers_per_stage: tuple[Count, ...] | None = None
    plan: Text | None = None
    allow_unsafe: bool = False
    memory_limit_mb: Positive | None = None
    min_ranks: Count | None = None
    max_ctas: Annotated[Count, Field(le=32)] = DEFAULT_MAX_CTAS
    """How many of a GPU's multiprocessors NCCL may use for one channel. A receive keeps them while it waits."""

    @field_validator("schedule")
    @classmethod
    def _known_schedule(cls, value: str) -> str:
        return schedule_name(value)


def schedule_name(value: str) -> str:
    """Return `auto` or a built-in schedule's name in lower case, or a CSV file's path as it is. Refuse all else."""
    if is_csv(value):
        return value
    name = value.strip().lower()
    if name not in ("auto", *SCHEDULES):
        raise BadInput(f"there is no schedule '{value}'. {suggest(name, ['auto', *SCHEDULES, 'FILE.csv'])}")
    return name


def is_csv(schedule: str) -> bool:
    return schedule.lower().endswith((".csv", ".tsv"))


class TensorParallel(Section):
    """Splits linear layers over a group of `ranks` ranks, which stays within one node.

    With `partial_send`, each rank of a group sends only a slice of a message to the neighbouring stage, whose ranks
    all-gather the slices. `backward_stream` chooses the stream of the backward all-reduce.
    """

    ranks: Count = 1
    partial_send: bool = True
    backward_stream: Annotated[Literal["default", "side"], AnyCase] = "default"


class DataParallel(Section):
    """Runs `ranks` copies of the pipeline on different micro-batches, and combines their gradients in each step.

    `sharding` divides the optimizer's state among the copies, by whole parameters (`broadcast`) or by even cuts of flat
    buckets (`allgather`). With `overlap`, gradients and parameters travel on a side stream while compute goes on.
    With `min_ranks`, fewer copies share the same global batch while a lost node has no spare.
    """

    ranks: Count = 1
    sharding: Annotated[Literal["none", "broadcast", "allgather"], AnyCase] = "none"
    overlap: bool = True
    bucket_mb: Positive = 25
    min_ranks: Count | None = None


class Evaluation(Section):
    """Measures the loss on held-out micro-batches, every `every_steps` steps and after the last step."""

    every_steps: Count = 10
    microbatches: Count = 4


class Checkpoints(Section):
    """Saves a checkpoint every `every_steps` steps and after the last step, and keeps the newest `keep` of them."""

    every_steps: Count = 100
    keep: Count = 3


class Trace(Section):
    """The steps for which a Perfetto trace is written to the output folder, as `trace-step-N.json`."""

    steps: tuple[Count, ...] = ()


class Timeouts(Section):
    """How many seconds work may take before it counts as stuck, and a node may be silent before it counts as lost.

    `startup_s` limits loading, the probe, connecting, and each op of a process's first step. `compute_s` limits one op
    or one optimizer step, and `eval_s` one op of an evaluation. `checkpoint_s` limits a snapshot, a checkpoint or
    saving the model. `node_s` limits the silence of a node's agent while the job makes no progress. `transfer_s`
    limits a transfer in which no byte moves, and a link between two nodes may be down for three times as long.
    `frozen_s` limits how long a rank may be suspended, as by a debugger.
    """

    startup_s: Positive = 600
    compute_s: Positive = 120
    eval_s: Positive = 600
    checkpoint_s: Positive = 600
    node_s: Positive = 10
    transfer_s: Positive = 1.25
    frozen_s: Positive = 1.5


class Fault(Section):
    """A hang that is injected on purpose, for drills. It holds from `step` on, on `rank` or else on every rank.

    With `side_stream_recv`, a receive on any stream but the default one never finishes. With `one_queue`, one op runs
    at a time, whatever the streams.
    """

    kind: Annotated[Literal["side_stream_recv", "one_queue"], AnyCase]
    rank: Index | None = None
    """A global rank. If this is left out, the fault is on every rank."""
    step: Count = 1


class Job(JobFile):
    """A training job: what to train, for how many steps, and how to divide it over ranks.

    Only `workload`, `pipeline.ranks` and one of `steps` and `epochs` are required. An unknown key is an error.
    """

    advice: ClassVar[Mapping[str, str]] = ADVICE

    version: Literal[1] = 1
    name: Name = "job"
    epochs: Annotated[Positive, Field(le=1e6)] | None = None
    """How often to go through the examples, for a Hugging Face model or a workload that has a `dataset()`."""
    steps: Annotated[Count, Field(lt=1 << 53)] | None = Field(None, validate_default=True)
    seed: Annotated[Index, Field(lt=1 << 64)] = 0
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    output: Text | None = None
    resume: Text | bool | None = None
    """An output folder or a checkpoint to go on from. If true, it is the newest in this job's own `output`, if any."""
    workload: Workload
    pipeline: Pipeline
    tensor_parallel: TensorParallel = TensorParallel()
    data_parallel: DataParallel = DataParallel()
    precision: Annotated[Literal["full", "bf16"], AnyCase] = "full"
    recompute: bool = False
    compile: bool = False
    """Whether each layer goes through `torch.compile`."""
    clip_grad_norm: Positive | None = None
    eval: Evaluation | None = None
    checkpoint: Checkpoints = Checkpoints()
    trace: Trace = Trace()
    tensorboard: bool = False
    """Whether the metrics also go to the folder `tensorboard` within `output`."""
    timeouts: Timeouts = Timeouts()
    max_recoveries: Index | None = None
    """How often the job may recover in all. If this is left out, it may do so five times in a row without progress."""
    env: Environment = Field(default_factory=dict)
    files: Upload = Field(default_factory=dict)
    """Uploaded code, by relative path, in base64. A workload, plan or schedule with such a path is read from here."""
    faults: tuple[Fault, ...] = ()
    waive: Annotated[tuple[Annotated[Check, AnyCase], ...], one_or_more] = ()
    """The checks of exactness that are not to refuse or fail this job. Each shows in its warnings."""
    skip_non_finite: Index = 0
    """How many steps the job may skip in all, because their loss or a gradient is not finite."""

    @field_validator("steps")
    @classmethod
    def _steps_or_epochs(cls, steps: int | None, info: ValidationInfo) -> int | None:
        if "epochs" in info.data and (steps is None) == (info.data["epochs"] is None):
            raise ValueError("give either it or 'epochs', not both." if steps else "is required. Add it, or 'epochs'.")
        return steps

    @model_validator(mode="after")
    def _within_the_job(self) -> Self:
        if self.world_size > MAX_RANKS:
            raise ValueError(f"the job would have {self.world_size:,} ranks, and the limit is {MAX_RANKS:,}.")
        for index, fault in enumerate(self.faults):
            if fault.rank is not None and fault.rank >= self.world_size:
                raise ValueError(f"faults[{index}].rank: the ranks are 0 to {self.world_size - 1}.")
        for key, section in (("pipeline", self.pipeline), ("data_parallel", self.data_parallel)):
            if (section.min_ranks or 0) > section.ranks:
                raise ValueError(f"{key}.min_ranks: it may be at most {key}.ranks, which is {section.ranks}.")
        if self.resume is True and not self.output:
            raise ValueError("resume: with 'true' the job goes on from its own 'output', so name that folder too.")
        if self.steps and max(self.trace.steps, default=0) > self.steps:
            raise ValueError(f"trace.steps: the steps are 1 to {self.steps}.")
        return self

    @property
    def topology(self) -> Topology:
        return Topology(self.pipeline.ranks, self.data_parallel.ranks, self.tensor_parallel.ranks)

    @property
    def world_size(self) -> int:
        return self.topology.size

    @property
    def resume_path(self) -> str | None:
        return self.resume if isinstance(self.resume, str) else None

    def refuse(self, check: Check, reason: str) -> None:
        """Raise `BadInput` for a check that has failed, unless the job waives it."""
        if check not in self.waive:
            raise check.refusal(reason)

    def collective_streams(self) -> dict[str, str]:
        """The stream of each `CollectiveKind` that the job has."""
        tensor = self.tensor_parallel
        data = self.data_parallel
        streams: dict[str, str] = {}
        if tensor.ranks > 1:
            streams[CollectiveKind.TENSOR_FORWARD] = DEFAULT_STREAM
            on_side = tensor.backward_stream == "side"
            streams[CollectiveKind.TENSOR_BACKWARD] = TENSOR_STREAM if on_side else DEFAULT_STREAM
            if tensor.partial_send and self.pipeline.ranks > 1:
                streams[CollectiveKind.PARTIAL_SEND] = DEFAULT_STREAM
        if data.ranks > 1:
            streams[CollectiveKind.GRADIENTS] = DATA_STREAM if data.overlap else DEFAULT_STREAM
            if data.sharding != "none":
                streams[CollectiveKind.PARAMETERS] = streams[CollectiveKind.GRADIENTS]
        return streams

    def anchored(self, folder: str, exists: Callable[[str], bool]) -> "Job":
        """Return the same job with its paths made absolute, starting at `folder`. Paths of uploaded files stay.

        A model or a tokenizer counts as a path if it starts with `.` or `~`, or if `exists` finds it. Otherwise it is a
        name on the Hugging Face hub. So is text that does not exist, if it has the form of a dataset's name.
        """

        def anchor(path: Any) -> Any:
            if not isinstance(path, str) or path in self.files or path.rpartition(":")[0] in self.files:
                return path
            return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))

        def anchor_model(name: Any) -> Any:
            is_path = isinstance(name, str) and (name.startswith((".", "~")) or exists(anchor(name)))
            return anchor(name) if is_path else name

        def anchor_text(text: Any) -> Any:
            if isinstance(text, list):
                return [anchor_text(item) for item in text]
            return anchor_model(text) if isinstance(text, str) and may_be_on_hub(text) else anchor(text)

        def anchor_adapter(lora: Any) -> Any:
            if not isinstance(lora, dict):
                return lora
            return {key: anchor_model(value) if key.lower() == "start_from" else value for key, value in lora.items()}

        document = self.model_dump()
        workload = document["workload"]
        pipeline = document["pipeline"]
        document["output"] = anchor(document["output"])
        document["resume"] = anchor(document["resume"])
        workload["python"] = anchor(workload["python"])
        pipeline["plan"] = anchor(pipeline["plan"])
        if is_csv(pipeline["schedule"]):
            pipeline["schedule"] = anchor(pipeline["schedule"])
        if workload["huggingface"]:
            workload["huggingface"] = anchor_model(workload["huggingface"])
            args = workload["args"]
            for key, value in args.items():
                match key.lower():
                    case "text" | "eval_text":
                        args[key] = anchor_text(value)
                    case "tokenizer":
                        args[key] = anchor_model(value)
                    case "chat_template":
                        args[key] = anchor(value)
                    case "lora":
                        args[key] = anchor_adapter(value)
        return Job.parse(document)
