"""Finds the rank of a script that others wait for in step after step.

Nothing times a script's work. Instead each rank is looked at a few times a second, and is found to work or to wait.
"""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView

_STEPS, _WINDOWS = 2, 3
"""A window has at least this many steps. A straggler is slow in this many on end, so one long save is none."""
_LEAST_BUSY, _MOST_RATIO = 0.75, 0.6
_SIGMAS = 4.5
"""By how many standard errors of the sampling it has to stand out."""


class _Streak(NamedTuple):
    """The samples since a rank began to be slow in every window."""

    first_step: int
    began_at: float
    windows: int = 0
    samples: int = 0
    busy: float = 0
    others_busy: float = 0


class SampledStragglers:
    """Compares, window by window, how often each rank was found at work."""

    def __init__(self) -> None:
        self.current: set[int] = set()
        self._streaks: dict[int, _Streak] = {}
        self._opened = 0, 0, 0.0
        """The attempt, the step and the time at which the window began."""
        self._counts: list[tuple[int, int]] = []

    def update(self, job: JobView, now: float) -> Iterator[Incident]:
        first = job.ranks[0]
        step, (attempt, first_step, began_at) = first.report.result.commit.step, self._opened
        is_new = attempt != first.report.attempt
        if not step or not (is_new or (step - first_step >= _STEPS and now - began_at >= deadlines.STRAGGLER_S)):
            return
        counts = [(view.report.script.samples, view.report.script.waiting_samples) for view in job.ranks]
        before, self._counts, self._opened = self._counts, counts, (first.report.attempt, step, now)
        if is_new:
            self._streaks.clear()
            return
        windows = [(new[0] - old[0], new[1] - old[1]) for new, old in zip(counts, before, strict=True)]
        if len(windows) < 2 or min(samples for samples, _ in windows) <= 0:
            return
        shares = [1 - waiting / samples for samples, waiting in windows]
        usual = statistics.median_low(shares)
        for view, share, (samples, _) in zip(job.ranks, shares, windows, strict=True):
            if share < _LEAST_BUSY or usual > _MOST_RATIO * share:
                self._streaks.pop(view.rank, None)
                self.current.discard(view.rank)
                continue
            old = self._streaks.get(view.rank, _Streak(first_step, began_at))
            sums = old.windows + 1, old.samples + samples, old.busy + share * samples, old.others_busy + usual * samples
            streak = self._streaks[view.rank] = _Streak(old.first_step, old.began_at, *sums)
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
