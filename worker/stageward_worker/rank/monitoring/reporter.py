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
        self._send = send
        self._interval_s = interval_s
        self.timeline_json = ""
        self.storage_problems = StorageProblems()
        self.told_to_stop = False
        self._changes = 0
        """How often anything has been seen to move on."""
        self._bytes_moved_at: float | None = None
        self._clock = AwakeClock(gap_s=interval_s + 0.25)
        self._states: dict[Hashable, tuple[Hashable, float]] = {}
        """The state of each subject of `_age_s`, and when it was first seen."""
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
        current = progress.round
        log = progress.collectives
        report = log.sample()
        # Leave the streams out until the prelude is over. Otherwise a receive that was posted early would make a GPU
        # that is still busy with the update look as if it waited.
        if current.is_past_prelude() or report.HasField("waiting_in"):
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
        wait = progress.waiting_in
        if wait:
            report.waiting_in.CopyFrom(wait)
        # Training may set a new timeline at any moment, so nothing may come between reading and clearing it.
        timeline_json = self.timeline_json
        self.timeline_json = ""
        report.timeline_json = timeline_json
        while self.history:
            report.history.append(self.history.popleft())

        advances = 0
        long_work = progress.long_work
        if long_work:
            report.phase = long_work.phase
            report.share_done = long_work.share_done
            advances = long_work.advances

        self._add_ages(report, advances, progress.saving_step)
        self._add_traffic(report, progress)
        report.steady_s = self._clock.steady_s
        report.changes = self._changes
        return report

    def _add_ages(self, report: pb.Report, advances: int, saving_step: int) -> None:
        """Say for how long the phase, each stream and a checkpoint's writing have stood where they are."""
        scope = report.attempt, report.kind, report.round
        collectives = (
            sum(report.joined.values()),
            report.waiting_in.group,
            report.waiting_in.purpose,
            report.collective_running,
        )
        # A link's error starts the count again. However long the rank has waited, its peer may only now be dying.
        state = scope, report.phase, report.step, collectives, advances, report.link_error
        report.phase_s = self._age_s("phase", state)
        for position in report.streams:
            position.age_s = self._age_s(("stream", position.stream), (scope, position.started, position.finished))
        if report.HasField("waiting_in"):
            report.waiting_in.age_s = report.phase_s
        if saving_step:
            report.saving_s = self._age_s("saving", (report.attempt, saving_step))

    def _add_traffic(self, report: pb.Report, progress: Progress) -> None:
        """Say for how long no byte has moved. Only a long wait reads the counters, so a healthy job pays nothing."""
        waits_s = [report.waiting_in.age_s]
        for position in report.streams:
            if position.started != position.finished and not position.computes:
                waits_s.append(position.age_s)
        if max(waits_s) < _LONG_WAIT_S:
            progress.traffic.forget()
        elif progress.traffic.has_moved():
            self._bytes_moved_at = self._clock.now()
            self._changes += 1
        report.resending = progress.traffic.is_resending
        if self._bytes_moved_at is not None:
            report.quiet_s = self._clock.now() - self._bytes_moved_at

    def _age_s(self, subject: Hashable, state: Hashable) -> float:
        """Return for how long `subject` has been seen in `state`."""
        now = self._clock.now()
        if subject in self._states:
            last_state, since = self._states[subject]
            if last_state == state:
                return now - since
        self._states[subject] = state, now
        self._changes += 1
        return 0.0
