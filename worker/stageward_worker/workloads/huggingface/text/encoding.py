"""Turns documents into tokens, and says which of those count in the loss."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from stageward_worker.workloads.huggingface.text.chat import end_token_of
from stageward_worker.workloads.huggingface.text.documents import Passage

_CHARACTERS_AT_ONCE, _PASSAGES_AT_ONCE = 1 << 18, 1024


class Encoded(NamedTuple):
    """The tokens of a passage. Only a conversation has `counted`, since all of a text counts."""

    tokens: list[int]
    is_last: bool
    counted: NDArray[numpy.bool_] | None = None


def encode(passages: Iterable[Passage], tokenizer: Any) -> Iterator[Encoded]:
    """A text gets the tokenizer's first and last token, once. A conversation has what its template gives it."""
    marked = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    opening = [tokenizer.bos_token_id] if marked else []
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    is_first = True
    for batch in _batched(passages):
        has_offsets = tokenizer.is_fast and any(passage.answers for passage in batch)
        texts = [passage.text for passage in batch]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False, return_offsets_mapping=has_offsets)
        for number, (ids, (text, is_last, answers, prompt)) in enumerate(zip(encoded.input_ids, batch, strict=True)):
            if prompt is not None:
                yield _prompt_and_completion(prompt, text, opening, tokenizer)
            elif answers and has_offsets:
                yield Encoded(ids, True, _by_offsets(encoded.offset_mapping[number], answers))
            elif answers:
                yield Encoded(ids, True, _by_prefixes(ids, text, answers, tokenizer))
            else:
                if is_first and opening and not (text.lstrip().startswith(tokenizer.bos_token) and opening[0] in ids):
                    ids = opening + ids
                if is_last and closing and not (text.rstrip().endswith(tokenizer.eos_token) and closing[0] in ids):
                    ids = ids + closing
                yield Encoded(ids, is_last)
            is_first = is_last


def _prompt_and_completion(prompt: str, completion: str, opening: list[int], tokenizer: Any) -> Encoded:
    """The prompt keeps the tokens that it has alone, as it does when the model is used."""
    end = end_token_of(tokenizer)
    completion = completion.removesuffix(end)
    texts = [prompt, completion, prompt + completion]
    asked, answer, joined = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    if joined[: len(asked)] == asked and len(joined) > len(asked):
        answer = joined[len(asked) :]
    if not (opening and prompt.startswith(tokenizer.bos_token)):
        asked = opening + asked
    tokens = [*asked, *answer, tokenizer.eos_token_id]
    return Encoded(tokens, True, numpy.arange(len(tokens)) >= len(asked))


def _by_offsets(offsets: Sequence[tuple[int, int]], answers: Sequence[tuple[int, int]]) -> NDArray[numpy.bool_]:
    """A token counts if any of it lies within an answer."""
    starts, ends = numpy.array(offsets).reshape(-1, 2).T
    return numpy.asarray(numpy.any([(starts < end) & (ends > start) for start, end in answers], axis=0))


def _by_prefixes(ids: list[int], text: str, answers: Sequence[tuple[int, int]], tokenizer: Any) -> NDArray[numpy.bool_]:
    """For a tokenizer that is written in Python, such as ByT5's, and so does not tell where its tokens lie."""

    def tokens_before(end: int) -> int:
        own = tokenizer(text[:end], add_special_tokens=False, verbose=False).input_ids
        shared = min(len(own), len(ids))
        return next((at for at in range(shared) if own[at] != ids[at]), shared)

    counted = numpy.zeros(len(ids), bool)
    for start, end in answers:
        counted[tokens_before(start) : tokens_before(end)] = True
    return counted


def _batched(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """A tokenizer works on a batch with all cores, and needs a few hundred bytes for each token of it."""
    batch: list[Passage] = []
    characters = 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= _CHARACTERS_AT_ONCE or len(batch) == _PASSAGES_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
