"""Holds a plan's predictions against the first steps that it runs."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from stageward_coordinator.records import PlanSummary

_WARM_UP_STEPS = 2
_COMPARED_STEPS = 5
_FAR_OFF = 1.25
# A smaller difference is not worth a word, however large its share.
_LEAST_S = 0.05
_LEAST_MB = 64


class FirstSteps:
    """Gathers the lines of metrics of the plan in force, until there are enough to fill in what was measured."""

    def __init__(self) -> None:
        self._plan: PlanSummary | None = None
        self._lines: list[Mapping[str, Any]] = []

    def add(self, plan: PlanSummary, lines: Iterable[Mapping[str, Any]], *, is_last: bool) -> None:
        if plan.measured_step_s is not None:
            return
        if plan is not self._plan:
            self._plan = plan
            self._lines = []
        self._lines += lines
        compared = self._lines[_WARM_UP_STEPS:][:_COMPARED_STEPS]
        if len(compared) == _COMPARED_STEPS or (compared and is_last):
            step_s = statistics.median(line["seconds"] for line in compared)
            peak_mb = compared[-1]["peak_memory_mb"]
            plan.measured_step_s = step_s
            plan.measured_peak_memory_mb = peak_mb
            plan.misprediction = _misprediction(plan, step_s, peak_mb)


def _misprediction(plan: PlanSummary, step_s: float, peak_mb: float) -> str:
    sentences = []
    if _is_far_off(plan.predicted_step_s, step_s, _LEAST_S):
        sentences.append(
            f"A step takes {step_s:.3g} s, where {plan.predicted_step_s:.3g} s was predicted. It leaves out "
            "reading the data, and expects all micro-batches to be like the first and all ranks like the first two."
        )
    if _is_far_off(plan.predicted_peak_memory_mb, peak_mb, _LEAST_MB):
        sentences.append(
            f"The peak memory is {peak_mb:,.0f} MiB, where {plan.predicted_peak_memory_mb:,.0f} MiB was predicted."
        )
    return " ".join(sentences)


def _is_far_off(predicted: float | None, measured: float, least: float) -> bool:
    low, high = sorted((predicted or measured, measured))
    return high > max(low * _FAR_OFF, low + least)
