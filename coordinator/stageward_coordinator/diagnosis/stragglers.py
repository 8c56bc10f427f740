"""Finds ranks that stay much slower than their costs predict, while the others do not."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stageward_coordinator.diagnosis.job_view import JobView
from stageward_coordinator.records import Incident

_FACTOR = 2.0
_LEAST_EXCESS_S = 0.03
_STEPS, _LASTING_S = 5, 2.0


@dataclass
class _Streak:
    first_step: int
    began_at: float


class Stragglers:
    def __init__(self) -> None:
        self._streaks: dict[int, _Streak] = {}
        self._judged_step = 0
        self.current: set[int] = set()

    def update(self, scene: JobView, predicted_s: Sequence[float], now: float) -> Iterator[Incident]:
        """Yields each rank that has just become one. `predicted_s` is by pipeline rank."""
        if scene.ranks[0].report.result.commit.step == self._judged_step:
            return
        results = [view.report.result for view in scene.ranks]
        step = min(result.commit.step for result in results)
        if len(results) < 2 or step in (0, self._judged_step):
            return
        self._judged_step = step
        expected = [max(predicted_s[scene.job.topology.pipeline(rank)], 1e-6) for rank in range(len(results))]
        # A busy machine slows every rank, so each is measured against how the others compare with their costs.
        usual = max(1.0, statistics.median_low(r.compute_s / e for r, e in zip(results, expected, strict=True)))
        for view, result, expected_s in zip(scene.ranks, results, expected, strict=True):
            fair_s = expected_s * usual
            if result.compute_s < max(_FACTOR * fair_s, fair_s + _LEAST_EXCESS_S):
                self._streaks.pop(view.rank, None)
                self.current.discard(view.rank)
                continue
            streak = self._streaks.setdefault(view.rank, _Streak(step, now))
            if (
                view.rank not in self.current
                and step - streak.first_step >= _STEPS
                and now - streak.began_at >= _LASTING_S
            ):
                self.current.add(view.rank)
                text = (
                    f"Straggler since step {streak.first_step}: rank {view.rank} (node {view.node}) computes for "
                    f"{result.compute_s:.3g} s in each step, where its layers' costs predict {fair_s:.3g} s.\n"
                    "Nothing was done. Look at what else runs on that node, and at its clock speed."
                )
                yield Incident(
                    kind="straggler",
                    rank=view.rank,
                    node=view.node,
                    explanation=text,
                    step=step,
                    stalled_s=now - streak.began_at,
                )
