from stageward_proto import stack_pb2 as _stack_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ScriptReport(_message.Message):
    __slots__ = ("watched", "place", "has_left", "ended_s", "aborted", "stopping", "blocked_s", "timeout_s", "detailed", "ops", "groups", "may_act", "may_be_computing", "keeps_to_one_stream", "waiting_s", "working_s", "motionless_s", "stack", "in_schedule", "sure_phase", "journal", "makings", "unused")
    class GroupsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: CommGroup
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[CommGroup, _Mapping]] = ...) -> None: ...
    WATCHED_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    HAS_LEFT_FIELD_NUMBER: _ClassVar[int]
    ENDED_S_FIELD_NUMBER: _ClassVar[int]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_S_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    DETAILED_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    MAY_ACT_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_COMPUTING_FIELD_NUMBER: _ClassVar[int]
    KEEPS_TO_ONE_STREAM_FIELD_NUMBER: _ClassVar[int]
    WAITING_S_FIELD_NUMBER: _ClassVar[int]
    WORKING_S_FIELD_NUMBER: _ClassVar[int]
    MOTIONLESS_S_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    IN_SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    SURE_PHASE_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_FIELD_NUMBER: _ClassVar[int]
    MAKINGS_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    watched: bool
    place: Place
    has_left: bool
    ended_s: float
    aborted: bool
    stopping: bool
    blocked_s: float
    timeout_s: float
    detailed: bool
    ops: _containers.RepeatedCompositeFieldContainer[CommOp]
    groups: _containers.MessageMap[str, CommGroup]
    may_act: bool
    may_be_computing: bool
    keeps_to_one_stream: bool
    waiting_s: float
    working_s: float
    motionless_s: float
    stack: _stack_pb2.RankStack
    in_schedule: bool
    sure_phase: str
    journal: bytes
    makings: bytes
    unused: UnusedParameters
    def __init__(self, watched: bool = ..., place: _Optional[_Union[Place, _Mapping]] = ..., has_left: bool = ..., ended_s: _Optional[float] = ..., aborted: bool = ..., stopping: bool = ..., blocked_s: _Optional[float] = ..., timeout_s: _Optional[float] = ..., detailed: bool = ..., ops: _Optional[_Iterable[_Union[CommOp, _Mapping]]] = ..., groups: _Optional[_Mapping[str, CommGroup]] = ..., may_act: bool = ..., may_be_computing: bool = ..., keeps_to_one_stream: bool = ..., waiting_s: _Optional[float] = ..., working_s: _Optional[float] = ..., motionless_s: _Optional[float] = ..., stack: _Optional[_Union[_stack_pb2.RankStack, _Mapping]] = ..., in_schedule: bool = ..., sure_phase: _Optional[str] = ..., journal: _Optional[bytes] = ..., makings: _Optional[bytes] = ..., unused: _Optional[_Union[UnusedParameters, _Mapping]] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("file", "line")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ...) -> None: ...

