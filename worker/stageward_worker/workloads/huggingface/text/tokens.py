"""Tokenises the text once on each node, into a cache that all ranks and later jobs map into memory."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from stageward_worker.workloads.huggingface.text.account import RowCounts
from stageward_worker.workloads.huggingface.text.documents import Documents, Reading
from stageward_worker.workloads.huggingface.text.encoding import encode
from stageward_worker.workloads.huggingface.text.sources import Source, stamp_of

_CACHE_VERSION = 5
_ARRAYS = {"tokens": numpy.int32, "counted": numpy.bool_, "ends": numpy.int64, "answers": numpy.int32}
_TELL_EVERY_S = 0.2
_BLOCK_BYTES = 4 << 20

OnProgress = Callable[[float], object]


@dataclass(frozen=True)
class Corpus:
    """The tokens of all documents, end to end, as mapped from the cache."""

    tokens: NDArray[numpy.int32]
    counted: NDArray[numpy.bool_]
    """Whether each token counts in the loss."""
    ends: NDArray[numpy.int64]
    """Where each document ends, after its end-of-text token."""
    answers: NDArray[numpy.int32]
    """For each conversation, the places within it of the first and the last token that counts. A text has zeros."""
    conversations: int
    largest_token: int
    digest: str
    """A hash of the arrays, which tells this data from any other, whatever files it has come from."""
    counts: RowCounts


def load_corpus(
    sources: Sequence[Source], reading: Reading, tokenizer: Any, on_progress: OnProgress = lambda share: None
) -> Corpus:
    """`on_progress` is called whenever the work has advanced, here or in the rank that this one waits for."""
    identity = _CACHE_VERSION, [stamp_of(source) for source in sources], reading, _identity_of(tokenizer)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stageward", "tokens")
    folder = cache / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with _our_turn(folder, on_progress) as tell:
            if not folder.exists():
                _tokenize(Documents(sources, reading, tokenizer), tokenizer, folder, tell)
    arrays: Any = {name: _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()}
    arrays["answers"] = arrays["answers"].reshape(-1, 2)
    summary = json.loads((folder / "summary.json").read_bytes())
    return Corpus(**arrays, **summary | {"counts": RowCounts(**summary["counts"])})


def _identity_of(tokenizer: Any) -> tuple[object, ...]:
    if tokenizer.is_fast:
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        rules = type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.init_kwargs
    return rules, tokenizer.special_tokens_map, tokenizer.chat_template


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return numpy.memmap(path, dtype, "r") if path.stat().st_size else numpy.zeros(0, dtype)


@contextmanager
def _our_turn(folder: Path, on_progress: OnProgress) -> Iterator[Callable[[Callable[[], float]], None]]:
    """Wait for any other process that tokenises the same. Yield the way to tell this one's progress to all."""
    lock, progress = FileLock(folder.with_suffix(".lock")), folder.with_suffix(".progress")
    heard, told_at = "", 0.0

    def tell(share_done: Callable[[], float]) -> None:
        nonlocal told_at
        if (now := time.monotonic()) - told_at > _TELL_EVERY_S:
            told_at, share = now, share_done()
            progress.write_text(f"{share} {now}")
            on_progress(share)

    while not lock.is_locked:
        try:
            lock.acquire(_TELL_EVERY_S)
        except Timeout:
            with suppress(OSError, ValueError):
                if heard != (heard := progress.read_text()):
                    on_progress(float(heard.partition(" ")[0]))
    try:
        yield tell
    finally:
        progress.unlink(missing_ok=True)
        lock.release()


def _tokenize(documents: Documents, tokenizer: Any, folder: Path, tell: Callable[[Callable[[], float]], None]) -> None:
    """The files have no names until they are whole, so a rank that is killed leaves nothing behind."""
    count = conversations = largest = 0
    digest = hashlib.sha256()
    with ExitStack() as stack:
        files = {name: stack.enter_context(tempfile.TemporaryFile(dir=folder.parent)) for name in _ARRAYS}

        def write(name: str, values: Any) -> None:
            data = numpy.asarray(values, _ARRAYS[name]).tobytes()
            files[name].write(data)
            digest.update(data)

        for tokens, is_last, counted in encode(documents.passages(lambda: tell(documents.share_read)), tokenizer):
            write("tokens", tokens)
            write("counted", numpy.ones(len(tokens)) if counted is None else counted)
            count, largest = count + len(tokens), max([largest, *tokens])
            if is_last:
                write("ends", count)
                places = [0] if counted is None else counted[1:].nonzero()[0] + 1
                write("answers", (places[0], places[-1]) if len(places) else (len(tokens),) * 2)
                conversations += counted is not None
        summary = {
            "conversations": conversations,
            "largest_token": largest,
            "digest": digest.hexdigest()[:16],
            "counts": vars(documents.counts),
        }
        _publish(files, summary, folder, lambda: tell(lambda: 1.0))


def _publish(files: Mapping[str, IO[bytes]], summary: object, folder: Path, on_block: Callable[[], object]) -> None:
    draft = folder.with_suffix(".draft")
    try:
        draft.mkdir(exist_ok=True)
        for name, file in files.items():
            file.seek(0)
            with (draft / name).open("wb") as copy:
                while block := file.read(_BLOCK_BYTES):
                    copy.write(block)
                    on_block()
                copy.flush()
                os.fsync(copy.fileno())
            file.truncate(0)
        (draft / "summary.json").write_text(json.dumps(summary))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
