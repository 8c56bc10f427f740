"""Tells when a script's rank has been aborted for the time-out of its process group.

`ProcessGroupNCCL2` ends the op at its time-out, lets the rank run on, and some seconds later aborts it with no last
words. By then the rank's reports are no longer about the op.
"""

import signal

from stageward_worker.agent.script.report import WatcherFacts

_SEEN_SHARE = 0.8
"""The watcher sees a wait begin a little later than torch does."""
_ABORTING_S = 90.0
"""The abort comes within this time of the wait."""


class OverdueWait:
    """A rank's last report of a wait on its GPU that had all but reached its time-out."""

    def __init__(self) -> None:
        self._facts: WatcherFacts | None = None
        self._heard_at = 0.0

    def hear(self, facts: WatcherFacts, now: float) -> None:
        script = facts.report.script
        is_near_time_out = 0 < _SEEN_SHARE * script.timeout_s < script.waiting_s
        if is_near_time_out and any(op.waited and op.on_gpu for op in script.ops):
            self._facts = facts
            self._heard_at = now

    def cause_of(self, exit_code: int, now: float) -> WatcherFacts | None:
        """Return the report of that wait, if it is what the rank has died of."""
        has_died_of_it = exit_code == -signal.SIGABRT and now - self._heard_at < _ABORTING_S
        return self._facts if has_died_of_it else None
