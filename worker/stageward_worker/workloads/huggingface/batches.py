"""From a corpus to micro-batches, as a pure function of the seed, the step and the index."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy
import torch
from numpy.typing import NDArray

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
        self._count, self._shuffle = count, shuffle
        self._order = lru_cache(maxsize=2)(lambda epoch: numpy.random.default_rng([seed, epoch]).permutation(count))

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self._count)
        return int(self._order(epoch)[offset]) if self._shuffle else offset


class Prefetcher:
    """Reads the next step's micro-batches while this one trains."""

    def __init__(self, read_step: Callable[[int], list[Microbatch]]) -> None:
        self._read_step = read_step
        self._pool = ThreadPoolExecutor(1, "prefetch")
        self._steps: dict[int, Future[list[Microbatch]]] = {}

    def get(self, step: int, index: int) -> Microbatch:
        self._steps = {s: self._steps.get(s) or self._pool.submit(self._read_step, s) for s in (step, step + 1)}
        return self._steps[step].result()[index]
