"""Sees how a script ends, so that the rank's last report can say why and where."""

import re
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from types import FrameType, TracebackType
from typing import NamedTuple

from stageward_worker.script.watcher.frames import Frame, Stack, describe_frames, without_ours
from stageward_worker.script.watcher.private_torch import RUNS_MAIN_MODULE, patch_exit

_OF_A_LINK = re.compile(
    r"by peer|broken pipe|was likely closed|failed to recv|remote process exit|ncclRemoteError|timed out|wait timeout"
    r"|communicator was aborted|NCCL Async Error",
    re.IGNORECASE,
)
_OF_TORCH = re.compile(r"gloo|nccl|c10d|^Dist\w+Error", re.IGNORECASE)
_MOST_CHARACTERS = 20_000
_AFTER_ALL_OTHERS = -1000


class Uncaught(NamedTuple):
    """The exception that has ended the script's main thread."""

    failure: dict[str, object]
    stack: Stack
    link_error: str
    traceback: TracebackType | None


_ends_child: Uncaught | None = None
"""The exception because of which this process, a child of `multiprocessing`, is exiting."""


def uncaught() -> Uncaught | None:
    """Return the exception that has ended the main thread. Python keeps it, whatever hook has printed it."""
    if _ends_child:
        return _ends_child
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or threading.main_thread().is_alive():
        return None
    if error.__traceback__ and not _is_outermost(error.__traceback__.tb_frame):  # pytest leaves caught ones there too.
        return None
    return _described(error)


def follow_child(say_last_words: Callable[[], None]) -> None:
    """See the end of a child of `multiprocessing`. That catches any exception, and after a fork it skips `atexit`."""

    def exiting(exit: Callable[..., None]) -> Callable[..., None]:
        def note_and_exit(*code: object) -> None:
            if code not in ((), (0,), (None,)):
                _note_handled_error()
            exit(*code)

        return note_and_exit

    def at_end() -> None:
        _note_handled_error()
        may_go_on = any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread())
        if _ends_child or not may_go_on:
            say_last_words()

    patch_exit(exiting)
    import_module("multiprocessing.util").Finalize(None, at_end, exitpriority=_AFTER_ALL_OTHERS)


def _note_handled_error() -> None:
    global _ends_child
    error = sys.exception()
    if isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
        _ends_child = _described(error)


def _described(error: BaseException) -> Uncaught:
    innermost_first = reversed(list(traceback.walk_tb(error.__traceback__)))
    stack = without_ours(Frame(frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in innermost_first)
    kind = type(error).__name__
    failure: dict[str, object] = {
        "summary": _first_line(f"{kind}: {error}".strip()).removesuffix(":"),
        "traceback": "".join(traceback.format_exception(error))[-_MOST_CHARACTERS:],
        "frames": describe_frames(stack),
        "origin": f"{kind} {stack[0].file}:{stack[0].line}" if stack else kind,
        "is_transient": isinstance(error, OSError),
    }
    causes = [cause for cause in (error, error.__cause__, error.__context__) if cause]
    link_errors = [link_error(f"{type(cause).__name__}: {cause}") for cause in causes]
    return Uncaught(failure, stack, max(link_errors), error.__traceback__)  # Any text is greater than an empty one.


def _is_outermost(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_code.co_name in ("<module>", RUNS_MAIN_MODULE)


def link_error(text: str) -> str:
    """Return the first line of an error that says only that a peer is gone or late, and otherwise nothing."""
    return _first_line(text) if _OF_A_LINK.search(text) and _OF_TORCH.search(text) else ""


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:500]