class CommOp(_message.Message):
    __slots__ = ("kind", "state", "group", "name", "number", "peer", "tag", "shape", "bytes", "waited", "connecting", "on_gpu", "in_batch", "may_be_queued", "origin")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COLLECTIVE: _ClassVar[CommOp.Kind]
        SEND: _ClassVar[CommOp.Kind]
        RECEIVE: _ClassVar[CommOp.Kind]
    COLLECTIVE: CommOp.Kind
    SEND: CommOp.Kind
    RECEIVE: CommOp.Kind
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DONE: _ClassVar[CommOp.State]
        PENDING: _ClassVar[CommOp.State]
        QUEUED: _ClassVar[CommOp.State]
        HELD: _ClassVar[CommOp.State]
    DONE: CommOp.State
    PENDING: CommOp.State
    QUEUED: CommOp.State
    HELD: CommOp.State
    KIND_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    WAITED_FIELD_NUMBER: _ClassVar[int]
    CONNECTING_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    IN_BATCH_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_QUEUED_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    kind: CommOp.Kind
    state: CommOp.State
    group: str
    name: str
    number: int
    peer: int
    tag: int
    shape: str
    bytes: int
    waited: bool
    connecting: bool
    on_gpu: bool
    in_batch: bool
    may_be_queued: bool
    origin: Origin
    def __init__(self, kind: _Optional[_Union[CommOp.Kind, str]] = ..., state: _Optional[_Union[CommOp.State, str]] = ..., group: _Optional[str] = ..., name: _Optional[str] = ..., number: _Optional[int] = ..., peer: _Optional[int] = ..., tag: _Optional[int] = ..., shape: _Optional[str] = ..., bytes: _Optional[int] = ..., waited: bool = ..., connecting: bool = ..., on_gpu: bool = ..., in_batch: bool = ..., may_be_queued: bool = ..., origin: _Optional[_Union[Origin, _Mapping]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("group", "name", "purpose", "places", "module", "module_position", "unused")
    class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OWN: _ClassVar[Origin.Purpose]
        SETUP: _ClassVar[Origin.Purpose]
        DDP_BUFFERS: _ClassVar[Origin.Purpose]
        DDP_BUCKETS: _ClassVar[Origin.Purpose]
        DDP_GRADIENTS: _ClassVar[Origin.Purpose]
        JOIN: _ClassVar[Origin.Purpose]
        GATHER_PARAMETERS: _ClassVar[Origin.Purpose]
        SHARDED_GRADIENTS: _ClassVar[Origin.Purpose]
        GRADIENT_NORM: _ClassVar[Origin.Purpose]
        SHARDED_STEP: _ClassVar[Origin.Purpose]
        FULL_STATE: _ClassVar[Origin.Purpose]
        CHECKPOINT: _ClassVar[Origin.Purpose]
        DTENSOR: _ClassVar[Origin.Purpose]
        BATCH_NORM: _ClassVar[Origin.Purpose]
        SHARDED_FORWARD: _ClassVar[Origin.Purpose]
        DDP_FORWARD: _ClassVar[Origin.Purpose]
        BATCH: _ClassVar[Origin.Purpose]
    OWN: Origin.Purpose
    SETUP: Origin.Purpose
    DDP_BUFFERS: Origin.Purpose
    DDP_BUCKETS: Origin.Purpose
    DDP_GRADIENTS: Origin.Purpose
    JOIN: Origin.Purpose
    GATHER_PARAMETERS: Origin.Purpose
    SHARDED_GRADIENTS: Origin.Purpose
    GRADIENT_NORM: Origin.Purpose
    SHARDED_STEP: Origin.Purpose
    FULL_STATE: Origin.Purpose
    CHECKPOINT: Origin.Purpose
    DTENSOR: Origin.Purpose
    BATCH_NORM: Origin.Purpose
    SHARDED_FORWARD: Origin.Purpose
    DDP_FORWARD: Origin.Purpose
    BATCH: Origin.Purpose
    GROUP_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    MODULE_POSITION_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    group: str
    name: str
    purpose: Origin.Purpose
    places: _containers.RepeatedCompositeFieldContainer[Place]
    module: str
    module_position: int
    unused: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, group: _Optional[str] = ..., name: _Optional[str] = ..., purpose: _Optional[_Union[Origin.Purpose, str]] = ..., places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., module: _Optional[str] = ..., module_position: _Optional[int] = ..., unused: _Optional[_Iterable[str]] = ...) -> None: ...

class Journal(_message.Message):
    __slots__ = ("origins", "patterns", "run_patterns", "run_steps", "first_step", "is_from_start", "is_cut", "groups")
    class Pattern(_message.Message):
        __slots__ = ("origins",)
        ORIGINS_FIELD_NUMBER: _ClassVar[int]
        origins: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, origins: _Optional[_Iterable[int]] = ...) -> None: ...
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    RUN_PATTERNS_FIELD_NUMBER: _ClassVar[int]
    RUN_STEPS_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    IS_FROM_START_FIELD_NUMBER: _ClassVar[int]
    IS_CUT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    origins: _containers.RepeatedCompositeFieldContainer[Origin]
    patterns: _containers.RepeatedCompositeFieldContainer[Journal.Pattern]
    run_patterns: _containers.RepeatedScalarFieldContainer[int]
    run_steps: _containers.RepeatedScalarFieldContainer[int]
    first_step: int
    is_from_start: bool
    is_cut: bool
    groups: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, origins: _Optional[_Iterable[_Union[Origin, _Mapping]]] = ..., patterns: _Optional[_Iterable[_Union[Journal.Pattern, _Mapping]]] = ..., run_patterns: _Optional[_Iterable[int]] = ..., run_steps: _Optional[_Iterable[int]] = ..., first_step: _Optional[int] = ..., is_from_start: bool = ..., is_cut: bool = ..., groups: _Optional[_Iterable[str]] = ...) -> None: ...

class Makings(_message.Message):
    __slots__ = ("generation", "made")
    class Making(_message.Message):
        __slots__ = ("number", "members", "is_local", "place")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        MEMBERS_FIELD_NUMBER: _ClassVar[int]
        IS_LOCAL_FIELD_NUMBER: _ClassVar[int]
        PLACE_FIELD_NUMBER: _ClassVar[int]
        number: int
        members: _containers.RepeatedScalarFieldContainer[int]
        is_local: bool
        place: Place
        def __init__(self, number: _Optional[int] = ..., members: _Optional[_Iterable[int]] = ..., is_local: bool = ..., place: _Optional[_Union[Place, _Mapping]] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MADE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    made: _containers.RepeatedCompositeFieldContainer[Makings.Making]
    def __init__(self, generation: _Optional[int] = ..., made: _Optional[_Iterable[_Union[Makings.Making, _Mapping]]] = ...) -> None: ...

class UnusedParameters(_message.Message):
    __slots__ = ("step", "names", "count", "owners")
    STEP_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    OWNERS_FIELD_NUMBER: _ClassVar[int]
    step: int
    names: _containers.RepeatedScalarFieldContainer[str]
    count: int
    owners: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, step: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ..., count: _Optional[int] = ..., owners: _Optional[_Iterable[str]] = ...) -> None: ...

class CommGroup(_message.Message):
    __slots__ = ("title", "members", "is_unknown")
    TITLE_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    IS_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    title: str
    members: _containers.RepeatedScalarFieldContainer[int]
    is_unknown: bool
    def __init__(self, title: _Optional[str] = ..., members: _Optional[_Iterable[int]] = ..., is_unknown: bool = ...) -> None: ...
