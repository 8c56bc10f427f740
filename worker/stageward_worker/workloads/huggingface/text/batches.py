"""From a corpus to examples, and from those to micro-batches."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from stageward.errors import BadInput
from stageward.spec.job import Job
from stageward_worker.workloads.huggingface.model.layers import IGNORED
from stageward_worker.workloads.huggingface.text.tokens import Corpus
from stageward_worker.workloads.sampler import Sampler

Microbatch = tuple[Any, torch.Tensor]


class Examples:
    """Rows of at most `length` tokens, each with the tokens that follow them as its target.

    The corpus is cut into stretches. Packed text is one document, and otherwise a long document gives several. A
    conversation gives one, and loses the rest. Where conversations are packed, a row has as many stretches as fit.
    """

    def __init__(self, corpus: Corpus, length: int, *, packed: bool) -> None:
        self._corpus, self._length = corpus, length
        self.shares_rows = packed and corpus.conversations > 0
        self._ends = corpus.ends[-1:] if packed and not corpus.conversations else corpus.ends
        sizes = numpy.diff(self._ends, prepend=0) - 1
        counts = -(-sizes.clip(0) // length)
        self.cut_off = self.left_out = 0
        """How many conversations lose some of their answers, and how many of those lose all."""
        if corpus.conversations:
            first, last = corpus.answers.T
            has_answer = first <= numpy.minimum(sizes, length)
            counts = numpy.where(first > 0, has_answer, counts)
            self.cut_off, self.left_out = int(((last > length) | ~has_answer).sum()), int((~has_answer).sum())
        self._firsts = numpy.concatenate([[0], numpy.cumsum(counts)])
        """The number of each document's first stretch, and then the count of all stretches."""
        self._rows = numpy.fromiter(self._pack(sizes, counts), numpy.int64) if self.shares_rows else None
        """The same for each row, where a row may have several."""

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self._rows is None else len(self._rows) - 1

    def counted_tokens(self) -> int:
        """Return how many tokens are targets that count, in all examples together."""
        corpus = self._corpus
        starts = numpy.concatenate([[0], self._ends[:-1]])
        count = numpy.count_nonzero(corpus.counted) - numpy.count_nonzero(corpus.counted[starts[starts < self._ends]])
        for document in numpy.flatnonzero(corpus.answers[:, 1] > self._length) if corpus.conversations else ():
            count -= numpy.count_nonzero(corpus.counted[starts[document] + self._length + 1 : self._ends[document]])
        return int(count)

    def microbatch(self, numbers: Iterable[int], *, for_routers: bool = False) -> Microbatch:
        """Return the inputs and targets of these examples, padded on the right to the longest of them.

        The routers' loss is over all tokens. So `for_routers`, a stretch's last token is an input too, with no target.
        """
        rows = [[self._stretch(each, for_routers) for each in self._stretches_of(number)] for number in numbers]
        inputs = pad_sequence([torch.cat([own for own, _ in row]) for row in rows], batch_first=True)
        targets = pad_sequence([torch.cat([own for _, own in row]) for row in rows], True, IGNORED)
        lengths = tuple(tuple(len(own) for own, _ in row) for row in rows)
        return (inputs, lengths) if for_routers or self.shares_rows else inputs, targets

    def _stretches_of(self, example: int) -> range:
        return range(example, example + 1) if self._rows is None else range(*self._rows[example : example + 2])

    def _stretch(self, number: int, is_whole: bool) -> tuple[torch.Tensor, torch.Tensor]:
        document = numpy.searchsorted(self._firsts, number, side="right") - 1
        start = (self._ends[document - 1] if document else 0) + (number - self._firsts[document]) * self._length
        span = slice(start, min(start + self._length + 1, self._ends[document]))
        tokens = torch.from_numpy(numpy.array(self._corpus.tokens[span], numpy.int64))
        targets = tokens.where(torch.from_numpy(numpy.array(self._corpus.counted[span])), IGNORED)[1:]
        if is_whole:
            return tokens, torch.cat([targets, torch.tensor([IGNORED])])
        return tokens[:-1], targets

    def _pack(self, sizes: NDArray[Any], counts: NDArray[Any]) -> Iterator[int]:
        """Yield the first stretch of each row, and then the count of all. The order stays that of the files."""
        within = numpy.arange(self._firsts[-1]) - self._firsts[:-1].repeat(counts)
        filled = numpy.cumsum(numpy.minimum(sizes.repeat(counts) - within * self._length, self._length))
        yield (first := 0)
        while first < len(filled):
            room = (filled[first - 1] if first else 0) + self._length
            yield (first := int(numpy.searchsorted(filled, room, side="right")))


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


def last_held_out(job: Job, examples: int, size: int) -> int:
    """Return how many of the last examples a job without `eval_text` evaluates on. `size` is a micro-batch's."""
    if not job.eval:
        return 0
    if examples < 2:
        raise BadInput("eval: the text is too short to hold any of it out. Set workload.args.eval_text.")
    return min(job.eval.microbatches * job.data_parallel.ranks * size, examples // 2)


class Feed:
    """Gives the micro-batches of each step, and holds some examples out for evaluation."""

    def __init__(
        self, job: Job, examples: Examples, for_eval: Examples | None, size: int, *, shuffle: bool, for_routers: bool
    ) -> None:
        """Without examples `for_eval`, a job that evaluates takes the last of the others. `size` is a micro-batch's."""
        assert job.pipeline.microbatches
        self._examples, self._for_eval, self._size, self._for_routers = examples, for_eval, size, for_routers
        self._indices = range(job.pipeline.microbatches * job.data_parallel.ranks)
        held_out = 0 if for_eval else last_held_out(job, len(examples), size)
        self.sampler = Sampler(job, len(examples), size, shuffle=shuffle, held_out=held_out)
        self.prefetcher = Prefetcher(self._read_step)

    def eval_microbatch(self, index: int) -> Microbatch:
        examples = self._for_eval or self._examples
        held_out = range(0 if self._for_eval else self.sampler.epochs.count, len(examples))
        if numbers := held_out[index * self._size : (index + 1) * self._size]:
            return examples.microbatch(numbers, for_routers=self._for_routers)
        nothing = torch.zeros(1, 1, dtype=torch.long)
        return (nothing, ((1,),)) if self._for_routers else nothing, torch.full((1, 1), IGNORED)

    def _read_step(self, step: int) -> list[Microbatch]:
        drawn = ([number for _, number in self.sampler.draw(step, index)] for index in self._indices)
        return [self._examples.microbatch(numbers, for_routers=self._for_routers) for numbers in drawn]
