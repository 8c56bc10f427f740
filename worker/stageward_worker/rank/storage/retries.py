"""Tries reads and writes again, for storage that is full or away for a while."""

import time
from collections.abc import Callable
from typing import TypeVar

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.storage_problems import StorageProblems, root_cause

T = TypeVar("T")

_READ_PAUSES_S = 0.5, 1, 2, 4
_WRITE_PAUSE_S = 1.0


def read_patiently(read: Callable[[], T]) -> T:
    """Return what `read` returns. If it raises `OSError`, try it again a few times, after growing pauses."""
    for pause_s in _READ_PAUSES_S:
        try:
            return read()
        except OSError:
            time.sleep(pause_s)
    return read()


class WriteFailed(OSError):
    """Some rank could not write. Every rank raises this at the same point."""


def write_together(hosts: HostGroup, purpose: str, write: Callable[[], object]) -> None:
    """Have each rank call `write`, and return once all have succeeded."""
    failure = ""
    try:
        write()
    except (Exception, CheckpointException) as error:
        cause = root_cause(error)
        if not isinstance(cause, OSError | SafetensorError):
            raise
        failure = str(cause)
    for failure_of_rank in hosts.gather_json(purpose, failure):
        if failure_of_rank:
            raise WriteFailed(failure_of_rank)


def keep_writing(
    hosts: HostGroup,
    problems: StorageProblems,
    kind: "pb.StorageProblem.Kind",
    what: str,
    write: Callable[[], None],
    patience_s: float,
) -> bool:
    """Repeat `write` on all ranks while it raises `WriteFailed`, for up to `patience_s`. Return whether it worked."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            write()
        except WriteFailed as failure:
            if hosts.rank == 0:
                problems.note(kind, f"{what} could not be written: {failure}")
        else:
            problems.clear(kind)
            return True
        is_overdue = time.monotonic() > deadline
        if any(hosts.gather_json("waiting for storage", is_overdue)):  # All ranks have to give up together.
            return False
        time.sleep(_WRITE_PAUSE_S)
