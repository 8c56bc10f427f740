"""Turns documents into tokens, and says which of those count in the loss."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from stageward_worker.workloads.huggingface.text.chat import Span, end_token_of
from stageward_worker.workloads.huggingface.text.documents import Passage

_CHARACTERS_AT_ONCE = 1 << 18
_PASSAGES_AT_ONCE = 1024


class Encoded(NamedTuple):
    """The tokens of a passage. Only a conversation has `counted`, since all of a text counts."""

    tokens: list[int]
    is_last: bool
    counted: NDArray[numpy.bool_] | None = None


def encode(passages: Iterable[Passage], tokenizer: Any) -> Iterator[Encoded]:
    """Tokenise passages. A text gets the tokenizer's BOS and EOS once, and a conversation what its template gives."""
    adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    starts_document = True
    for batch in _batched(passages):
        has_offsets = tokenizer.is_fast and any(passage.answers for passage in batch)
        texts = [passage.text for passage in batch]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False, return_offsets_mapping=has_offsets)
        for index, (passage, ids) in enumerate(zip(batch, encoded.input_ids, strict=True)):
            if passage.prompt is not None:
                yield _encode_pair(passage.prompt, passage.text, tokenizer, adds_bos=adds_bos)
            elif passage.answers and has_offsets:
                yield Encoded(ids, True, _counted_by_offsets(encoded.offset_mapping[index], passage.answers))
            elif passage.answers:
                yield Encoded(ids, True, _counted_by_prefixes(ids, passage.text, passage.answers, tokenizer))
            else:
                if starts_document and adds_bos:
                    ids = _with_bos(ids, passage.text, tokenizer)
                if passage.is_last:
                    ids = _with_eos(ids, passage.text, tokenizer)
                yield Encoded(ids, passage.is_last)
            starts_document = passage.is_last


def _with_bos(ids: list[int], text: str, tokenizer: Any) -> list[int]:
    bos = tokenizer.bos_token_id
    has_bos = text.lstrip().startswith(tokenizer.bos_token) and bos in ids
    return ids if has_bos else [bos, *ids]


def _with_eos(ids: list[int], text: str, tokenizer: Any) -> list[int]:
    eos = tokenizer.eos_token_id
    if eos is None:
        return ids
    has_eos = text.rstrip().endswith(tokenizer.eos_token) and eos in ids
    return ids if has_eos else [*ids, eos]


def _encode_pair(prompt: str, completion: str, tokenizer: Any, *, adds_bos: bool) -> Encoded:
    """Encode a prompt and its completion. The prompt keeps the tokens that it has alone, as in generation."""
    completion = completion.removesuffix(end_token_of(tokenizer))
    texts = [prompt, completion, prompt + completion]
    prompt_ids, completion_ids, joined_ids = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    if joined_ids[: len(prompt_ids)] == prompt_ids and len(joined_ids) > len(prompt_ids):
        completion_ids = joined_ids[len(prompt_ids) :]
    if adds_bos and not prompt.startswith(tokenizer.bos_token):
        prompt_ids = [tokenizer.bos_token_id, *prompt_ids]
    tokens = [*prompt_ids, *completion_ids, tokenizer.eos_token_id]
    return Encoded(tokens, True, numpy.arange(len(tokens)) >= len(prompt_ids))


def _counted_by_offsets(offsets: Sequence[Span], answers: Sequence[Span]) -> NDArray[numpy.bool_]:
    """Return for each token whether any of its characters lies within an answer."""
    token_starts, token_ends = numpy.array(offsets).reshape(-1, 2).T
    counted = numpy.zeros(len(offsets), bool)
    for start, end in answers:
        counted |= (token_starts < end) & (token_ends > start)
    return counted


def _counted_by_prefixes(ids: list[int], text: str, answers: Sequence[Span], tokenizer: Any) -> NDArray[numpy.bool_]:
    """Return the same for a tokenizer that is written in Python, such as ByT5's, and so gives no offsets."""

    def tokens_before(end: int) -> int:
        prefix_ids = tokenizer(text[:end], add_special_tokens=False, verbose=False).input_ids
        shared = min(len(prefix_ids), len(ids))
        for index in range(shared):
            if prefix_ids[index] != ids[index]:
                return index
        return shared

    counted = numpy.zeros(len(ids), bool)
    for start, end in answers:
        counted[tokens_before(start) : tokens_before(end)] = True
    return counted


def _batched(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Group passages. A tokenizer works on a batch with all cores, but needs a few hundred bytes for each token."""
    batch: list[Passage] = []
    characters = 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _CHARACTERS_AT_ONCE or len(batch) == _PASSAGES_AT_ONCE:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
