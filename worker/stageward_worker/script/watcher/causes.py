"""The fields of a detailed report from which the coordinator explains a hang in the model's terms."""

import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

from stageward_worker.script.watcher import endings
from stageward_worker.script.watcher.calls import Calls
from stageward_worker.script.watcher.frames import Stack, in_torch
from stageward_worker.script.watcher.ops import CommOp
from stageward_worker.script.watcher.origins import OpOrigin
from stageward_worker.script.watcher.purposes import OpPurpose

_WAITING_IN_CPP = (
    OpPurpose.DDP_BUCKETS,
    OpPurpose.DTENSOR,
    OpPurpose.FULL_STATE,
    OpPurpose.CHECKPOINT,
    OpPurpose.GRADIENT_NORM,
)
"""These may use the collectives of DDP's reducer or of DTensor, which no wrapper sees."""


def origin_of(calls: Calls, op: CommOp, *, is_awaited: bool) -> OpOrigin | None:
    """Return the origin of a collective. For one of C++ code, that follows from where the rank waits for it."""
    if op.is_transfer or not op.number:
        return None
    frameworks = calls.frameworks
    origin = frameworks.journal.origin_at(op.group, op.issued_ns)
    if origin:
        return origin
    if is_awaited and not calls.inside:
        origin = frameworks.origins.find(op.group, op.name, _main_frame(), is_own_thread=False)
        is_behind_gradients = origin.purpose is OpPurpose.DDP_BUCKETS and op.name == "all_reduce"
        if origin.purpose is not OpPurpose.OWN and not is_behind_gradients:
            return origin
    if op.name == "all_reduce" and frameworks.ddp_models.reduces_in(op.group):
        return OpOrigin(op.group, op.name, OpPurpose.DDP_GRADIENTS)
    return None


def cause_fields(calls: Calls, awaited: Sequence[CommOp], stacks: Sequence[Stack]) -> dict[str, Any]:
    frameworks = calls.frameworks
    journal = frameworks.journal
    groups = calls.groups
    frameworks.note_backwards()
    is_in_backward = any(in_torch(frame.file).startswith("autograd/") for stack in stacks for frame in stack)
    return {
        "journal": journal.encoded(groups.whole_key, list(groups.known), _unjournaled_wait(calls, awaited)),
        "unused": None if is_in_backward else frameworks.ddp_models.unused_as_json(journal.steps.resumed_after + 1),
        "makings": groups.makings.encoded(),
    }


def _unjournaled_wait(calls: Calls, awaited: Sequence[CommOp]) -> tuple[OpOrigin, int] | None:
    journal = calls.frameworks.journal
    for op in awaited:
        origin = origin_of(calls, op, is_awaited=True)
        if origin and origin.purpose in _WAITING_IN_CPP and not journal.origin_at(op.group, op.issued_ns):
            return origin, journal.step_of(_main_frame())
    return None


def _main_frame() -> FrameType | None:
    """Return the main thread's innermost frame, or the one in which its uncaught exception was raised."""
    error = endings.uncaught()
    if error:
        frames_of_error = [frame for frame, _ in traceback.walk_tb(error.traceback)]
        return frames_of_error[-1] if frames_of_error else None
    frames = sys._current_frames()
    frame = frames.get(threading.main_thread().ident or 0)
    frames.clear()  # It has this very frame, and the cycle would keep the script's tensors alive.
    return frame
