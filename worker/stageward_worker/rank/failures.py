"""Turns the exception that has ended an order into what the rank reports of it."""

import traceback

from stageward.errors import BadInput
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.replays import ReplayDiffers
from stageward_worker.rank.pipeline.blame import is_internal
from stageward_worker.rank.speed.trusted_shapes import ShapesChanged
from stageward_worker.rank.state.copies import CopiesDiffer
from stageward_worker.snapshots.copies import FetchFailed

_MAX_TEXT = 20_000


def failure_of(error: Exception) -> pb.Failure:
    def printable(text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    if isinstance(error, BadInput):
        return pb.Failure(summary=printable(str(error)), refusal=True)
    if isinstance(error, ShapesChanged):
        return pb.Failure(summary=printable(str(error)), shapes_changed=True)
    if isinstance(error, FetchFailed):
        return pb.Failure(summary=printable(str(error)), unfetched={error.rank: error.address})
    if isinstance(error, CopiesDiffer):
        return pb.Failure(summary=printable(str(error)), copies_differ=True)
    if isinstance(error, ReplayDiffers):
        return pb.Failure(summary=printable(str(error)), replay_differs=True)
    raised_at = traceback.extract_tb(error.__traceback__)[-1]
    return pb.Failure(
        summary=printable(f"{type(error).__name__}: {error}")[:1000],
        traceback=printable("".join(traceback.format_exception(error)))[-_MAX_TEXT:],
        origin=printable(f"{type(error).__name__} {raised_at.filename}:{raised_at.lineno}"),
        may_pass=isinstance(error, OSError),
        internal=is_internal(error),
    )
