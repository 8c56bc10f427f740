"""What the REST API shows and the store keeps. Unknown stored fields are ignored, and new ones need defaults."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer, WithJsonSchema, computed_field, model_validator

from stageward_coordinator.stack_records import StackGroup

Timestamp = Annotated[
    datetime,
    PlainSerializer(lambda time: time.strftime("%Y-%m-%dT%H:%M:%S.%fZ"), when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
JobState = Literal["queued", "running", "recovering", "succeeded", "failed", "stopped"]
IncidentKind = Literal[
    "deadlock",
    "stuck_transfer",
    "stuck_compute",
    "rank_died",
    "rank_frozen",
    "node_lost",
    "workload_error",
    "straggler",
    "copy_mismatch",
    "replay_mismatch",
    "unexplained_stall",
    "collective_mismatch",
    "rank_left",
    "internal_error",
    "silent_corruption",
    "loss_spike",
]
Cause = Literal["host_memory", "gpu_memory", "shared_memory", "gpu_fault", "network", "storage", "data", "code"]
IncidentAction = Literal["reroute", "restart", "rerun", "fail", "none"]
AlertKind = (
    IncidentKind
    | Literal[
        "slow_compute",
        "checkpoint_failed",
        "checkpoint_damaged",
        "output_failed",
        "snapshot_failed",
        "copy_failed",
        "waiting_for_spare",
        "node_quarantined",
        "low_memory",
        "job_failed",
        "job_stopped",
    ]
)
WaitingFor = Literal["slots", "earlier_job", "nodes", "gpus", "spare_node"]
NodeState = Literal["ready", "draining", "drained", "silent", "reconnecting", "quarantined"]


def now() -> datetime:
    return datetime.now(UTC)


class Wait(BaseModel):
    """One link in the chain of waits: an op on one rank that cannot finish before an op on another."""

    rank: int
    op: str
    """An op, or the purpose of a collective."""
    stream: str
    on_rank: int
    on_op: str


class StreamChange(BaseModel):
    """What a reroute changed about the streams of one pipeline rank's sends or receives."""

    rank: int
    transfers: Literal["receives", "sends"]
    before: list[str]
    after: list[str]


class StreamState(BaseModel):
    """How far one stream of a rank had got when an incident was detected."""

    rank: int
    stream: str
    op: str
    """The last op to have started on it."""
    running: bool


class ScriptPlace(BaseModel):
    """A line of the user's own code, and the ranks of a script that were on it when an incident was detected."""

    file: str
    line: int
    ranks: list[int]


