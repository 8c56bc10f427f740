"""Finds ranks that stay much slower than their costs predict, while the others do not."""

import statistics
from collections.abc import Callable, Iterator
from operator import sub, truediv
from typing import NamedTuple, Protocol

from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.job_view import JobView

_FACTOR = 2.0
_LEAST_EXCESS_S = 0.03
_STEPS = 5


class StragglerSearch(Protocol):
    """Keeps track of the ranks that are slow, from one view of a job to the next."""

    current: set[int]
    """The ranks that are stragglers now."""

    def update(self, job: JobView, now: float) -> Iterator[Incident]:
        """Yield an incident for each new straggler."""


class _Streak(NamedTuple):
    """When a rank began to be slow in every step."""

    first_step: int
    began_at: float


class Stragglers:
    """Follows each rank's compute time from step to step."""

    def __init__(self, expected_s: Callable[[int], float]) -> None:
        """`expected_s` tells for how long a rank should compute in each step."""
        self._expected_s = expected_s
        self._streaks: dict[int, _Streak] = {}
        self._judged_step = 0
        self.current: set[int] = set()

    def update(self, job: JobView, now: float) -> Iterator[Incident]:
        """Judge the last step that all ranks have finished, and yield an incident for each new straggler."""
        step = min(view.finished_step for view in job.ranks)
        if len(job.ranks) < 2 or step in (0, self._judged_step):
            return
        self._judged_step = step
        measured = [view.compute_s for view in job.ranks]
        expected = [max(self._expected_s(view.rank), 1e-6) for view in job.ranks]
        # A busy machine slows every rank, so each is measured against how the others compare with their costs.
        usual_factor = max(1.0, statistics.median_low(map(truediv, measured, expected)))
        # The costs leave out the time that it takes to read the data, which is the same for a light rank as for others.
        usual_extra_s = statistics.median_low(map(sub, measured, expected))
        for view, expected_s in zip(job.ranks, expected, strict=True):
            fair_s = max(expected_s * usual_factor, expected_s + usual_extra_s)
            if view.compute_s < _FACTOR * fair_s or view.compute_s < fair_s + _LEAST_EXCESS_S:
                self._streaks.pop(view.rank, None)
                self.current.discard(view.rank)
                continue
            streak = self._streaks.setdefault(view.rank, _Streak(step, now))
            has_lasted = step - streak.first_step >= _STEPS and now - streak.began_at >= deadlines.STRAGGLER_S
            if has_lasted and view.rank not in self.current:
                self.current.add(view.rank)
                yield Incident(
                    kind="straggler",
                    rank=view.rank,
                    node=view.node,
                    finding=f"Straggler since step {streak.first_step}: {who(view)} computes for "
                    f"{view.compute_s:.3g} s in each step, where its layers' costs predict {fair_s:.3g} s.",
                    outcome="Nothing was done. Look at what else runs on that node, and at its clock speed.",
                    step=step,
                    stalled_s=now - streak.began_at,
                )
