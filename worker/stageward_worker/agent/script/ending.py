"""Ends a script's rank with signals, as torchrun does, but lets it finish a save first."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from stageward_worker.agent.processes.rank_process import Process, is_suspended
from stageward_worker.agent.script.saves import EndingRank, SaveWatch

_RESTART_GRACE_S = 3.0
"""The time from SIGTERM to SIGKILL when the job restarts or fails. A rank that waits for others cannot even use it."""


class RankEnding:
    """Sends the signals that end one rank which has a process. `shutdown_s` limits the time that it gets."""

    def __init__(self, process: Process, shutdown_s: float) -> None:
        self._process = process
        self._shutdown_s = shutdown_s
        self._save_watch: SaveWatch | None = None

    @property
    def has_begun(self) -> bool:
        """Whether `end_after_saving` has been called."""
        return self._save_watch is not None

    @property
    def is_saving(self) -> bool:
        return self._save_watch is not None and self._save_watch.is_saving

    def stop(self, signal_number: int) -> None:
        """Pass a signal on, and kill the rank if it has not ended in time."""
        self._ask_to_end(signal_number)
        asyncio.get_running_loop().call_later(self._shutdown_s, self._send, signal.SIGKILL)

    def end_after_saving(self, look: Callable[[], EndingRank | None], tasks: asyncio.TaskGroup) -> None:
        """End the rank because its job restarts or has failed. `look` is as for a `SaveWatch`."""
        self._save_watch = SaveWatch(look, self._shutdown_s, self._process.log)
        tasks.create_task(self._terminate_then_kill(self._save_watch))

    def look_again(self) -> None:
        """Check at once whether the rank still saves, since its watcher has just reported."""
        if self._save_watch:
            self._save_watch.news.set()

    async def _terminate_then_kill(self, save_watch: SaveWatch) -> None:
        await save_watch.until_saved()
        self._ask_to_end(signal.SIGTERM)
        await asyncio.sleep(_RESTART_GRACE_S)
        await save_watch.until_saved()  # It may have begun to save on SIGTERM.
        self._send(signal.SIGKILL)

    def _ask_to_end(self, signal_number: int) -> None:
        """Send the signal, or SIGKILL to a suspended process, which could not handle any other."""
        self._send(signal.SIGKILL if is_suspended(self._process.pid) else signal_number)

    def _send(self, signal_number: int) -> None:
        """Signal the rank's whole process group, as torchrun does."""
        if not self._process.is_alive():
            return
        try:
            os.killpg(self._process.pid, signal_number)
        except ProcessLookupError:  # It has only just been forked, and has no group of its own yet.
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)