class Incident(BaseModel):
    """A hang or a failure: who was at fault, the evidence, and what was done about it."""

    kind: IncidentKind
    cause: Cause | None = None
    """What lies behind it, if there is evidence of that."""
    evidence: list[str] = []
    """What the nodes and the ranks have seen near the time, each as a sentence."""
    rank: int | None = None
    node: str | None = None
    ranks: list[int] = []
    """All the ranks at fault, such as those of a lost node. `rank` is the first."""
    ops: list[str] = []
    finding: str
    """What happened: one line, and then the waits that lead to the culprit."""
    outcome: str = ""
    """What was done about it."""
    action: IncidentAction = "none"
    detected_at: Timestamp = Field(default_factory=now)
    resumed_at: Timestamp | None = None
    """When a step had finished again."""
    healed_at: Timestamp | None = None
    """When the job had got past the step at which it failed, or had succeeded."""
    steps_lost: int | None = 0
    """Null if it cannot be known which step a script has gone on from."""
    redone_s: float = 0
    """How long the lost steps take to do again."""

    step: int = 0
    phase: str = ""
    stage: int | None = None
    microbatch: int | None = None
    layer: int | None = None
    """The layer that has computed wrongly."""
    rows: list[int] = []
    """For a loss spike: the examples of its micro-batch, if Stageward reads the data."""
    stream: str | None = None
    stalled_s: float = 0
    """How long the fault had lasted when it was detected."""
    waits: list[Wait] = []
    streams: list[StreamState] = []
    """The streams of the culprit, and of the ranks in `waits`."""
    node_of_rank: dict[int, str] = {}
    """Where the same ranks were."""
    stack: str = ""
    stacks: list[StackGroup] = []
    """The same as data, beginning with the culprit. Earlier releases have stored only the text."""
    log_tail: list[str] = []
    stream_changes: list[StreamChange] = []
    places: list[ScriptPlace] = []
    """For a script: where its ranks were, beginning with the culprit."""
    exit_code: int | None = None
    """The code with which the culprit has exited. It is negative for a signal."""
    parted_step: int | None = None
    """For a script: the step in which its ranks fell out of step, if that is known. `step` is then the same."""
    noticed_step: int | None = None
    """With `parted_step`: the step that they had come to by the time of the hang or the failure."""
    module: str | None = None
    """The module at fault, by its path in the model."""
    parameters: list[str] = []
    """The first few of the parameters at fault. For a script, those that got no gradient on the culprit."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def explanation(self) -> str:
        """The finding and the outcome together."""
        return f"{self.finding}\n{self.outcome}" if self.outcome else self.finding

    @computed_field  # type: ignore[prop-decorator]
    @property
    def lost_s(self) -> float | None:
        """From the start of the fault until a step had finished again, and the lost steps. Null until then."""
        if self.resumed_at is None:
            return None
        return self.stalled_s + (self.resumed_at - self.detected_at).total_seconds() + self.redone_s

    @property
    def summary(self) -> str:
        return self.finding.partition("\n")[0]

    @model_validator(mode="before")
    @classmethod
    def _from_explanation_alone(cls, stored: Any) -> Any:
        """The first release stored only the explanation, whose last line is the outcome."""
        if isinstance(stored, dict) and "finding" not in stored:
            finding, _, outcome = stored["explanation"].rpartition("\n")
            return stored | {"finding": finding, "outcome": outcome}
        return stored

    @model_validator(mode="before")
    @classmethod
    def _healed_once_resumed(cls, stored: Any) -> Any:
        """Earlier releases did not tell the two apart."""
        if isinstance(stored, dict) and "healed_at" not in stored:
            return stored | {"healed_at": stored.get("resumed_at")}
        return stored


class PlanSummary(BaseModel):
    """The plan that a job began with at its present size, and why it was chosen."""

    schedule: str
    layers_per_stage: list[int]
    layer_names: list[str] = []
    """What the model itself calls the layers, if it was given whole."""
    rank_of_stage: list[int]
    recomputed_stages: list[int] = []
    """The stages that the plan recomputes, to save memory."""
    reason: str
    predicted_step_s: float | None
    predicted_peak_memory_mb: float | None = None
    measured_step_s: float | None = None
    measured_peak_memory_mb: float | None = None
    """Both are of the plan's first few steps."""
    misprediction: str = ""
    """A sentence, if a prediction has turned out to be far off."""
    collective_streams: dict[str, str] = {}


class JobRecord(BaseModel):
    """A job's state, progress and incidents."""

    id: str
    name: str
    state: JobState = "queued"
    reason: str = ""
    waiting_for: WaitingFor | None = None
    """Set while its ranks cannot be placed. `reason` then has the details."""
    step: int = 0
    loss: float | None = None
    incidents: list[Incident] = []
    incident_count: int = 0
    stopping: str = ""
    """Once it has been told to stop, and until it has: what it waits for."""
    stopped_unasked: bool = False
    """Whether it stops, or has stopped, because of a signal to one of its ranks or agents."""

    kind: Literal["pipeline", "script"] = "pipeline"
    steps: int
    """0 while the last step is not known: for a script, and for a job in epochs until it trains."""
    ranks: int
    """Fewer than the job file gives, while the job has shrunk."""
    shrunk_to: str = ""
    """While it has, its size in words."""
    output: str
    checkpoints: list[int] | None = None
    """The steps of the checkpoints in its output folder, as its ranks last saw them. Null if that is not known."""
    refused: bool = False
    """Whether it failed because of its input, rather than while it ran."""
    steps_lost: int = 0
    """Once it has failed or stopped: how many of its finished steps no checkpoint has."""
    save_failed: bool = False
    """Whether steps are lost because nothing could be saved at its end."""
    tokens_per_s: float | None = None
    step_s: float | None = None
    step_is_since_restart: bool = False
    """Whether `step` counts from a script's last restart, as it is not known which step that has gone on from."""
    time_left_s: float | None = None
    """While it trains: how long its remaining steps take, with their evaluations and checkpoints."""
    time_left_is_least: bool = False
    """Whether that leaves out evaluations, as none has been timed yet."""
    learning_rate: float | None = None
    eval_loss: float | None = None
    """That of the last evaluation."""
    tokenised: float | None = None
    """While its ranks tokenise the text, the share that is done."""
    downloaded: float | None = None
    """While they download a file from the hub, the share of it that has come."""
    plan: PlanSummary | None = None
    nodes: list[str] = []
    warnings: list[str] = []
    has_logs: bool = True
    """Its logs, metrics and plan are dropped sooner than its record."""
    alerts: int = 0
    """How many alerts it has raised."""
    submitted_at: Timestamp = Field(default_factory=now)
    started_at: Timestamp | None = None
    ended_at: Timestamp | None = None

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "stopped")

    def without_incidents(self) -> "JobRecord":
        return self.model_copy(update={"incidents": []})


