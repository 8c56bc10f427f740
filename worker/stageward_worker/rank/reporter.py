"""Sends a rank's reports to its agent, from threads that training never waits for."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import REPORT_INTERVAL_S, AwakeClock
from stageward_proto.transport import MAX_HISTORY
from stageward_worker.rank.progress import Progress, stream_positions


class Reporter:
    def __init__(self, progress: Progress, send: Callable[[bytes], None]) -> None:
        self.progress = progress
        self.history: deque[pb.StepResult] = deque(maxlen=MAX_HISTORY)
        self._send = send
        self._clock = AwakeClock(gap_s=3.5 * REPORT_INTERVAL_S)
        self._since: dict[Hashable, tuple[Hashable, float]] = {}
        self._urgent = threading.Event()
        self._sampler = ThreadPoolExecutor(1, "sampler")
        self._sample: tuple[Hashable, Future[list[pb.Position]]] | None = None
        self._positions: tuple[Hashable, list[pb.Position]] = (None, [])
        threading.Thread(target=self._run, name="reporter", daemon=True).start()

    def hurry(self) -> None:
        self._urgent.set()

    def _run(self) -> None:
        while True:
            self._urgent.clear()
            self._send(self._report(self.progress).SerializeToString())
            self._urgent.wait(REPORT_INTERVAL_S)

    def _report(self, progress: Progress) -> pb.Report:
        order, current, meeting = progress.order, progress.round, progress.meeting
        report = pb.Report(
            attempt=order.attempt,
            kind=order.kind,
            phase=progress.phase,
            step=progress.step,
            round=current.number,
            evaluating=current.evaluating,
            meeting=meeting,
            joined=dict(progress.joined),
            link_error=progress.link_error,
            save_error=progress.save_error,
        )
        report.MergeFrom(progress.findings)
        while self.history:
            report.history.append(self.history.popleft())
        scope = order.attempt, order.kind, current.number
        if self._sample is None:
            self._sample = scope, self._sampler.submit(stream_positions, current)
        if wait([self._sample[1]], REPORT_INTERVAL_S).done:
            (sampled, future), self._sample = self._sample, None
            if not future.exception():  # A device in error; training meets it too, and reports it.
                self._positions = sampled, future.result()
        if self._positions[0] == scope:
            report.streams.extend(self._positions[1])

        meetings = sum(report.joined.values()), meeting is None
        report.phase_s = self._age("phase", (scope, report.phase, report.step, meetings))
        for position in report.streams:
            position.age_s = self._age((position.stream,), (scope, position.started, position.finished))
        if meeting:
            report.meeting.age_s = self._age("meeting", (scope, meetings))
        if saving_step := progress.saving_step:
            report.saving_s = self._age("saving", (order.attempt, saving_step))
        report.steady_s = self._clock.steady_s
        return report

    def _age(self, subject: Hashable, state: Hashable) -> float:
        """How long `subject` has been seen in `state`."""
        now = self._clock.now()
        if subject not in self._since or self._since[subject][0] != state:
            self._since[subject] = state, now
        return now - self._since[subject][1]
