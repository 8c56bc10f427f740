from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankStack(_message.Message):
    __slots__ = ("threads", "note", "inner_rank")
    THREADS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    INNER_RANK_FIELD_NUMBER: _ClassVar[int]
    threads: _containers.RepeatedCompositeFieldContainer[ThreadStack]
    note: str
    inner_rank: int
    def __init__(self, threads: _Optional[_Iterable[_Union[ThreadStack, _Mapping]]] = ..., note: _Optional[str] = ..., inner_rank: _Optional[int] = ...) -> None: ...

class ThreadStack(_message.Message):
    __slots__ = ("name", "frames", "is_stalled")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    IS_STALLED_FIELD_NUMBER: _ClassVar[int]
    name: str
    frames: _containers.RepeatedCompositeFieldContainer[StackFrame]
    is_stalled: bool
    def __init__(self, name: _Optional[str] = ..., frames: _Optional[_Iterable[_Union[StackFrame, _Mapping]]] = ..., is_stalled: bool = ...) -> None: ...

class StackFrame(_message.Message):
    __slots__ = ("file", "line", "function", "source", "is_users")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    IS_USERS_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    source: str
    is_users: bool
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., source: _Optional[str] = ..., is_users: bool = ...) -> None: ...
