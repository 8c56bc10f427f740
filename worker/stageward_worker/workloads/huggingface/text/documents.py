"""Turns the sources into documents, each a text or a conversation, and gathers what is wrong with their rows."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

from stageward.checks import Check
from stageward.errors import BadInput
from stageward_worker.workloads.huggingface.text import rows
from stageward_worker.workloads.huggingface.text.chat import BadRow, ChatTemplate
from stageward_worker.workloads.huggingface.text.rows import DataFile, Row, format_of, plain_name
from stageward_worker.workloads.huggingface.text.sources import Source, Split
from stageward_worker.workloads.huggingface.text.structured import SAMPLE_CHARACTERS, structure_of

_PASSAGE_CHARACTERS = 1 << 16
_PROBLEMS_SHOWN = 10
_OF_CONVERSATIONS = "messages", "system", "prompt", "completion", "tools", "chat_template_kwargs"
_OTHER_LAYOUTS = {
    "instruction": "For Alpaca's layout, put 'instruction' and any 'input' in 'prompt', and 'output' in 'completion'.",
    "conversations": "For ShareGPT's layout, make that 'messages', each with a 'role' and a 'content'.",
}


@dataclass(frozen=True)
class Reading:
    """How to find the documents in the sources."""

    setting: str
    """The job file's key that names them, for error messages."""
    field: str
    """The column that holds the text."""
    by_line: bool
    """Whether each line of a plain text file is a document, rather than the whole file."""
    trusts_text: bool = False
    """Whether a file is read as plain text even if it looks like structured data."""


class Passage(NamedTuple):
    """A document, or some of a long one."""

    text: str
    is_last: bool = True
    answers: Sequence[tuple[int, int]] | None = None
    """For a conversation, where in the text each stretch that counts in the loss starts and ends."""


