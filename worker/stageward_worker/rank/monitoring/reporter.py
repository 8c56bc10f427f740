"""Sends a rank's reports to its agent, from a thread that training never waits for, and that reads only memory."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_proto.transport import MAX_HISTORY
from stageward_worker.rank.monitoring.progress import Progress, stream_positions
from stageward_worker.rank.monitoring.storage_problems import StorageProblems

_LONG_WAIT_S = 0.15


class Reporter:
    """Turns the current `Progress` into a report at each interval, and adds how long things have stood unchanged."""

    def __init__(self, progress: Progress, send: Callable[[bytes], None], interval_s: float) -> None:
        self.progress = progress
        self.history: deque[pb.StepResult] = deque(maxlen=MAX_HISTORY)
        self._send, self._interval_s = send, interval_s
        self.timeline_json = ""
        self.storage_problems = StorageProblems()
        self.told_to_stop = False
        self._changes = 0
        self._bytes_moved_at: float | None = None
        self._clock = AwakeClock(gap_s=interval_s + 0.25)
        self._since: dict[Hashable, tuple[Hashable, float]] = {}
        self._urgent = threading.Event()
        threading.Thread(target=self._run, name="reporter", daemon=True).start()

    def hurry(self) -> None:
        """Have the next report sent now, without waiting for the interval."""
        self._urgent.set()

    def _run(self) -> None:
        while True:
            self._urgent.clear()
            self._send(self._report(self.progress).SerializeToString())
            self._urgent.wait(self._interval_s)

    def _report(self, progress: Progress) -> pb.Report:
        current, log = progress.round, progress.collectives
        scope = progress.attempt, progress.kind, current.number
        report = log.sample()
        # Leave the streams out until the prelude is over. Otherwise a receive that was posted early would make a GPU
        # that is still busy with the update look as if it waited.
        if current.prelude is None or current.prelude.query()[1] or report.HasField("waiting_in"):
            report.streams.extend(stream_positions(current))
        report.MergeFrom(
            pb.Report(
                attempt=progress.attempt,
                kind=progress.kind,
                phase=progress.phase,
                step=progress.step,
                round=current.number,
                evaluating=current.evaluating,
                link_error=progress.link_error,
                storage_problems=self.storage_problems.for_report(),
                told_to_stop=self.told_to_stop,
            )
        )
        report.MergeFrom(progress.results)
        for group, count in dict(progress.joined).items():
            report.joined[group] = max(count, report.joined[group])
        if wait := progress.waiting_in:
            report.waiting_in.CopyFrom(wait)
        report.timeline_json, self.timeline_json = self.timeline_json, ""
        while self.history:
            report.history.append(self.history.popleft())

        advances = 0
        if work := progress.long_work:
            report.phase, report.share_done, advances = work

        collectives = (
            sum(report.joined.values()),
            report.waiting_in.group,
            report.waiting_in.purpose,
            report.collective_running,
        )
        report.phase_s = self._age("phase", (scope, report.phase, report.step, collectives, advances))
        for position in report.streams:
            position.age_s = self._age((position.stream,), (scope, position.started, position.finished))
        if report.HasField("waiting_in"):
            report.waiting_in.age_s = report.phase_s
        if saving_step := progress.saving_step:
            report.saving_s = self._age("saving", (progress.attempt, saving_step))
        self._look_at_traffic(report, progress)
        report.steady_s, report.changes = self._clock.steady_s, self._changes
        return report

    def _look_at_traffic(self, report: pb.Report, progress: Progress) -> None:
        """Bytes matter only while a transfer or a collective lasts, so a job that runs well pays nothing for this."""
        waits = (at.age_s for at in report.streams if at.started != at.finished and not at.computes)
        if max(waits, default=0) < _LONG_WAIT_S and report.waiting_in.age_s < _LONG_WAIT_S:
            progress.traffic.forget()
        elif progress.traffic.has_moved():
            self._bytes_moved_at = self._clock.now()
            self._changes += 1
        report.resending = progress.traffic.is_resending
        if self._bytes_moved_at is not None:
            report.quiet_s = self._clock.now() - self._bytes_moved_at

    def _age(self, subject: Hashable, state: Hashable) -> float:
        """Return for how long `subject` has been seen in `state`."""
        now = self._clock.now()
        if subject not in self._since or self._since[subject][0] != state:
            self._since[subject] = state, now
            self._changes += 1
        return now - self._since[subject][1]
