"""Finds the rank of a script that others wait for in step after step.

Nothing times a script's work. Instead each rank is looked at a few times a second, and is found to work or to wait.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView

_STEPS = 2
"""A window has at least this many steps."""
_WINDOWS = 3
"""A straggler is slow in this many windows on end, so that one long save makes none."""
_LEAST_BUSY = 0.75
"""The share of its samples in which a straggler is found at work."""
_MOST_RATIO = 0.6
"""The most that the usual rank's share may be of the straggler's."""
_SIGMAS = 4.5
"""By how many standard errors of the sampling it has to stand out."""


@dataclass
class _Streak:
    """The samples since a rank began to be slow in every window."""

    first_step: int
    began_at: float
    windows: int = 0
    samples: int = 0
    busy: float = 0
    others_busy: float = 0


class _WindowStart(NamedTuple):
    """Where the job was when a window of samples began."""

    attempt: int = 0
    step: int = 0
    at: float = 0.0


class _Samples(NamedTuple):
    """How often a rank has been looked at, and how often it was then waiting."""

    total: int
    waiting: int


class SampledStragglers:
    """Compares, window by window, how often each rank was found at work."""

    def __init__(self) -> None:
        self.current: set[int] = set()
        self._streaks: dict[int, _Streak] = {}
        self._start = _WindowStart()
        self._samples_at_start: list[_Samples] = []

    def update(self, job: JobView, now: float) -> Iterator[Incident]:
        report = job.ranks[0].report
        step = report.result.commit.step
        start = self._start
        is_new_attempt = start.attempt != report.attempt
        is_window_over = step - start.step >= _STEPS and now - start.at >= deadlines.STRAGGLER_S
        if not step or not (is_new_attempt or is_window_over):
            return
        before = self._samples_at_start
        after = [_Samples(view.report.script.samples, view.report.script.waiting_samples) for view in job.ranks]
        self._samples_at_start = after
        self._start = _WindowStart(report.attempt, step, now)
        if is_new_attempt:
            self._streaks.clear()
            return

        window = [
            _Samples(new.total - old.total, new.waiting - old.waiting) for new, old in zip(after, before, strict=True)
        ]
        if len(window) < 2 or min(samples.total for samples in window) <= 0:
            return
        busy_shares = [1 - samples.waiting / samples.total for samples in window]
        usual_share = statistics.median_low(busy_shares)
        for view, share, samples in zip(job.ranks, busy_shares, window, strict=True):
            if share < _LEAST_BUSY or usual_share > _MOST_RATIO * share:
                self._streaks.pop(view.rank, None)
                self.current.discard(view.rank)
                continue
            streak = self._streaks.setdefault(view.rank, _Streak(start.step, start.at))
            streak.windows += 1
            streak.samples += samples.total
            streak.busy += share * samples.total
            streak.others_busy += usual_share * samples.total
            is_sure = streak.busy - streak.others_busy > _SIGMAS * math.sqrt(streak.samples / 2)
            if streak.windows >= _WINDOWS and is_sure and view.rank not in self.current:
                self.current.add(view.rank)
                yield _incident(view, streak, step, now)


def _incident(view: RankView, streak: _Streak, step: int, now: float) -> Incident:
    return Incident(
        kind="straggler",
        rank=view.rank,
        node=view.node,
        ranks=[view.rank],
        finding=f"Straggler since step {streak.first_step}: {who(view)} works {streak.busy / streak.samples:.0%} of "
        f"the time and the others {streak.others_busy / streak.samples:.0%}, as they wait for it.",
        outcome="Nothing was done. Look at whether it has more to do, and at what else runs on that node.",
        step=step,
        stalled_s=now - streak.began_at,
    )
