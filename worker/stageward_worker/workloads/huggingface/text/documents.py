"""Turns the sources into documents, each a text or a conversation, and gathers what is wrong with their rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.spec.finetuning import Columns
from stageward_worker.workloads.huggingface.text import rows
from stageward_worker.workloads.huggingface.text.account import RowCounts, first_few
from stageward_worker.workloads.huggingface.text.chat import ChatTemplate, Span
from stageward_worker.workloads.huggingface.text.headers import plain_name
from stageward_worker.workloads.huggingface.text.layouts import Content, Layouts
from stageward_worker.workloads.huggingface.text.rows import BadRow, DataFile, Row, format_of, rows_of_table
from stageward_worker.workloads.huggingface.text.sources import Source, Split, name_of
from stageward_worker.workloads.huggingface.text.splits import splits_named_in, usual_name
from stageward_worker.workloads.huggingface.text.structured import SAMPLE_CHARACTERS, structure_of

_PASSAGE_CHARACTERS = 1 << 16
_NO_SPLIT = "has no column 'split', and no file is named for the split '{}'. Leave workload.args.split out."
_PLAIN_TEXT = "plain text"
_MOST_FAULTS = 10
_MOST_BAD_ROWS = 1000


@dataclass(frozen=True)
class Reading:
    """How to find the documents in the sources."""

    setting: str
    """The job file's key that names them, for error messages."""
    by_line: bool
    """Whether each line of a plain text file is a document, rather than the whole file."""
    columns: Columns = field(default_factory=Columns)
    trusts_text: bool = False
    """Whether a file is read as plain text even if it looks like structured data."""
    split: str | None = None
    """If this is set, a row is left out if its column `split` names another."""
    needs_split: bool = False
    """Whether only that column can give the split, as no file's name does."""
    day: date | None = None
    """The day that the chat template takes for today."""


class Passage(NamedTuple):
    """A document, or some of a long one."""

    text: str
    is_last: bool = True
    answers: Sequence[Span] | None = None
    """For a conversation, where in the text each stretch that counts in the loss starts and ends."""
    prompt: str | None = None
    """If the model has no chat template: what comes before `text`, and does not count."""


