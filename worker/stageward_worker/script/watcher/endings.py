"""Sees how a script ends, so that the rank's last report can say why and where."""

import atexit
import ctypes
import re
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from stageward_worker.script.watcher.frames import Frame, Stack, without_ours

_SET_TERMINATE = "_ZSt13set_terminatePFvvE"
_Handler = ctypes.CFUNCTYPE(None)
_OF_A_LINK = re.compile(
    r"by peer|broken pipe|was likely closed|failed to recv|remote process exit|ncclRemoteError|timed out|wait timeout"
    r"|communicator was aborted|NCCL Async Error",
    re.IGNORECASE,
)
_OF_TORCH = re.compile(r"gloo|nccl|c10d|^Dist\w+Error", re.IGNORECASE)
_MOST_CHARACTERS = 20_000


class Uncaught(NamedTuple):
    """The exception that has ended the script's main thread."""

    failure: dict[str, str]
    stack: Stack
    link_error: str


def uncaught() -> Uncaught | None:
    """Python keeps it in `sys.last_value`, whatever hook has printed it."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, BaseException) or threading.main_thread().is_alive():
        return None
    if error.__traceback__ and not _is_outermost(error.__traceback__.tb_frame):  # pytest leaves caught ones there too.
        return None
    passed = reversed(list(traceback.walk_tb(error.__traceback__)))
    stack = without_ours(Frame(each.f_code.co_filename, each.f_code.co_name, line) for each, line in passed)
    kind = type(error).__name__
    failure = {
        "summary": f"{kind}: {error}".strip().partition("\n")[0][:500].removesuffix(":"),
        "traceback": "".join(traceback.format_exception(error))[-_MOST_CHARACTERS:],
        "origin": " ".join([kind, *(f"{frame.file}:{frame.line}" for frame in stack[:1])]),
    }
    causes = [error, error.__cause__, error.__context__]
    return Uncaught(failure, stack, max(link_error(f"{type(each).__name__}: {each}") for each in causes if each))


def _is_outermost(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main")


def link_error(text: str) -> str:
    """Return the first line of an error that says only that a peer is gone or late, and otherwise nothing."""
    return text.partition("\n")[0][:500] if _OF_A_LINK.search(text) and _OF_TORCH.search(text) else ""


def before_abort(last_words: Callable[[], None]) -> None:
    """Have `last_words` called before C++ aborts the process for an exception that no thread has caught."""
    set_terminate = getattr(ctypes.CDLL("libstdc++.so.6"), _SET_TERMINATE)
    set_terminate.restype, set_terminate.argtypes = _Handler, [_Handler]

    def terminate() -> None:
        try:
            last_words()
        finally:
            earlier()

    handler = _Handler(terminate)
    earlier: Any = set_terminate(handler)
    atexit.register(lambda kept: set_terminate(earlier), handler)  # Python code cannot run any later.
