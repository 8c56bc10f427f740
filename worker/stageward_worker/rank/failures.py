"""Turns the exception that has ended an order into what the rank reports of it."""

import traceback

from stageward.errors import BadInput
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.replays import ReplayDiffers
from stageward_worker.rank.monitoring.shortages import shortage_of
from stageward_worker.rank.pipeline.blame import is_internal
from stageward_worker.rank.speed.trusted_shapes import ShapesChanged
from stageward_worker.rank.state.copies import CopiesDiffer
from stageward_worker.rank.training.going_back import StateInDoubt
from stageward_worker.snapshots.copies import FetchFailed

_MAX_SUMMARY_CHARS = 1000
_MAX_TRACEBACK_CHARS = 20_000
_MAX_FRAMES = 100
_MAX_SOURCE_CHARS = 200


def _printable(text: str) -> str:
    """Escape what UTF-8 cannot encode, such as a lone surrogate from a file's name. Protobuf would refuse it."""
    return text.encode(errors="backslashreplace").decode()


def failure_of(error: Exception) -> pb.Failure:
    message = _printable(str(error))
    shortage = shortage_of(error)
    if isinstance(error, BadInput) and shortage is None:
        return pb.Failure(summary=message, refusal=True)
    if isinstance(error, ShapesChanged):
        return pb.Failure(summary=message, shapes_changed=True)
    if isinstance(error, FetchFailed):
        return pb.Failure(summary=message, unfetched={error.rank: error.address})
    if isinstance(error, StateInDoubt):
        return pb.Failure(summary=message, corruption=error.corruption)
    if isinstance(error, CopiesDiffer):
        return pb.Failure(summary=message, copies_differ=True)
    if isinstance(error, ReplayDiffers):
        return pb.Failure(summary=message, replay_differs=True)
    frames = traceback.extract_tb(error.__traceback__)
    raised_at = frames[-1]
    error_type = type(error).__name__
    full_traceback = _printable("".join(traceback.format_exception(error)))
    return pb.Failure(
        summary=f"{error_type}: {message}"[:_MAX_SUMMARY_CHARS],
        traceback=full_traceback[-_MAX_TRACEBACK_CHARS:],
        frames=map(_as_message, frames[-_MAX_FRAMES:]),
        origin=_printable(f"{error_type} {raised_at.filename}:{raised_at.lineno}"),
        is_transient=isinstance(error, OSError),
        internal=shortage is None and is_internal(error),
        shortage=shortage,
    )


def _as_message(frame: traceback.FrameSummary) -> pb.StackFrame:
    """The agent adds whose code it is."""
    source = _printable(frame.line or "")[:_MAX_SOURCE_CHARS]
    return pb.StackFrame(file=_printable(frame.filename), line=frame.lineno, function=frame.name, source=source)
