"""Lets a script's rank that has to end finish its save, since a restart or its user would resume from that."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from stageward_proto.timing import wait_at_most
from stageward_worker.interprocess.entry_points import STEP_MARKER_SUFFIX

_LOOK_EVERY_S = 0.1
_ANSWER_S = 1.5
"""How long the watcher has to say whether the rank saves. It cannot answer while the rank holds the GIL."""
_PAUSE_S = 1.0
"""A save may pause for this long, as between two files, and still count as under way."""
_NOTICE_S = 0.3
"""The watcher may notice a step this much later."""
_WRITTEN_S = 5.0
"""A file that has not changed for this long is no longer being written."""
_STANDARD_STREAMS = 3


class EndingRank(NamedTuple):
    """One look at a rank that has to end."""

    pid: int
    is_saving: bool | None
    """What its stacks show, or None while its watcher has yet to say."""
    step: int
    still_s: float
    """The time since it last communicated or stepped."""


class SaveWatch:
    """Follows one rank for at most `limit_s`. `look` returns None if the rank is in no state to finish anything."""

    def __init__(self, look: Callable[[], EndingRank | None], limit_s: float, log: Callable[[str], None]) -> None:
        self._look = look
        self._limit_s = limit_s
        self._log = log
        self._began_at = time.monotonic()
        self._saving_at: float | None = None
        self._first_step: int | None = None
        self.news = asyncio.Event()
        """Set to make it look now."""

    @property
    def is_saving(self) -> bool:
        return self._saving_at is not None and time.monotonic() - self._saving_at < _PAUSE_S

    async def until_saved(self) -> None:
        while True:
            waited_s = time.monotonic() - self._began_at
            rank = self._look() if waited_s < self._limit_s else None
            if rank is None:
                return
            if rank.is_saving or self._is_writing(rank):
                if self._saving_at is None:
                    self._log(f"Stageward: this rank has to end, and has {self._limit_s:g} s to finish its save.")
                self._saving_at = time.monotonic()
            may_still_answer = rank.is_saving is None and waited_s < _ANSWER_S
            if not (self.is_saving or may_still_answer):
                return
            self.news.clear()
            await wait_at_most(self.news, _LOOK_EVERY_S)

    def _is_writing(self, rank: EndingRank) -> bool:
        """Whether it has changed an open file since it last stepped. If it steps on, such a file is only its log."""
        if self._first_step is None:
            self._first_step = rank.step
        if rank.step != self._first_step:
            return False
        return _since_last_write_s(rank.pid) < min(rank.still_s + _NOTICE_S, _WRITTEN_S)


def _since_last_write_s(pid: int) -> float:
    """The time since any file changed that the process has open for writing, and does not append to."""
    changed_at = 0.0
    with suppress(psutil.Error):
        for file in psutil.Process(pid).open_files():
            if file.mode in ("w", "r+") and file.fd >= _STANDARD_STREAMS and not file.path.endswith(STEP_MARKER_SUFFIX):
                with suppress(OSError):
                    changed_at = max(changed_at, os.stat(file.path).st_mtime)
    return time.time() - changed_at
