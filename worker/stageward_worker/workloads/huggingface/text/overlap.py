"""Finds the rows that are held out, and among those to train on as well."""

import numpy
from numpy.typing import NDArray

from stageward_worker.workloads.huggingface.text.tokens import Corpus

_TELLING_TOKENS = 64
"""A shorter text, such as a heading, may be in both by chance."""


def rows_in_both(training: Corpus, held_out: Corpus) -> list[int]:
    """Return the numbers, from 1, of the held-out conversations and long texts that `training` has too."""
    lengths = numpy.diff(held_out.ends, prepend=0)
    telling = numpy.flatnonzero((held_out.answers[:, 1] > 0) | (lengths >= _TELLING_TOKENS))
    suspects = numpy.flatnonzero(numpy.isin(_sketches(training), _sketches(held_out)[telling]))
    wanted = {_tokens_of(held_out, int(row)) for row in telling}
    shared = wanted.intersection(_tokens_of(training, int(row)) for row in suspects)
    return [int(row) + 1 for row in telling if _tokens_of(held_out, int(row)) in shared]


def _sketches(corpus: Corpus) -> NDArray[numpy.int64]:
    """Return each row's length and middle token as one number, which spares comparing most rows."""
    lengths = numpy.diff(corpus.ends, prepend=0)
    return numpy.asarray(lengths << 32 | corpus.tokens[corpus.ends - 1 - lengths // 2], numpy.int64)


def _tokens_of(corpus: Corpus, row: int) -> bytes:
    return corpus.tokens[corpus.ends[row - 1] if row else 0 : corpus.ends[row]].tobytes()
