from stageward_proto import corruption_pb2 as _corruption_pb2
from stageward_proto import health_pb2 as _health_pb2
from stageward_proto import memory_pb2 as _memory_pb2
from stageward_proto import pace_pb2 as _pace_pb2
from stageward_proto import script_pb2 as _script_pb2
from stageward_proto import stack_pb2 as _stack_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union
from stageward_proto.corruption_pb2 import Corruption as Corruption
from stageward_proto.corruption_pb2 import Spike as Spike
from stageward_proto.corruption_pb2 import Reruns as Reruns
from stageward_proto.corruption_pb2 import Doubts as Doubts
from stageward_proto.health_pb2 import Health as Health
from stageward_proto.health_pb2 import GpuHealth as GpuHealth
from stageward_proto.health_pb2 import LinkHealth as LinkHealth
from stageward_proto.health_pb2 import HealthEvent as HealthEvent
from stageward_proto.health_pb2 import HealthOrder as HealthOrder
from stageward_proto.memory_pb2 import Shortage as Shortage
from stageward_proto.memory_pb2 import MemoryOrder as MemoryOrder
from stageward_proto.pace_pb2 import Pace as Pace
from stageward_proto.pace_pb2 import LinkSample as LinkSample
from stageward_proto.pace_pb2 import RoundTrip as RoundTrip
from stageward_proto.script_pb2 import ScriptReport as ScriptReport
from stageward_proto.script_pb2 import Place as Place
from stageward_proto.script_pb2 import CommOp as CommOp
from stageward_proto.script_pb2 import Origin as Origin
from stageward_proto.script_pb2 import Journal as Journal
from stageward_proto.script_pb2 import Makings as Makings
from stageward_proto.script_pb2 import UnusedParameters as UnusedParameters
from stageward_proto.script_pb2 import CommGroup as CommGroup
from stageward_proto.stack_pb2 import RankStack as RankStack
from stageward_proto.stack_pb2 import ThreadStack as ThreadStack
from stageward_proto.stack_pb2 import StackFrame as StackFrame

DESCRIPTOR: _descriptor.FileDescriptor

