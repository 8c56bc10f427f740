"""What a job has printed, and how its steps went."""

import json
from collections.abc import Container, Iterable
from typing import Any

from pydantic import BaseModel, Field

MAX_LINES = 5000
MAX_LINE_BYTES_IN_ALL = 2 << 20
MAX_STEPS = 2000
_TAIL_LINES = 30


class LogLine(BaseModel):
    """A line that a rank has printed. A job's lines are numbered from 1, across all its ranks."""

    number: int
    rank: int
    text: str


class History(BaseModel):
    """A job's log lines, step metrics and timelines. The oldest are dropped or thinned out, to keep it small."""

    lines: list[LogLine] = []
    steps: list[dict[str, Any]] = []
    """The lines of `metrics.jsonl`. Past `MAX_STEPS`, the older half is thinned out."""
    timelines: dict[int, dict[int, list[tuple[int, str, str, float, float]]]] = Field(default_factory=dict)
    """When each op ran, by step and then by rank. Two steps are kept, since the newest may still lack some ranks."""

    def add_timeline(self, rank: int, text: str) -> None:
        """Add one rank's timeline of a step, as its report has it."""
        step, rows = json.loads(text)
        self.timelines.setdefault(step, {})[rank] = [tuple(row) for row in rows]
        self.timelines = {step: self.timelines[step] for step in sorted(self.timelines)[-2:]}

    def add_lines(self, lines: Iterable[tuple[int, str]]) -> None:
        """Add printed lines, each with its rank, and drop the oldest beyond the limits."""
        first_number = self.lines[-1].number + 1 if self.lines else 1
        for number, (rank, text) in enumerate(lines, first_number):
            self.lines.append(LogLine(number=number, rank=rank, text=text))
        del self.lines[:-MAX_LINES]
        excess = sum(len(line.text) for line in self.lines) - MAX_LINE_BYTES_IN_ALL
        while excess > 0:
            excess -= len(self.lines.pop(0).text)

    def forget_from(self, step: int) -> None:
        """Drop the metrics of this step and of all later ones."""
        while self.steps and self.steps[-1]["step"] >= step:
            self.steps.pop()

    def add_step(self, line: dict[str, Any]) -> None:
        """Add a step's metrics, unless that step or a later one is there already."""
        if self.steps and line["step"] <= self.steps[-1]["step"]:
            return
        self.steps.append(line)
        if len(self.steps) > MAX_STEPS:
            older = self.steps[: -MAX_STEPS // 2]
            recent = self.steps[-MAX_STEPS // 2 :]
            self.steps = _thinned_out(older, MAX_STEPS // 2) + recent

    def tail(self, rank: int) -> list[str]:
        """Return the last lines that a rank has printed, for an incident."""
        return [line.text for line in self.lines if line.rank == rank][-_TAIL_LINES:]

    def tail_of_all(self, ranks: Container[int]) -> list[str]:
        return [f"[rank {line.rank}] {line.text}" for line in self.lines if line.rank in ranks][-_TAIL_LINES:]


def _thinned_out(lines: list[dict[str, Any]], most: int) -> list[dict[str, Any]]:
    """Cut the lines' range of steps into at most `most` equal intervals, and keep the first line of each."""
    first_step = lines[0]["step"]
    stride = (lines[-1]["step"] - first_step) // most + 1
    first_of_interval: dict[int, dict[str, Any]] = {}
    for line in lines:
        first_of_interval.setdefault((line["step"] - first_step) // stride, line)
    return list(first_of_interval.values())