class Documents:
    """Goes through the sources once. After a bad row it yields nothing more, but looks for others to report."""

    def __init__(self, sources: Sequence[Source], reading: Reading, tokenizer: Any) -> None:
        self._sources = sources
        self._reading = reading
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, reading.day)
        self._layouts = Layouts(reading.columns)
        self._sizes = [each.rows.data.nbytes if isinstance(each, Split) else each.stat().st_size for each in sources]
        self._bytes_before = 0
        self._bytes_read: Callable[[], int] = int
        self._faults = _Faults(reading.setting)
        self.counts = RowCounts()

    def share_read(self) -> float:
        return min(1.0, (self._bytes_before + self._bytes_read()) / max(1, sum(self._sizes)))

    def passages(self, on_row: Callable[[], object] = tuple) -> Iterator[Passage]:
        """`on_row` is called for each passage that is read, whether or not it is yielded."""
        for source, size in zip(self._sources, self._sizes, strict=True):
            name, bad_rows, documents = name_of(source), self._faults.bad_rows, 0
            for passage in self._of_split(source, size) if isinstance(source, Split) else self._of_file(source):
                documents += passage.is_last
                on_row()
                if not self._faults.bad_rows:
                    yield passage
            if not documents and self._faults.bad_rows == bad_rows:
                self._faults.add(name, BadRow("holds no text to train on. Fill it, or leave it out."))
            self.counts.files[name] = self.counts.files.get(name, 0) + documents
            self._bytes_before += size
            self._bytes_read = int
        self._faults.refuse_any()
        unseen = self._layouts.never_seen
        if unseen and self.counts.layouts.keys() != {_PLAIN_TEXT}:
            raise BadInput(
                f"{self._reading.setting}: no row has the column '{min(unseen)}'. Mend workload.args.columns."
            )

    def _of_split(self, split: Split, size: int) -> Iterator[Passage]:
        done = 0
        self._bytes_read = lambda: size * done // max(1, len(split.rows))
        for passage in self._of_rows(split.name, rows_of_table(split.rows)):
            done += 1
            yield passage

    def _of_file(self, path: Path) -> Iterator[Passage]:
        file, reading, kind = DataFile(path, self._reading.setting), self._reading, format_of(path)
        self._bytes_read = lambda: file.bytes_read()
        if kind in (*rows.JSON, *rows.COLUMNAR) or (kind in rows.SEPARATED and not reading.trusts_text):
            yield from self._of_rows(str(path), file.rows(self._layouts.wanted))
            self.counts.left_out += file.left_out
            return
        if reading.needs_split:
            raise BadInput(f"{reading.setting}: {path} {_NO_SPLIT.format(reading.split)}")
        if not reading.trusts_text and (structure := structure_of(kind, file.sample(SAMPLE_CHARACTERS))):
            raise Check.TEXT.refusal(
                f"{reading.setting}: {path} is {structure}, and would be trained on raw. Save it as plain text, or as "
                "a file that ends in .jsonl, .json, .csv, .tsv or .parquet."
            )
        lines = (Passage(line.rstrip("\n")) for line in file.lines() if line.strip())
        for passage in lines if reading.by_line else _whole_file(file.lines()):
            self.counts.layouts[_PLAIN_TEXT] += passage.is_last
            yield passage

    def _of_rows(self, name: str, found: Iterator[Row]) -> Iterator[Passage]:
        for place, columns, problem in found:
            try:
                if problem:
                    raise problem
                if passage := self._passage_of(columns):
                    yield passage
            except BadRow as fault:
                self._faults.add(name, fault, place)

    def _passage_of(self, columns: Any) -> Passage | None:
        """Return None for a row that is left out."""
        if self._is_of_another_split(columns):
            self.counts.left_out[f"its split is not '{self._reading.split}'"] += 1
            return None
        content = self._layouts.content_of(columns)
        if content is None:
            self.counts.left_out["it is empty"] += 1
            return None
        passage = self._rendered(content)
        if found := rows.NOT_TEXT.search(f"{passage.prompt}{passage.text}"):
            raise BadRow(f"holds the escape \\u{ord(found[0]):04x}, which is no character of a text. Remove it.")
        self.counts.layouts[", ".join(content.used)] += 1
        self.counts.unused_columns.update(content.unused)
        return passage

    def _is_of_another_split(self, columns: Any) -> bool:
        if not (self._reading.split and isinstance(columns, dict)):
            return False
        ignored = set(map(plain_name, self._reading.columns.ignore or ()))
        split = self._reading.split
        name = next((str(value) for key, value in columns.items() if value and plain_name(key) == "split"), None)
        if name is None or "split" in ignored:
            if self._reading.needs_split and any(columns.values()):
                raise BadRow(_NO_SPLIT.format(split))
            return False
        named = splits_named_in(name, split)
        if not (named or self._reading.needs_split):
            raise BadRow(
                "has the split {found}, which may be held out. To choose a split, set workload.args.split. To train "
                "on all, list the column 'split' under workload.args.columns.ignore.",
                name,
            )
        return named != {usual_name(split)}

    def _rendered(self, content: Content) -> Passage:
        if content.text is not None:
            return Passage(content.text)
        if content.is_pair and not (self._tokenizer.chat_template or any(content.variables.values())):
            *asked, answer = (turn["content"] for turn in content.turns)
            return Passage(answer, prompt="\n\n".join(asked))
        text, answers = self._template.render(content.turns, content.first_learnt, content.variables)
        return Passage(text, answers=answers)


class _Faults:
    """What is wrong with the rows so far. A fault that several rows share is said once."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._first: dict[str, str] = {}
        self._others: dict[str, list[str]] = {}
        self._first_file: dict[str, str] = {}
        self.bad_rows = 0

    def add(self, file: str, error: BadRow, place: str = "") -> None:
        whole_place = f"{place} of {file}" if place else file
        if error.fault in self._first:
            self._others[error.fault].append(place if file == self._first_file[error.fault] else whole_place)
        else:
            self._first[error.fault] = f"{self._setting}: {whole_place} {error}"
            self._first_file[error.fault] = file
            self._others[error.fault] = []
        self.bad_rows += 1
        if len(self._first) > _MOST_FAULTS or self.bad_rows == _MOST_BAD_ROWS:
            self.refuse_any("The rest has not been read.")

    def refuse_any(self, *last: str) -> None:
        lines = [
            f"{text} The same goes for {first_few(self._others[fault])}." if self._others[fault] else text
            for fault, text in self._first.items()
        ]
        if lines:
            raise BadInput("\n".join([*lines, *last]))


def _whole_file(lines: Iterator[str]) -> Iterator[Passage]:
    """Yield the passages of a file that is one document, without the empty lines at either end."""
    passage = ""
    for line in dropwhile(str.isspace, lines):
        if len(passage) > _PASSAGE_CHARACTERS and not line.isspace():
            yield Passage(passage, is_last=False)
            passage = ""
        passage += line
    if passage:
        yield Passage(passage.rstrip())
