"""Estimates how long a pipeline job has yet to train."""

from collections import deque
from statistics import fmean

from stageward_proto import control_pb2 as pb

_PLAIN_STEPS = 200
_EVALUATED_STEPS = 5


class TimeLeft:
    """Goes by the mean of recent steps, since a median would leave out what only some of them do, such as saving.

    Steps that end with an evaluation are timed apart, as they may be rare and yet take most of the time.
    """

    def __init__(self, eval_every_steps: int | None) -> None:
        self._eval_every_steps = eval_every_steps
        self._plain_s: deque[float] = deque(maxlen=_PLAIN_STEPS)
        self._evaluated_s: deque[float] = deque(maxlen=_EVALUATED_STEPS)
        self._attempt = 0
        self._step = 0

    def add(self, result: pb.StepResult) -> None:
        commit = result.commit
        is_first_of_attempt = commit.attempt != self._attempt  # Its time includes a start or a recovery.
        if not is_first_of_attempt and commit.step <= self._step:
            return
        self._attempt = commit.attempt
        self._step = commit.step
        if not is_first_of_attempt:
            is_evaluated = self._eval_every_steps and commit.step % self._eval_every_steps == 0
            (self._evaluated_s if is_evaluated else self._plain_s).append(result.seconds)

    @property
    def leaves_out_evaluations(self) -> bool:
        return bool(self._eval_every_steps and not self._evaluated_s)

    def seconds_until(self, last_step: int) -> float | None:
        """Until an evaluation has been timed, it counts as free."""
        if not (last_step and (self._plain_s or self._evaluated_s)):
            return None
        steps = last_step - self._step
        evaluations = 0
        if self._eval_every_steps and steps:
            # The last step is evaluated too, whatever its number.
            evaluations = (last_step - 1) // self._eval_every_steps - self._step // self._eval_every_steps + 1
        plain_s = fmean(self._plain_s or self._evaluated_s)
        evaluated_s = fmean(self._evaluated_s or self._plain_s)
        return (steps - evaluations) * plain_s + evaluations * evaluated_s
