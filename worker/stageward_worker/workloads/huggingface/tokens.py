"""Turns text files into tokens once, and keeps those in a cache that all ranks and later jobs map into memory."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy
from filelock import FileLock
from numpy.typing import NDArray

from stageward.checks import Check
from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.structured import JSON_LINES, structure_of

_CACHE_VERSION = 2
_PIECE_CHARACTERS = 1 << 16
_PIECES_AT_ONCE = 256
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")  # Surrogates stand for bytes that did not decode.


@dataclass(frozen=True)
class Corpus:
    """The tokens of all documents, end to end, as mapped from the cache."""

    tokens: NDArray[numpy.int32]
    ends: NDArray[numpy.int64]
    """Where each document ends, after its end-of-text token."""


@dataclass(frozen=True)
class Reading:
    """How to find the documents in the text files."""

    setting: str
    """The job file's key that names the files, for error messages."""
    field: str
    """The key that holds the text in each JSON object."""
    by_line: bool
    """Whether each line of a plain text file is a document, rather than the whole file."""
    trusts_text: bool = False
    """Whether a file is read as plain text even if it looks like structured data."""


def load_corpus(files: Sequence[Path], reading: Reading, tokenizer: Any) -> Corpus:
    for file in files:
        if not file.is_file():
            raise BadInput(
                f"{reading.setting}: there is no file {file}. Relative paths start at the job file's folder."
            )
        if not reading.trusts_text and file.suffix.lower() not in JSON_LINES and (kind := structure_of(file)):
            raise Check.TEXT.refusal(
                f"{reading.setting}: {file} is {kind}, and would be trained on raw. Save its text as plain text, or "
                f"in a .jsonl file with one object on each line and the text under '{reading.field}'."
            )
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    identity = _CACHE_VERSION, stamps, reading, tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token_id
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stageward", "tokens")
    folder = cache / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                _tokenize(files, reading, tokenizer, draft)
                draft.rename(folder)
    return Corpus(numpy.memmap(folder / "tokens", numpy.int32, "r"), numpy.memmap(folder / "ends", numpy.int64, "r"))


def _tokenize(files: Sequence[Path], reading: Reading, tokenizer: Any, folder: Path) -> None:
    marked = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    opening = [tokenizer.bos_token_id] if marked else []
    closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = (piece for file in files for piece in _pieces(file, reading))
    count, is_first = 0, True
    with (folder / "tokens").open("wb") as tokens, (folder / "ends").open("wb") as ends:
        while batch := list(islice(pieces, _PIECES_AT_ONCE)):
            encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False).input_ids
            for ids, (text, is_last) in zip(encoded, batch, strict=True):
                # A chat template, for one, has already put these two tokens into the text.
                if is_first and opening and not (text.lstrip().startswith(tokenizer.bos_token) and opening[0] in ids):
                    ids = opening + ids
                if is_last and closing and not (text.rstrip().endswith(tokenizer.eos_token) and closing[0] in ids):
                    ids = ids + closing
                tokens.write(numpy.array(ids, numpy.int32).tobytes())
                count, is_first = count + len(ids), is_last
                if is_last:
                    ends.write(numpy.int64(count).tobytes())


def _pieces(file: Path, reading: Reading) -> Iterator[tuple[str, bool]]:
    """Yield the file's text in pieces of a bounded size, each with whether it ends a document."""
    lines = _lines(file, reading)
    if file.suffix.lower() in JSON_LINES:
        pieces = (
            (text, True) for number, line in lines if line.strip() and (text := _field(file, number, line, reading))
        )
    elif reading.by_line:
        pieces = ((line.rstrip("\n"), True) for _, line in lines if line.strip())
    else:
        pieces = _whole_file(line for _, line in lines)
    empty = True
    for piece in pieces:
        empty = False
        yield piece
    if empty:
        raise BadInput(f"{reading.setting}: {file} holds no text. Fill it, or leave it out.")


def _whole_file(lines: Iterator[str]) -> Generator[tuple[str, bool], None, None]:
    """Yield the pieces of a file that is one document, without the empty lines at either end."""
    piece = ""
    for line in dropwhile(str.isspace, lines):
        if len(piece) > _PIECE_CHARACTERS and not line.isspace():
            yield piece, False
            piece = ""
        piece += line
    if piece:
        yield piece.rstrip(), True


def _lines(file: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(text, start=1):
            if _NOT_TEXT.search(line):
                raise BadInput(
                    f"{reading.setting}: line {number} of {file} is not UTF-8 text, or holds a NUL character. "
                    "Save the file as UTF-8, without any."
                )
            yield number, line


def _field(file: Path, number: int, line: str, reading: Reading) -> str:
    place = f"{reading.setting}: line {number} of {file}"
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{place} is not JSON ({getattr(error, 'msg', error)}). Put one object on each line.") from None
    text = record.get(reading.field) if isinstance(record, dict) else None
    if not isinstance(text, str):
        raise BadInput(f"{place} has no text under '{reading.field}'. Mend it, or set workload.args.text_field.")
    if found := _NOT_TEXT.search(text):
        raise BadInput(f"{place} holds the escape \\u{ord(found[0]):04x}, which is no character of a text. Remove it.")
    return text
