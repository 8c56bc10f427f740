"""The collectives of each step with their origins, from which the coordinator tells where ranks have parted.

Steps mostly repeat, so each different one is stored once, and the history is a list of runs of equal steps. When that
is full, the oldest runs go.
"""

import base64
import json
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from stageward_worker.script.watcher.origins import OpOrigin
from stageward_worker.script.watcher.steps import Steps

_MOST_RUNS = 20_000
_MOST_IN_A_STEP = 50_000
_MOST_IN_ALL_STEPS = 200_000
_MOST_ORIGINS = 20_000
_RECENT = 2000

_Pattern = tuple[int, ...]
"""The numbers of the origins of one step's events, in order."""
_Position = list[tuple[int, int]]
"""The id of each frame's code and its instruction, from the outermost frame inwards."""


@dataclass(slots=True)
class IssuingCall:
    """The time in which a call has issued its ops. Flight Recorder's entries are matched with it by their own time."""

    origin: OpOrigin
    began_ns: int
    returned_ns: int = 0


@dataclass(slots=True)
class _Run:
    """Consecutive steps that have the same events."""

    pattern: _Pattern
    steps: int


class Journal:
    """The script's threads write it, and the reporter reads it."""

    def __init__(self) -> None:
        self.steps = Steps()
        self._stepped_at: _Position = []
        self.forget()

    def forget(self) -> None:
        self._numbers: dict[OpOrigin, int] = {}
        self._runs: deque[_Run] = deque()
        self._patterns: dict[_Pattern, _Pattern] = {}
        self._uses: Counter[_Pattern] = Counter()
        self._stored = 0
        self._has_dropped = False
        self._open: list[int] = []
        self._open_step = self.steps.last.number + 1 if self.steps.last else 0
        """0 until the optimizer has stepped, as only that tells which step the script has gone on from."""
        self._is_cut = False
        self._recent: deque[IssuingCall] = deque(maxlen=_RECENT)
        self._encoded: tuple[object, str] = None, ""

    def note_optimizer_step(self, frame: FrameType) -> None:
        self._stepped_at = _position(frame)

    def note(self, origin: OpOrigin, frame: FrameType | None) -> int:
        """Add an event, and return its step. Given its `frame`, that may still be the step that has just finished."""
        step = self.step_of(frame)
        if step != self._open_step:
            self._begin_step(step)
        self.note_in_open_step(origin)
        return step

    def note_in_open_step(self, origin: OpOrigin) -> None:
        number = self._numbers.get(origin)
        if number is None and len(self._numbers) < _MOST_ORIGINS:
            number = self._numbers[origin] = len(self._numbers)
        if number is None or len(self._open) >= _MOST_IN_A_STEP:
            self._is_cut = True
        elif not self._is_cut:
            self._open.append(number)

    def note_issue(self, origin: OpOrigin, frame: FrameType) -> IssuingCall:
        """Add a call that is about to issue ops. The caller notes when it returns."""
        self.note(origin, frame)
        issue = IssuingCall(origin, time.time_ns())
        self._recent.append(issue)
        return issue

    def origin_at(self, group: str, time_ns: int) -> OpOrigin | None:
        """Return the origin of the call that was issuing ops to a group at that time."""
        for issue in reversed(list(self._recent)):
            if issue.origin.group == group and issue.began_ns <= time_ns:
                return None if 0 < issue.returned_ns < time_ns else issue.origin
        return None

    def step_of(self, frame: FrameType | None) -> int:
        """Return the step of an event. What stands below `optimizer.step()` in the loop is part of the same step."""
        last = self.steps.last
        if last is None:
            return 0
        open_step = self._open_step or self.steps.resumed_after + 1
        if open_step <= last.number and frame and _is_after(_position(frame), self._stepped_at):
            return self._open_step if open_step == last.number else last.number
        return last.number + 1

    def encoded(self, key_of: Callable[[str], str], groups: Sequence[str], waiting: tuple[OpOrigin, int] | None) -> str:
        """Return a packed `Journal` message. `waiting` is an op of C++ code that the rank waits in, with its step."""
        state = self._open_step, len(self._open), self.steps.last, len(groups), waiting
        if state != self._encoded[0]:
            message = self._message(key_of, waiting) | {"groups": [key_of(group) for group in groups]}
            self._encoded = state, packed(message)
        return self._encoded[1]

    def _message(self, key_of: Callable[[str], str], waiting: tuple[OpOrigin, int] | None) -> dict[str, Any]:
        last = self.steps.last
        open_step = self._open_step or self.steps.resumed_after + 1
        runs = [(run.pattern, run.steps) for run in list(self._runs)]
        first_step = open_step - sum(steps for _, steps in runs)
        runs.append((tuple(self._open), 1))
        origins = list(self._numbers)
        newest_step = max(last.number if last else 0, waiting[1] if waiting else 0)
        if newest_step > open_step + 1:
            runs.append(((), newest_step - open_step - 1))
        if newest_step > open_step:
            runs.append(((), 1))
        if waiting:
            origin = waiting[0]
            runs[-1] = (*runs[-1][0], len(origins)), 1
            origins.append(origin)
        numbers: dict[_Pattern, int] = {}
        return {
            "origins": [origin.as_json(key_of(origin.group)) for origin in origins],
            "run_patterns": [numbers.setdefault(pattern, len(numbers)) for pattern, _ in runs],
            "run_steps": [steps for _, steps in runs],
            "patterns": [{"origins": pattern} for pattern in numbers],
            "first_step": first_step,
            "is_from_start": not self._has_dropped,
            "is_cut": self._is_cut,
        }

    def _begin_step(self, step: int) -> None:
        finished_step = self._open_step or self.steps.resumed_after + 1
        pattern = tuple(self._open)
        self._open = []
        self._open_step = step
        if self._is_cut or step <= finished_step:  # The history may have no gap, so it begins again.
            self._is_cut = False
            while self._runs:
                self._drop_oldest()
            self._has_dropped = True
            return
        self._add_steps(pattern, 1)
        if step > finished_step + 1:
            self._add_steps((), step - finished_step - 1)

    def _add_steps(self, pattern: _Pattern, steps: int) -> None:
        if self._runs and self._runs[-1].pattern == pattern:
            self._runs[-1].steps += steps
            return
        if pattern not in self._patterns:
            self._patterns[pattern] = pattern
            self._stored += len(pattern)
        self._uses[pattern] += 1
        self._runs.append(_Run(self._patterns[pattern], steps))
        while len(self._runs) > _MOST_RUNS or self._stored > _MOST_IN_ALL_STEPS:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        pattern = self._runs.popleft().pattern
        self._has_dropped = True
        self._uses[pattern] -= 1
        if not self._uses[pattern]:
            del self._uses[pattern]
            del self._patterns[pattern]
            self._stored -= len(pattern)


def packed(message: dict[str, Any]) -> str:
    """Return the JSON form of a `bytes` field that holds a message as compressed JSON."""
    return base64.b64encode(zlib.compress(json.dumps(message).encode(), 1)).decode()


def _position(frame: FrameType | None) -> _Position:
    position = []
    while frame:
        position.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    position.reverse()
    return position


def _is_after(position: _Position, other: _Position) -> bool:
    """Whether it lies further down in the function in which the two stacks branch."""
    for (code, instruction), (other_code, other_instruction) in zip(position, other, strict=False):
        if code != other_code:
            return False
        if instruction != other_instruction:
            return instruction > other_instruction
    return False
