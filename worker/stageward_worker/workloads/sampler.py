"""Decides which examples make each micro-batch, from the seed, the step, the index and where the job began."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, TypeVar

import numpy
from numpy.typing import NDArray

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.job import Job

_NEVER = 1 << 126
"""The end of the data for a job that is given in steps."""

_Integers = TypeVar("_Integers", int, NDArray[Any])


def ceil_div(dividend: _Integers, divisor: int) -> _Integers:
    """Divide and round up, exactly. A float would lose the digits of a large number."""
    quotient: _Integers = -(-dividend // divisor)
    return quotient


class Epochs:
    """An endless sequence of the numbers of `count` examples. With `shuffle`, each epoch has an order of its own."""

    def __init__(self, count: int, seed: int, *, shuffle: bool) -> None:
        self.count = count
        self._shuffle = shuffle
        self._order = lru_cache(maxsize=2)(lambda epoch: numpy.random.default_rng([seed, epoch]).permutation(count))

    def __getitem__(self, place: int) -> int:
        epoch, offset = divmod(place, self.count)
        return int(self._order(epoch)[offset]) if self._shuffle else offset


class Sampler:
    """Draws examples from one endless sequence, epoch after epoch. An example's place is its index in that sequence.

    The sequence is the same for any number of replicas, so one number says where a job stands in it. The last
    `held_out` examples are left for evaluation.
    """

    def __init__(self, job: Job, examples: int, microbatch_size: int, *, shuffle: bool, held_out: int = 0) -> None:
        assert job.pipeline.microbatches
        self._job = job
        self._examples = examples
        self._microbatch_size = microbatch_size
        self._shuffle = shuffle
        self._holds_out = bool(held_out)
        self._examples_per_step = job.pipeline.microbatches * job.data_parallel.ranks * microbatch_size
        self.epochs = Epochs(examples - held_out, job.seed, shuffle=shuffle)
        self._resumed_step = 0
        """The step of the checkpoint that the job has resumed from, or 0."""
        self._resumed_place = 0
        """How many examples had been read by the end of that step."""

    @property
    def steps(self) -> int:
        """The job's last step."""
        if self._job.steps:
            return self._job.steps
        return self._resumed_step + ceil_div(self._end - self._resumed_place, self._examples_per_step)

    def draw(self, step: int, index: int) -> tuple[tuple[int, int], ...]:
        """Return the place and the number of each example of a micro-batch.

        A micro-batch beyond the last epoch only fills up its step, and gets the first example.
        """
        start = self._first_place(step) + index * self._microbatch_size
        end = min(start + self._microbatch_size, self._end)
        places = range(start, end) if start < end else range(1)
        return tuple((place, self.epochs[place]) for place in places)

    def microbatches_in(self, step: int) -> int:
        """Return how many of a step's micro-batches, on all replicas together, have examples to train on."""
        examples = min(self._examples_per_step, self._end - self._first_place(step))
        return ceil_div(examples, self._microbatch_size)

    def position(self, step: int) -> dict[str, Any]:
        """Return what a checkpoint stores so that `seek` can continue after this step."""
        read = min(self._first_place(step + 1), self._end)
        return {"step": step, "read": read, "examples": self._examples, "in_epoch": self.epochs.count}

    def seek(self, position: dict[str, Any]) -> None:
        """Go on at the next unread example. The same examples stay held out, since that keeps each epoch's order."""
        has_same_examples = position["examples"] == self._examples
        holds_out_trained = self._holds_out and position["in_epoch"] == self._examples
        if not has_same_examples:
            self._job.refuse(
                Check.RESUME,
                f"resume: the data has {self._examples:,} examples, and had {position['examples']:,} when the "
                "checkpoint was written. So some would be repeated and others left out. Put back the data, and "
                "any setting that cuts it into examples.",
            )
        elif holds_out_trained:
            self._job.refuse(
                Check.RESUME,
                "resume: 'eval' would hold out data that the checkpoint's job was training on. Name other data as "
                "workload.args.eval_text, or leave 'eval' out.",
            )
        else:
            self.epochs = Epochs(position["in_epoch"], self._job.seed, shuffle=self._shuffle)
        self._resumed_step = position["step"]
        self._resumed_place = position["read"]
        if self._resumed_place > self._end:
            epoch = self._resumed_place / self.epochs.count
            raise BadInput(f"epochs: the checkpoint is already at epoch {epoch:.4g}. 'epochs' is the total; raise it.")

    @property
    def _end(self) -> int:
        """The place after the last example to train on."""
        if not self._job.epochs:
            return _NEVER
        epochs = Fraction(str(self._job.epochs))  # As a float, 1.1 epochs of 50 examples would be a little over 55.
        return math.ceil(epochs * self.epochs.count)

    def _first_place(self, step: int) -> int:
        return self._resumed_place + (step - 1 - self._resumed_step) * self._examples_per_step