class Launcher(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PYTHON_WORKLOAD: _ClassVar[Launcher]
    HUGGINGFACE_WORKLOAD: _ClassVar[Launcher]
    SCRIPT: _ClassVar[Launcher]
PYTHON_WORKLOAD: Launcher
HUGGINGFACE_WORKLOAD: Launcher
SCRIPT: Launcher

class Instruction(_message.Message):
    __slots__ = ("assignments", "read_stack", "receipt", "parcel", "epoch")
    ASSIGNMENTS_FIELD_NUMBER: _ClassVar[int]
    READ_STACK_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    PARCEL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    assignments: Assignments
    read_stack: str
    receipt: bool
    parcel: Parcel
    epoch: int
    def __init__(self, assignments: _Optional[_Union[Assignments, _Mapping]] = ..., read_stack: _Optional[str] = ..., receipt: bool = ..., parcel: _Optional[_Union[Parcel, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class Parcel(_message.Message):
    __slots__ = ("name", "size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class ParcelRange(_message.Message):
    __slots__ = ("name", "start", "length")
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    start: int
    length: int
    def __init__(self, name: _Optional[str] = ..., start: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ParcelPiece(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Upload(_message.Message):
    __slots__ = ("files",)
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.ScalarMap[str, str]
    def __init__(self, files: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Assignments(_message.Message):
    __slots__ = ("processes", "snapshots_from", "peer_key", "watched_peers", "self_check", "uploads", "orphans", "nodes", "health", "succeeded")
    class SnapshotsFromEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class WatchedPeersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class UploadsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Parcel
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Parcel, _Mapping]] = ...) -> None: ...
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FROM_FIELD_NUMBER: _ClassVar[int]
    PEER_KEY_FIELD_NUMBER: _ClassVar[int]
    WATCHED_PEERS_FIELD_NUMBER: _ClassVar[int]
    SELF_CHECK_FIELD_NUMBER: _ClassVar[int]
    UPLOADS_FIELD_NUMBER: _ClassVar[int]
    ORPHANS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    processes: _containers.RepeatedCompositeFieldContainer[Assignment]
    snapshots_from: _containers.ScalarMap[str, int]
    peer_key: bytes
    watched_peers: _containers.ScalarMap[str, str]
    self_check: str
    uploads: _containers.MessageMap[str, Parcel]
    orphans: _containers.RepeatedScalarFieldContainer[str]
    nodes: int
    health: _health_pb2.HealthOrder
    succeeded: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, processes: _Optional[_Iterable[_Union[Assignment, _Mapping]]] = ..., snapshots_from: _Optional[_Mapping[str, int]] = ..., peer_key: _Optional[bytes] = ..., watched_peers: _Optional[_Mapping[str, str]] = ..., self_check: _Optional[str] = ..., uploads: _Optional[_Mapping[str, Parcel]] = ..., orphans: _Optional[_Iterable[str]] = ..., nodes: _Optional[int] = ..., health: _Optional[_Union[_health_pb2.HealthOrder, _Mapping]] = ..., succeeded: _Optional[_Iterable[str]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("process", "job", "rank", "slot", "threads", "job_json", "environment", "order", "stop", "folder", "code_folder", "launcher", "job_environment", "copy_to", "peer_key", "local_slots", "code_origin")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class JobEnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    JOB_JSON_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    CODE_FOLDER_FIELD_NUMBER: _ClassVar[int]
    LAUNCHER_FIELD_NUMBER: _ClassVar[int]
    JOB_ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    COPY_TO_FIELD_NUMBER: _ClassVar[int]
    PEER_KEY_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SLOTS_FIELD_NUMBER: _ClassVar[int]
    CODE_ORIGIN_FIELD_NUMBER: _ClassVar[int]
    process: str
    job: str
    rank: int
    slot: int
    threads: int
    job_json: str
    environment: _containers.ScalarMap[str, str]
    order: Order
    stop: bool
    folder: str
    code_folder: str
    launcher: Launcher
    job_environment: _containers.ScalarMap[str, str]
    copy_to: str
    peer_key: bytes
    local_slots: _containers.RepeatedScalarFieldContainer[int]
    code_origin: str
    def __init__(self, process: _Optional[str] = ..., job: _Optional[str] = ..., rank: _Optional[int] = ..., slot: _Optional[int] = ..., threads: _Optional[int] = ..., job_json: _Optional[str] = ..., environment: _Optional[_Mapping[str, str]] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., stop: bool = ..., folder: _Optional[str] = ..., code_folder: _Optional[str] = ..., launcher: _Optional[_Union[Launcher, str]] = ..., job_environment: _Optional[_Mapping[str, str]] = ..., copy_to: _Optional[str] = ..., peer_key: _Optional[bytes] = ..., local_slots: _Optional[_Iterable[int]] = ..., code_origin: _Optional[str] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("attempt", "kind", "rendezvous", "program", "snapshot", "commit", "plan_json", "announce_shapes", "findings_json", "snapshot_sources", "size", "resume_checkpoint", "interrupt", "take_snapshot", "memory", "doubts")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        QUIESCE: _ClassVar[Order.Kind]
        PROBE: _ClassVar[Order.Kind]
        TRAIN: _ClassVar[Order.Kind]
        CONVERT: _ClassVar[Order.Kind]
        SAVE: _ClassVar[Order.Kind]
    QUIESCE: Order.Kind
    PROBE: Order.Kind
    TRAIN: Order.Kind
    CONVERT: Order.Kind
    SAVE: Order.Kind
    class SnapshotSourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCE_SHAPES_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SOURCES_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    RESUME_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    INTERRUPT_FIELD_NUMBER: _ClassVar[int]
    TAKE_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DOUBTS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    kind: Order.Kind
    rendezvous: str
    program: Program
    snapshot: SnapshotId
    commit: Commit
    plan_json: str
    announce_shapes: bool
    findings_json: str
    snapshot_sources: _containers.ScalarMap[int, str]
    size: Size
    resume_checkpoint: str
    interrupt: bool
    take_snapshot: bool
    memory: _memory_pb2.MemoryOrder
    doubts: _corruption_pb2.Doubts
    def __init__(self, attempt: _Optional[int] = ..., kind: _Optional[_Union[Order.Kind, str]] = ..., rendezvous: _Optional[str] = ..., program: _Optional[_Union[Program, _Mapping]] = ..., snapshot: _Optional[_Union[SnapshotId, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., plan_json: _Optional[str] = ..., announce_shapes: bool = ..., findings_json: _Optional[str] = ..., snapshot_sources: _Optional[_Mapping[int, str]] = ..., size: _Optional[_Union[Size, _Mapping]] = ..., resume_checkpoint: _Optional[str] = ..., interrupt: bool = ..., take_snapshot: bool = ..., memory: _Optional[_Union[_memory_pb2.MemoryOrder, _Mapping]] = ..., doubts: _Optional[_Union[_corruption_pb2.Doubts, _Mapping]] = ...) -> None: ...

class Size(_message.Message):
    __slots__ = ("pipeline_ranks", "data_ranks")
    PIPELINE_RANKS_FIELD_NUMBER: _ClassVar[int]
    DATA_RANKS_FIELD_NUMBER: _ClassVar[int]
    pipeline_ranks: int
    data_ranks: int
    def __init__(self, pipeline_ranks: _Optional[int] = ..., data_ranks: _Optional[int] = ...) -> None: ...

class SnapshotId(_message.Message):
    __slots__ = ("step", "attempt")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    step: int
    attempt: int
    def __init__(self, step: _Optional[int] = ..., attempt: _Optional[int] = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("layers_per_stage", "rank_of_stage", "microbatches", "training", "evaluation", "collective_streams")
    class CollectiveStreamsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LAYERS_PER_STAGE_FIELD_NUMBER: _ClassVar[int]
    RANK_OF_STAGE_FIELD_NUMBER: _ClassVar[int]
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_STREAMS_FIELD_NUMBER: _ClassVar[int]
    layers_per_stage: _containers.RepeatedScalarFieldContainer[int]
    rank_of_stage: _containers.RepeatedScalarFieldContainer[int]
    microbatches: int
    training: _containers.RepeatedCompositeFieldContainer[Entry]
    evaluation: _containers.RepeatedCompositeFieldContainer[Entry]
    collective_streams: _containers.ScalarMap[str, str]
    def __init__(self, layers_per_stage: _Optional[_Iterable[int]] = ..., rank_of_stage: _Optional[_Iterable[int]] = ..., microbatches: _Optional[int] = ..., training: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., evaluation: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., collective_streams: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("op", "stream", "after", "buffer")
    OP_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    op: str
    stream: str
    after: _containers.RepeatedScalarFieldContainer[str]
    buffer: str
    def __init__(self, op: _Optional[str] = ..., stream: _Optional[str] = ..., after: _Optional[_Iterable[str]] = ..., buffer: _Optional[str] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("step", "loss", "count", "grad_norm", "snapshot", "stop", "idle_share", "peak_memory_mb", "waited_s", "sent_bytes", "timeline", "attempt", "kept_snapshot_step", "skipped", "skips", "checkpoint", "learning_rate", "metrics")
    class WaitedSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    IDLE_SHARE_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_MB_FIELD_NUMBER: _ClassVar[int]
    WAITED_S_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KEPT_SNAPSHOT_STEP_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    SKIPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    step: int
    loss: float
    count: float
    grad_norm: float
    snapshot: bool
    stop: bool
    idle_share: float
    peak_memory_mb: float
    waited_s: _containers.ScalarMap[str, float]
    sent_bytes: int
    timeline: bool
    attempt: int
    kept_snapshot_step: int
    skipped: int
    skips: bool
    checkpoint: bool
    learning_rate: float
    metrics: _containers.ScalarMap[str, float]
    def __init__(self, step: _Optional[int] = ..., loss: _Optional[float] = ..., count: _Optional[float] = ..., grad_norm: _Optional[float] = ..., snapshot: bool = ..., stop: bool = ..., idle_share: _Optional[float] = ..., peak_memory_mb: _Optional[float] = ..., waited_s: _Optional[_Mapping[str, float]] = ..., sent_bytes: _Optional[int] = ..., timeline: bool = ..., attempt: _Optional[int] = ..., kept_snapshot_step: _Optional[int] = ..., skipped: _Optional[int] = ..., skips: bool = ..., checkpoint: bool = ..., learning_rate: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("node", "processes", "stacks", "lines", "leaving", "snapshots", "peers", "self_check", "interval_s", "wants_receipt", "health", "advances")
    class StacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StackReading
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StackReading, _Mapping]] = ...) -> None: ...
    class PeersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PeerState
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PeerState, _Mapping]] = ...) -> None: ...
    class AdvancesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Advance
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Advance, _Mapping]] = ...) -> None: ...
    NODE_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SELF_CHECK_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    ADVANCES_FIELD_NUMBER: _ClassVar[int]
    node: Node
    processes: _containers.RepeatedCompositeFieldContainer[ProcessState]
    stacks: _containers.MessageMap[str, StackReading]
    lines: _containers.RepeatedCompositeFieldContainer[LogLine]
    leaving: bool
    snapshots: _containers.RepeatedCompositeFieldContainer[HeldSnapshot]
    peers: _containers.MessageMap[str, PeerState]
    self_check: SelfCheck
    interval_s: float
    wants_receipt: bool
    health: _health_pb2.Health
    advances: _containers.MessageMap[str, Advance]
    def __init__(self, node: _Optional[_Union[Node, _Mapping]] = ..., processes: _Optional[_Iterable[_Union[ProcessState, _Mapping]]] = ..., stacks: _Optional[_Mapping[str, StackReading]] = ..., lines: _Optional[_Iterable[_Union[LogLine, _Mapping]]] = ..., leaving: bool = ..., snapshots: _Optional[_Iterable[_Union[HeldSnapshot, _Mapping]]] = ..., peers: _Optional[_Mapping[str, PeerState]] = ..., self_check: _Optional[_Union[SelfCheck, _Mapping]] = ..., interval_s: _Optional[float] = ..., wants_receipt: bool = ..., health: _Optional[_Union[_health_pb2.Health, _Mapping]] = ..., advances: _Optional[_Mapping[str, Advance]] = ...) -> None: ...

class Advance(_message.Message):
    __slots__ = ("processes", "attempt", "changes", "warnings")
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    processes: str
    attempt: int
    changes: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, processes: _Optional[str] = ..., attempt: _Optional[int] = ..., changes: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class StackReading(_message.Message):
    __slots__ = ("ranks",)
    RANKS_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[_stack_pb2.RankStack]
    def __init__(self, ranks: _Optional[_Iterable[_Union[_stack_pb2.RankStack, _Mapping]]] = ...) -> None: ...

class HeldSnapshot(_message.Message):
    __slots__ = ("job", "rank", "id", "is_copy")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    IS_COPY_FIELD_NUMBER: _ClassVar[int]
    job: str
    rank: int
    id: SnapshotId
    is_copy: bool
    def __init__(self, job: _Optional[str] = ..., rank: _Optional[int] = ..., id: _Optional[_Union[SnapshotId, _Mapping]] = ..., is_copy: bool = ...) -> None: ...

class PeerState(_message.Message):
    __slots__ = ("up", "for_s", "refused", "outage_s")
    UP_FIELD_NUMBER: _ClassVar[int]
    FOR_S_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_S_FIELD_NUMBER: _ClassVar[int]
    up: bool
    for_s: float
    refused: bool
    outage_s: float
    def __init__(self, up: bool = ..., for_s: _Optional[float] = ..., refused: bool = ..., outage_s: _Optional[float] = ...) -> None: ...

class SelfCheck(_message.Message):
    __slots__ = ("id", "problem")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    id: str
    problem: str
    def __init__(self, id: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class LogLine(_message.Message):
    __slots__ = ("job", "rank", "text")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    job: str
    rank: int
    text: str
    def __init__(self, job: _Optional[str] = ..., rank: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "instance", "address", "slots", "gpus", "cores", "threads", "peer_port", "jobs", "processors", "has_site_check")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    PEER_PORT_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    HAS_SITE_CHECK_FIELD_NUMBER: _ClassVar[int]
    name: str
    instance: str
    address: str
    slots: int
    gpus: int
    cores: int
    threads: int
    peer_port: int
    jobs: _containers.RepeatedCompositeFieldContainer[RunningJob]
    processors: str
    has_site_check: bool
    def __init__(self, name: _Optional[str] = ..., instance: _Optional[str] = ..., address: _Optional[str] = ..., slots: _Optional[int] = ..., gpus: _Optional[int] = ..., cores: _Optional[int] = ..., threads: _Optional[int] = ..., peer_port: _Optional[int] = ..., jobs: _Optional[_Iterable[_Union[RunningJob, _Mapping]]] = ..., processors: _Optional[str] = ..., has_site_check: bool = ...) -> None: ...

class RunningJob(_message.Message):
    __slots__ = ("id", "attempt", "name", "output")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    id: str
    attempt: int
    name: str
    output: str
    def __init__(self, id: _Optional[str] = ..., attempt: _Optional[int] = ..., name: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class ProcessState(_message.Message):
    __slots__ = ("process", "pid", "exit_code", "stopped_s", "silent_s", "report", "history", "timeline_json", "obstacle", "new_fork_server", "inner_ranks", "shortage")
    class Obstacle(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[ProcessState.Obstacle]
        PREDECESSOR: _ClassVar[ProcessState.Obstacle]
        FORK_SERVER: _ClassVar[ProcessState.Obstacle]
        UPLOAD: _ClassVar[ProcessState.Obstacle]
    NONE: ProcessState.Obstacle
    PREDECESSOR: ProcessState.Obstacle
    FORK_SERVER: ProcessState.Obstacle
    UPLOAD: ProcessState.Obstacle
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    STOPPED_S_FIELD_NUMBER: _ClassVar[int]
    SILENT_S_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_JSON_FIELD_NUMBER: _ClassVar[int]
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    NEW_FORK_SERVER_FIELD_NUMBER: _ClassVar[int]
    INNER_RANKS_FIELD_NUMBER: _ClassVar[int]
    SHORTAGE_FIELD_NUMBER: _ClassVar[int]
    process: str
    pid: int
    exit_code: int
    stopped_s: float
    silent_s: float
    report: Report
    history: _containers.RepeatedCompositeFieldContainer[StepResult]
    timeline_json: str
    obstacle: ProcessState.Obstacle
    new_fork_server: bool
    inner_ranks: _containers.RepeatedCompositeFieldContainer[InnerRank]
    shortage: _memory_pb2.Shortage
    def __init__(self, process: _Optional[str] = ..., pid: _Optional[int] = ..., exit_code: _Optional[int] = ..., stopped_s: _Optional[float] = ..., silent_s: _Optional[float] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., history: _Optional[_Iterable[_Union[StepResult, _Mapping]]] = ..., timeline_json: _Optional[str] = ..., obstacle: _Optional[_Union[ProcessState.Obstacle, str]] = ..., new_fork_server: bool = ..., inner_ranks: _Optional[_Iterable[_Union[InnerRank, _Mapping]]] = ..., shortage: _Optional[_Union[_memory_pb2.Shortage, _Mapping]] = ...) -> None: ...

class InnerRank(_message.Message):
    __slots__ = ("rank", "size", "world", "age_s", "state")
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    size: int
    world: str
    age_s: float
    state: ProcessState
    def __init__(self, rank: _Optional[int] = ..., size: _Optional[int] = ..., world: _Optional[str] = ..., age_s: _Optional[float] = ..., state: _Optional[_Union[ProcessState, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("attempt", "kind", "done", "failure", "phase", "phase_s", "is_phase_of_other_thread", "step", "round", "streams", "waiting_in", "joined", "saving_s", "steady_s", "link_error", "held", "rendezvous", "costs_json", "resumed_step", "recorded_step", "result", "evaluating", "history", "warnings", "timeline_json", "collective_running", "findings_json", "changes", "quiet_s", "resending", "storage_problems", "snapshot_safe", "skipped", "resume_checkpoint", "earlier_plan_json", "script", "share_done", "last_step", "checkpoints", "told_to_stop", "loader_worker", "idle_s", "has_begun_anew", "first_weights", "keeps_state", "saved_in", "pace", "reruns", "non_finite")
    class JoinedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    PHASE_S_FIELD_NUMBER: _ClassVar[int]
    IS_PHASE_OF_OTHER_THREAD_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    WAITING_IN_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    SAVING_S_FIELD_NUMBER: _ClassVar[int]
    STEADY_S_FIELD_NUMBER: _ClassVar[int]
    LINK_ERROR_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    COSTS_JSON_FIELD_NUMBER: _ClassVar[int]
    RESUMED_STEP_FIELD_NUMBER: _ClassVar[int]
    RECORDED_STEP_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    EVALUATING_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    TIMELINE_JSON_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_RUNNING_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    QUIET_S_FIELD_NUMBER: _ClassVar[int]
    RESENDING_FIELD_NUMBER: _ClassVar[int]
    STORAGE_PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SAFE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    RESUME_CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    EARLIER_PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    SHARE_DONE_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    TOLD_TO_STOP_FIELD_NUMBER: _ClassVar[int]
    LOADER_WORKER_FIELD_NUMBER: _ClassVar[int]
    IDLE_S_FIELD_NUMBER: _ClassVar[int]
    HAS_BEGUN_ANEW_FIELD_NUMBER: _ClassVar[int]
    FIRST_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_STATE_FIELD_NUMBER: _ClassVar[int]
    SAVED_IN_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    RERUNS_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    kind: Order.Kind
    done: bool
    failure: Failure
    phase: str
    phase_s: float
    is_phase_of_other_thread: bool
    step: int
    round: int
    streams: _containers.RepeatedCompositeFieldContainer[Position]
    waiting_in: CollectiveWait
    joined: _containers.ScalarMap[str, int]
    saving_s: float
    steady_s: float
    link_error: str
    held: HeldState
    rendezvous: str
    costs_json: str
    resumed_step: int
    recorded_step: int
    result: StepResult
    evaluating: bool
    history: _containers.RepeatedCompositeFieldContainer[StepResult]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    timeline_json: str
    collective_running: bool
    findings_json: str
    changes: int
    quiet_s: float
    resending: bool
    storage_problems: _containers.RepeatedCompositeFieldContainer[StorageProblem]
    snapshot_safe: bool
    skipped: _containers.RepeatedCompositeFieldContainer[SkippedStep]
    resume_checkpoint: str
    earlier_plan_json: str
    script: _script_pb2.ScriptReport
    share_done: float
    last_step: int
    checkpoints: CheckpointList
    told_to_stop: bool
    loader_worker: int
    idle_s: float
    has_begun_anew: bool
    first_weights: str
    keeps_state: bool
    saved_in: str
    pace: _pace_pb2.Pace
    reruns: _corruption_pb2.Reruns
    non_finite: LayerPlace
    def __init__(self, attempt: _Optional[int] = ..., kind: _Optional[_Union[Order.Kind, str]] = ..., done: bool = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., phase: _Optional[str] = ..., phase_s: _Optional[float] = ..., is_phase_of_other_thread: bool = ..., step: _Optional[int] = ..., round: _Optional[int] = ..., streams: _Optional[_Iterable[_Union[Position, _Mapping]]] = ..., waiting_in: _Optional[_Union[CollectiveWait, _Mapping]] = ..., joined: _Optional[_Mapping[str, int]] = ..., saving_s: _Optional[float] = ..., steady_s: _Optional[float] = ..., link_error: _Optional[str] = ..., held: _Optional[_Union[HeldState, _Mapping]] = ..., rendezvous: _Optional[str] = ..., costs_json: _Optional[str] = ..., resumed_step: _Optional[int] = ..., recorded_step: _Optional[int] = ..., result: _Optional[_Union[StepResult, _Mapping]] = ..., evaluating: bool = ..., history: _Optional[_Iterable[_Union[StepResult, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., timeline_json: _Optional[str] = ..., collective_running: bool = ..., findings_json: _Optional[str] = ..., changes: _Optional[int] = ..., quiet_s: _Optional[float] = ..., resending: bool = ..., storage_problems: _Optional[_Iterable[_Union[StorageProblem, _Mapping]]] = ..., snapshot_safe: bool = ..., skipped: _Optional[_Iterable[_Union[SkippedStep, _Mapping]]] = ..., resume_checkpoint: _Optional[str] = ..., earlier_plan_json: _Optional[str] = ..., script: _Optional[_Union[_script_pb2.ScriptReport, _Mapping]] = ..., share_done: _Optional[float] = ..., last_step: _Optional[int] = ..., checkpoints: _Optional[_Union[CheckpointList, _Mapping]] = ..., told_to_stop: bool = ..., loader_worker: _Optional[int] = ..., idle_s: _Optional[float] = ..., has_begun_anew: bool = ..., first_weights: _Optional[str] = ..., keeps_state: bool = ..., saved_in: _Optional[str] = ..., pace: _Optional[_Union[_pace_pb2.Pace, _Mapping]] = ..., reruns: _Optional[_Union[_corruption_pb2.Reruns, _Mapping]] = ..., non_finite: _Optional[_Union[LayerPlace, _Mapping]] = ...) -> None: ...

class CheckpointList(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, steps: _Optional[_Iterable[int]] = ...) -> None: ...

class StorageProblem(_message.Message):
    __slots__ = ("kind", "text", "mended")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CHECKPOINT: _ClassVar[StorageProblem.Kind]
        OUTPUT: _ClassVar[StorageProblem.Kind]
        SNAPSHOT: _ClassVar[StorageProblem.Kind]
        COPY: _ClassVar[StorageProblem.Kind]
        DAMAGE: _ClassVar[StorageProblem.Kind]
        MEMORY: _ClassVar[StorageProblem.Kind]
    CHECKPOINT: StorageProblem.Kind
    OUTPUT: StorageProblem.Kind
    SNAPSHOT: StorageProblem.Kind
    COPY: StorageProblem.Kind
    DAMAGE: StorageProblem.Kind
    MEMORY: StorageProblem.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MENDED_FIELD_NUMBER: _ClassVar[int]
    kind: StorageProblem.Kind
    text: str
    mended: bool
    def __init__(self, kind: _Optional[_Union[StorageProblem.Kind, str]] = ..., text: _Optional[str] = ..., mended: bool = ...) -> None: ...

class SkippedStep(_message.Message):
    __slots__ = ("step", "cause", "place")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    step: int
    cause: str
    place: LayerPlace
    def __init__(self, step: _Optional[int] = ..., cause: _Optional[str] = ..., place: _Optional[_Union[LayerPlace, _Mapping]] = ...) -> None: ...

class LayerPlace(_message.Message):
    __slots__ = ("layer", "microbatch")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    layer: int
    microbatch: int
    def __init__(self, layer: _Optional[int] = ..., microbatch: _Optional[int] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("stream", "started", "finished", "age_s", "bytes", "issuing", "computes")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    ISSUING_FIELD_NUMBER: _ClassVar[int]
    COMPUTES_FIELD_NUMBER: _ClassVar[int]
    stream: str
    started: str
    finished: str
    age_s: float
    bytes: int
    issuing: bool
    computes: bool
    def __init__(self, stream: _Optional[str] = ..., started: _Optional[str] = ..., finished: _Optional[str] = ..., age_s: _Optional[float] = ..., bytes: _Optional[int] = ..., issuing: bool = ..., computes: bool = ...) -> None: ...

class CollectiveWait(_message.Message):
    __slots__ = ("group", "purpose", "members", "bytes", "age_s", "number")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    group: str
    purpose: str
    members: _containers.RepeatedScalarFieldContainer[int]
    bytes: int
    age_s: float
    number: int
    def __init__(self, group: _Optional[str] = ..., purpose: _Optional[str] = ..., members: _Optional[_Iterable[int]] = ..., bytes: _Optional[int] = ..., age_s: _Optional[float] = ..., number: _Optional[int] = ...) -> None: ...

class HeldState(_message.Message):
    __slots__ = ("committed", "gradients", "built")
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    BUILT_FIELD_NUMBER: _ClassVar[int]
    committed: Commit
    gradients: bool
    built: bool
    def __init__(self, committed: _Optional[_Union[Commit, _Mapping]] = ..., gradients: bool = ..., built: bool = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("commit", "seconds", "compute_s", "eval_loss", "longest_op_s", "eval_metrics")
    class EvalMetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_S_FIELD_NUMBER: _ClassVar[int]
    EVAL_LOSS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_OP_S_FIELD_NUMBER: _ClassVar[int]
    EVAL_METRICS_FIELD_NUMBER: _ClassVar[int]
    commit: Commit
    seconds: float
    compute_s: float
    eval_loss: float
    longest_op_s: float
    eval_metrics: _containers.ScalarMap[str, float]
    def __init__(self, commit: _Optional[_Union[Commit, _Mapping]] = ..., seconds: _Optional[float] = ..., compute_s: _Optional[float] = ..., eval_loss: _Optional[float] = ..., longest_op_s: _Optional[float] = ..., eval_metrics: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("summary", "traceback", "origin", "refusal", "shapes_changed", "copies_differ", "is_transient", "unfetched", "replay_differs", "internal", "shortage", "corruption", "frames")
    class UnfetchedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    SHAPES_CHANGED_FIELD_NUMBER: _ClassVar[int]
    COPIES_DIFFER_FIELD_NUMBER: _ClassVar[int]
    IS_TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    UNFETCHED_FIELD_NUMBER: _ClassVar[int]
    REPLAY_DIFFERS_FIELD_NUMBER: _ClassVar[int]
    INTERNAL_FIELD_NUMBER: _ClassVar[int]
    SHORTAGE_FIELD_NUMBER: _ClassVar[int]
    CORRUPTION_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    summary: str
    traceback: str
    origin: str
    refusal: bool
    shapes_changed: bool
    copies_differ: bool
    is_transient: bool
    unfetched: _containers.ScalarMap[int, str]
    replay_differs: bool
    internal: bool
    shortage: _memory_pb2.Shortage
    corruption: _corruption_pb2.Corruption
    frames: _containers.RepeatedCompositeFieldContainer[_stack_pb2.StackFrame]
    def __init__(self, summary: _Optional[str] = ..., traceback: _Optional[str] = ..., origin: _Optional[str] = ..., refusal: bool = ..., shapes_changed: bool = ..., copies_differ: bool = ..., is_transient: bool = ..., unfetched: _Optional[_Mapping[int, str]] = ..., replay_differs: bool = ..., internal: bool = ..., shortage: _Optional[_Union[_memory_pb2.Shortage, _Mapping]] = ..., corruption: _Optional[_Union[_corruption_pb2.Corruption, _Mapping]] = ..., frames: _Optional[_Iterable[_Union[_stack_pb2.StackFrame, _Mapping]]] = ...) -> None: ...
