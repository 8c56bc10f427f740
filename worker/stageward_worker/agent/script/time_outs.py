"""Tells when a script's rank has been aborted for the time-out of its process group.

`ProcessGroupNCCL2` ends the op at its time-out, lets the rank run on, and some seconds later aborts it with no last
words. By then the rank's reports are no longer about the op.
"""

import signal

from stageward_proto import control_pb2 as pb

_SEEN_SHARE = 0.8
"""The watcher sees a wait begin a little later than torch does."""
_ABORTING_S = 90.0


class OverdueWait:
    """A rank's last report of a wait on its GPU that had all but reached its time-out."""

    def __init__(self) -> None:
        self._report: pb.Report | None = None
        self._heard_at = 0.0

    def hear(self, report: pb.Report, now: float) -> None:
        script = report.script
        if 0 < _SEEN_SHARE * script.timeout_s < script.waiting_s and any(op.waited and op.on_gpu for op in script.ops):
            self._report = pb.Report()
            self._report.CopyFrom(report)
            self._report.script.aborted = True
            self._heard_at = now

    def last_words(self, exit_code: int, now: float) -> pb.Report | None:
        """Return what the rank would have said, if that wait is what it has died of."""
        is_its_end = exit_code == -signal.SIGABRT and now - self._heard_at < _ABORTING_S
        return self._report if is_its_end else None
