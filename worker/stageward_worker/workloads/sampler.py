"""Decides which examples make each micro-batch, from the seed, the step, the index and where the job began."""

import math
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.job import Job


class Epochs:
    """Goes through `count` examples again and again, in a new order each time."""

    def __init__(self, count: int, seed: int, *, shuffle: bool) -> None:
        self.count, self._shuffle = count, shuffle
        self._order = lru_cache(maxsize=2)(lambda epoch: numpy.random.default_rng([seed, epoch]).permutation(count))

    def __getitem__(self, place: int) -> int:
        epoch, offset = divmod(place, self.count)
        return int(self._order(epoch)[offset]) if self._shuffle else offset


class Sampler:
    """Deals the examples out in one endless line, epoch after epoch. An example's place is its number in that line.

    The line is the same for any number of replicas, so one number says where a job stands in it.
    """

    def __init__(self, job: Job, examples: int, size: int, *, shuffle: bool, held_out: int = 0) -> None:
        """`size` is a micro-batch's. The last `held_out` examples are left for evaluation."""
        assert job.pipeline.microbatches
        self._job, self._examples, self._size, self._holds_out = job, examples, size, bool(held_out)
        self._per_step = job.pipeline.microbatches * job.data_parallel.ranks * size
        self._epochs_of = partial(Epochs, seed=job.seed, shuffle=shuffle)
        self.epochs = self._epochs_of(examples - held_out)
        self._offset = 0
        """How many more examples have been read than this job's steps would have, had it run from the first."""
        self._last_read: tuple[int, int] | None = None
        """The step and the place that the job has gone on from, if it has."""

    @property
    def steps(self) -> int:
        if self._job.steps:
            return self._job.steps
        step, read = self._last_read or (0, 0)
        return step + -(-(self._end - read) // self._per_step)

    def draw(self, step: int, index: int) -> tuple[tuple[int, int], ...]:
        """Return the place and the number of each example of a micro-batch.

        One beyond the last epoch only fills up its step, and gets the first example.
        """
        first = self._read_before(step) + index * self._size
        places = range(first, min(first + self._size, self._end)) or range(1)
        return tuple((place, self.epochs[place]) for place in places)

    def microbatches_in(self, step: int) -> int:
        return -(-min(self._per_step, self._end - self._read_before(step)) // self._size)

    def position(self, step: int) -> dict[str, Any]:
        read = min(self._read_before(step + 1), self._end)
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
            self.epochs = self._epochs_of(position["in_epoch"])
        self._last_read = step, read = position["step"], position["read"]
        self._offset = read - step * self._per_step
        if read > self._end:
            done = read / self.epochs.count
            raise BadInput(f"epochs: the checkpoint is already at epoch {done:.4g}. 'epochs' is the total; raise it.")

    @property
    def _end(self) -> int:
        """The place after the last example to train on."""
        return math.ceil(Fraction(str(self._job.epochs)) * self.epochs.count) if self._job.epochs else 1 << 126

    def _read_before(self, step: int) -> int:
        return self._offset + (step - 1) * self._per_step
