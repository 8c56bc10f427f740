"""Finds the held-out rows that are also among the rows to train on."""

import numpy
from numpy.typing import NDArray

from stageward_worker.workloads.huggingface.text.tokens import Corpus

_SHORTEST_COMPARED_TOKENS = 64
"""A shorter text, such as a heading, may be in both by chance."""


def rows_in_both(training: Corpus, held_out: Corpus) -> list[int]:
    """Return the numbers, from 1, of the held-out conversations and long texts that `training` has too."""
    is_conversation = held_out.answers[:, 1] > 0
    is_long = held_out.lengths() >= _SHORTEST_COMPARED_TOKENS
    compared = numpy.flatnonzero(is_conversation | is_long)
    candidates = numpy.flatnonzero(numpy.isin(_quick_hashes(training), _quick_hashes(held_out)[compared]))
    held_out_rows = {_tokens_of(held_out, int(row)) for row in compared}
    shared = held_out_rows.intersection(_tokens_of(training, int(row)) for row in candidates)
    return [int(row) + 1 for row in compared if _tokens_of(held_out, int(row)) in shared]


def _quick_hashes(corpus: Corpus) -> NDArray[numpy.int64]:
    """Return each row's length and middle token as one number, which spares comparing most rows."""
    lengths = corpus.lengths()
    middle_tokens = corpus.tokens[corpus.ends - 1 - lengths // 2]
    return numpy.asarray((lengths << 32) | middle_tokens, numpy.int64)


def _tokens_of(corpus: Corpus, row: int) -> bytes:
    start = corpus.ends[row - 1] if row else 0
    return corpus.tokens[start : corpus.ends[row]].tobytes()
