"""From a corpus to micro-batches, as a function of the seed, the step, the index and where the job began."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from stageward.errors import BadInput
from stageward.job import Job
from stageward_worker.workloads.huggingface.tokens import Corpus

IGNORED = -100
Microbatch = tuple[torch.Tensor, torch.Tensor]


class Examples:
    """Stretches of at most `length` tokens, each with the tokens that follow them as its target.

    Packed, they run across documents. Otherwise each lies within one, and a long document gives several.
    """

    def __init__(self, corpus: Corpus, length: int, *, packed: bool) -> None:
        self._tokens, self._length = corpus.tokens, length
        self._ends = numpy.array(corpus.ends[-1:] if packed else corpus.ends)
        self._starts = numpy.concatenate([[0], self._ends[:-1]])
        counts = -(-(self._ends - self._starts - 1) // length)
        self._firsts = numpy.concatenate([[0], numpy.cumsum(counts.clip(0))])
        """The number of each document's first example, and then the count of all examples."""

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def microbatch(self, numbers: Iterable[int]) -> Microbatch:
        """Return the inputs and targets of these examples, padded on the right to the longest of them."""
        rows = [torch.from_numpy(self._stretch(number).astype(numpy.int64)) for number in numbers]
        inputs = torch.nn.utils.rnn.pad_sequence([row[:-1] for row in rows], batch_first=True)
        targets = torch.nn.utils.rnn.pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
        return inputs, targets

    def _stretch(self, number: int) -> NDArray[numpy.int32]:
        document = numpy.searchsorted(self._firsts, number, side="right") - 1
        start = self._starts[document] + (number - self._firsts[document]) * self._length
        return numpy.asarray(self._tokens[start : min(start + self._length + 1, self._ends[document])])


class Epochs:
    """Goes through `count` examples again and again, in a new order each time."""

    def __init__(self, count: int, seed: int, *, shuffle: bool) -> None:
        self.count, self._shuffle = count, shuffle
        self._order = lru_cache(maxsize=2)(lambda epoch: numpy.random.default_rng([seed, epoch]).permutation(count))

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self.count)
        return int(self._order(epoch)[offset]) if self._shuffle else offset


class Prefetcher:
    """Reads the next step's micro-batches while this one trains."""

    def __init__(self, read_step: Callable[[int], list[Microbatch]]) -> None:
        self._read_step = read_step
        self._pool = ThreadPoolExecutor(1, "prefetch")
        self._steps: dict[int, Future[list[Microbatch]]] = {}

    def forget(self) -> None:
        self._steps = {}

    def get(self, step: int, index: int) -> Microbatch:
        self._steps = {s: self._steps.get(s) or self._pool.submit(self._read_step, s) for s in (step, step + 1)}
        return self._steps[step].result()[index]


class Feed:
    """Deals the examples out to the micro-batches of each step, and holds some out for evaluation."""

    def __init__(self, job: Job, examples: Examples, for_eval: Examples | None, size: int, *, shuffle: bool) -> None:
        """Without examples `for_eval`, a job that evaluates takes the last of the others. `size` is a micro-batch's."""
        assert job.pipeline.microbatches
        self._examples, self._for_eval, self._size = examples, for_eval, size
        self._per_step = job.pipeline.microbatches * job.data_parallel.ranks * size
        self._epochs_of = partial(Epochs, seed=job.seed, shuffle=shuffle)
        wanted = job.eval.microbatches * job.data_parallel.ranks * size if job.eval and for_eval is None else 0
        self._epochs = self._epochs_of(len(examples) - min(wanted, len(examples) // 2))
        if wanted and self._epochs.count == len(examples):
            raise BadInput("eval: the text is too short to hold any of it out. Set workload.args.eval_text.")
        self._holds_out = bool(wanted)
        self._offset = 0
        """How many more examples have been read than this job's steps would have, had it run from the first."""
        self._prefetcher = Prefetcher(self._read_step)

    def microbatch(self, step: int, index: int) -> Microbatch:
        return self._prefetcher.get(step, index)

    def eval_microbatch(self, index: int) -> Microbatch:
        examples = self._for_eval or self._examples
        held_out = range(0 if self._for_eval else self._epochs.count, len(examples))
        if numbers := held_out[index * self._size : (index + 1) * self._size]:
            return examples.microbatch(numbers)
        return torch.zeros(1, 1, dtype=torch.long), torch.full((1, 1), IGNORED)

    def position(self, step: int) -> dict[str, Any]:
        read = self._offset + step * self._per_step
        return {"step": step, "read": read, "examples": len(self._examples), "in_epoch": self._epochs.count}

    def seek(self, position: dict[str, Any]) -> None:
        """Go on at the next unread example. The same examples stay held out, since that keeps each epoch's order."""
        self._offset = position["read"] - position["step"] * self._per_step
        leaves_enough = position["in_epoch"] < len(self._examples) or not self._holds_out
        if position["examples"] == len(self._examples) and leaves_enough:
            self._epochs = self._epochs_of(position["in_epoch"])
        self._prefetcher.forget()

    def _read_step(self, step: int) -> list[Microbatch]:
        start, size = self._offset + (step - 1) * self._per_step, self._size
        firsts = range(start, start + self._per_step, size)
        return [self._examples.microbatch(self._epochs[first + row] for row in range(size)) for first in firsts]