class Quarantine(BaseModel):
    """Why a node gets no new ranks, and what has to happen before it does again."""

    reason: str
    unreachable: list[str] = []
    """The nodes that it has to reach again. If there are none, it has to pass a check of its torch and its GPUs."""
    check_at: Timestamp
    failed_check: str = ""
    until_cleared: bool = False
    """Whether only a person ends it, whatever checks the node passes."""
    down_links: list[str] = []
    """The ports or NVLinks that have to be up again."""
    by_site_check: bool = False
    """Whether the node has failed its `--health-check`, and has only to pass that again."""

    @property
    def until(self) -> str:
        """What ends it, in words that read well after "until"."""
        if self.until_cleared:
            return "someone clears it"
        passes = "it passes a check of its own"
        if self.unreachable:
            passes = "it reaches the others again"
        elif self.down_links:
            passes = "its links are up again"
        return f"{passes} or someone clears it"


class NodeRecord(BaseModel):
    """What is stored about a node: what its agent has said of it, and what operators and incidents have marked."""

    name: str
    instance: str
    address: str
    slots: int
    gpus: int
    cores: int
    threads: int
    processors: str = ""
    """This is equal for agents that share their cores."""
    peer_port: int = 0
    """Where its agent takes and hands out snapshots."""
    draining: bool = False
    quarantine: Quarantine | None = None
    quarantines: int = 0
    """How often it has been quarantined lately for ranks that failed."""
    quarantined_at: Timestamp | None = None
    strikes: list[Timestamp] = []
    """One for each rank that has died or frozen on it lately, in a job that failed of that."""
    has_site_check: bool = False
    """Whether its agent has a `--health-check`."""
    judged_event: int = 0
    """The number of its agent's last hardware fault that has been acted on."""
    computed_wrongly_at: list[Timestamp] = []
    """When one of its devices was proved to have computed wrongly, since a person last cleared its quarantine."""
    heard_at: Timestamp | None = None
    """When its last heartbeat came. While it is well, the store is told only once a minute."""
    is_expected: bool = False
    """Whether it has been heard so lately that the next coordinator gives it a moment to attach."""
    rerouted: str | None = None
    """If set, jobs start with this node's receives on the default stream, and this says why."""


class GpuView(BaseModel):
    """How one of a node's GPUs is. The errors and rows count from before the agent started."""

    number: int
    """As nvidia-smi counts them."""
    uuid: str
    in_use: bool
    """Whether a rank uses it."""
    fault: str
    throttled_by: list[str]
    corrected_errors: int
    uncorrected_errors: int
    remapped_rows: int


class LinkView(BaseModel):
    """How one port of InfiniBand or RoCE is, or the NVLinks of one GPU. The errors count from the agent's start."""

    name: str
    up: bool
    errors: int


class NodeHealth(BaseModel):
    """What a node has last said of its hardware. It is empty without NVML and InfiniBand."""

    problems: list[str] = []
    """What is wrong now, each as a sentence."""
    events: list[str] = []
    """What has happened in the last minutes, oldest first."""
    gpus: list[GpuView] = []
    links: list[LinkView] = []


class NodeView(NodeRecord):
    """A node, with how it is just now."""

    state: NodeState
    """It is `drained` once its ranks and its agent are gone, and `reconnecting` just after a coordinator's start."""
    free_slots: int
    heartbeat_age_s: float
    jobs: list[str]
    health: NodeHealth


class Alert(BaseModel):
    """Something that a person should know about a job. It fires once, and is resolved when its cause has ended."""

    id: str
    job: str
    job_name: str
    kind: AlertKind
    severity: Literal["warning", "critical"]
    summary: str
    rank: int | None = None
    node: str | None = None
    incident: int | None = None
    """Its index in the job's incidents."""
    stack: str = ""
    stacks: list[StackGroup] = []
    """The same as data. Earlier releases have stored only the text."""
    outlasts_job: bool = False
    """Whether its job has ended with the cause unmended, so that only an acknowledgement resolves it."""
    state: Literal["firing", "resolved"] = "firing"
    fired_at: Timestamp = Field(default_factory=now)
    resolved_at: Timestamp | None = None
    acknowledged_at: Timestamp | None = None
    reopened_at: Timestamp | None = None
    """When it last fired again, because its acknowledgement was taken back."""
    delivered: list[str] = []
    """Each `<destination>:<state>` that has been sent."""