class Documents:
    """Goes through the sources once. After a bad row it yields nothing more, but looks for others to report."""

    def __init__(self, sources: Sequence[Source], reading: Reading, tokenizer: Any) -> None:
        self._sources, self._reading, self._template = sources, reading, ChatTemplate(tokenizer)
        self._wanted = {plain_name(reading.field), *_OF_CONVERSATIONS}
        self._sizes = [each.rows.data.nbytes if isinstance(each, Split) else each.stat().st_size for each in sources]
        self._bytes_before = 0
        self._bytes_read: Callable[[], int] = int
        self._problems: list[str] = []
        self.warnings: dict[str, None] = {}

    def share_read(self) -> float:
        return min(1.0, (self._bytes_before + self._bytes_read()) / max(1, sum(self._sizes)))

    def passages(self, on_row: Callable[[], object] = tuple) -> Iterator[Passage]:
        """`on_row` is called for each passage that is read, whether or not it is yielded."""
        for source, size in zip(self._sources, self._sizes, strict=True):
            found = len(self._problems)
            is_empty = True
            for passage in self._of_split(source, size) if isinstance(source, Split) else self._of_file(source):
                is_empty = False
                on_row()
                if not self._problems:
                    yield passage
            if is_empty and len(self._problems) == found:
                self._note(
                    f"{source.name if isinstance(source, Split) else source} holds no text. Fill it, or leave it out."
                )
            self._bytes_before, self._bytes_read = self._bytes_before + size, int
        if self._problems:
            raise BadInput("\n".join(self._problems))

    def _note(self, problem: str) -> None:
        if len(self._problems) == _PROBLEMS_SHOWN:
            raise BadInput("\n".join([*self._problems, "There are more."]))
        self._problems.append(f"{self._reading.setting}: {problem}")

    def _of_split(self, split: Split, size: int) -> Iterator[Passage]:
        names, done = split.rows.column_names, 0
        self._bytes_read = lambda: size * done // max(1, len(split.rows))
        table = split.rows.select_columns([name for name in names if plain_name(name) in self._wanted] or names[:1])
        found = (Row(f"row {(done := done + 1)}", dict.fromkeys(names) | row) for row in table.with_format(None))
        return self._of_rows(split.name, found, is_table=True)

    def _of_file(self, path: Any) -> Iterator[Passage]:
        file, reading, kind = DataFile(path, self._reading.setting), self._reading, format_of(path)
        self._bytes_read = lambda: file.bytes_read()
        if kind in (*rows.JSON, *rows.PARQUET) or (kind in rows.TABLES and not reading.trusts_text):
            return self._of_rows(str(path), file.rows(self._wanted), is_table=kind not in rows.JSON)
        if not reading.trusts_text and (structure := structure_of(kind, file.sample(SAMPLE_CHARACTERS))):
            raise Check.TEXT.refusal(
                f"{reading.setting}: {path} is {structure}, and would be trained on raw. Save it as plain text, or as "
                "a file that ends in .jsonl, .json, .csv, .tsv or .parquet."
            )
        if reading.by_line:
            return (Passage(line.rstrip("\n")) for line in file.lines() if line.strip())
        return _whole_file(file.lines())

    def _of_rows(self, name: str, found: Iterator[Row], *, is_table: bool) -> Iterator[Passage]:
        """All rows of a table have the same columns, so one that it lacks is reported once."""
        for place, columns, problem in found:
            try:
                if problem:
                    raise BadRow(problem)
                if passage := self._passage_of(columns, is_table):
                    yield passage
            except _NoColumn as error:
                self._note(f"{name} {error}" if is_table else f"{place} of {name} {error}")
                if is_table:
                    return
            except BadRow as error:
                self._note(f"{place} of {name} {error}")

    def _passage_of(self, columns: Any, is_table: bool) -> Passage | None:
        """Return None for a row that is empty."""
        if not isinstance(columns, dict):
            raise BadRow('is no object with keys. Give each row as one, such as {"text": "..."}.')
        field, row = self._reading.field, {plain_name(name): value for name, value in columns.items()}
        text, is_usual = columns.get(field, row.get(plain_name(field))), plain_name(field) == "text"
        is_pair = "prompt" in row and "completion" in row
        if plain_name(field) not in row and not (is_usual and ("messages" in row or is_pair)):
            others = ", nor 'messages', nor 'prompt' and 'completion'" * is_usual
            advice = next((_OTHER_LAYOUTS[name] for name in row if name in _OTHER_LAYOUTS), "")
            raise _NoColumn(
                f"has no text under '{field}'{others}. Its columns are: {', '.join(map(str, columns)):.400}. "
                + (advice or "Rename one, or set workload.args.text_field.")
            )
        options = {key: row[key] for key in ("system", "tools", "chat_template_kwargs") if row.get(key)}
        if isinstance(text, list) or (text and plain_name(field) == "messages"):
            passage = self._conversation([], _listed(text), options)
        elif isinstance(text, str) and text:
            if is_usual and (row.get("messages") or (row.get("prompt") and row.get("completion"))):
                self.warnings[
                    f"{self._reading.setting}: rows hold both 'text' and a conversation, so all of 'text' is trained "
                    "on. To train on the answers alone, drop that column, or set 'text_field: messages'."
                ] = None
            passage = Passage(text)
        elif is_usual and row.get("messages"):
            passage = self._conversation([], _listed(row["messages"]), options)
        elif is_usual and is_pair and (row["prompt"] or row["completion"]):
            prompt, completion = _turns(row, "prompt", "user"), _turns(row, "completion", "assistant")
            passage = self._conversation(prompt, completion, options)
        elif text == "" or (is_table and text is None):
            return None
        else:
            field, text = (
                ("messages", row["messages"]) if plain_name(field) not in row and "messages" in row else (field, text)
            )
            raise BadRow(f"has no text under '{field}', but {text!r:.40}. Mend it, or set workload.args.text_field.")
        if found := rows.NOT_TEXT.search(passage.text):
            raise BadRow(f"holds the escape \\u{ord(found[0]):04x}, which is no character of a text. Remove it.")
        return passage

    def _conversation(self, given: list[Any], learnt: list[Any], options: dict[str, Any]) -> Passage:
        """Only the assistant's turns among those that are `learnt` count."""
        has_system = any(isinstance(turn, dict) and turn.get("role") == "system" for turn in (*given, *learnt))
        if "system" in options and not has_system:
            given = [{"role": "system", "content": options["system"]}, *given]
        tools = _listed(options["tools"]) if "tools" in options else None
        extras = options.get("chat_template_kwargs")
        variables = {"tools": tools} | (extras if isinstance(extras, dict) else {})
        text, answers = self._template.render([*given, *learnt], len(given), variables)
        return Passage(text, answers=answers)


class _NoColumn(BadRow):
    """The row has none of the columns that could be trained on."""


def _listed(value: Any) -> list[Any]:
    """A table's cell holds a list as JSON."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        raise BadRow(f"has {value!r:.40} where a list should be. In a table, write the list as JSON.")
    return items


def _turns(row: dict[str, Any], column: str, role: str) -> list[Any]:
    if not row[column]:
        raise BadRow(f"has no {column}. Fill it in, or remove the row.")
    return row[column] if isinstance(row[column], list) else [{"role": role, "content": row[column]}]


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
