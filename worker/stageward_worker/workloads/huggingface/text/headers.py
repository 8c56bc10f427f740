"""Finds the header of a CSV file, and with it the separator."""

import csv
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LINES_SEARCHED = 50
_BETWEEN_WORDS = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])")
_BLANK = re.compile(rf'[{_SEPARATORS}"\s]*|"?sep=."?\s*', re.IGNORECASE)


class UnclearHeader(Exception):
    """The text goes on from the file's name."""


class Header(NamedTuple):
    """The line that names a table's columns."""

    names: list[str]
    separator: str
    is_spaced: bool
    """Whether a space follows each separator."""
    line: int
    """Its number, from 1."""
    titles: int
    """How many lines of text stand above it."""


@lru_cache(maxsize=1024)
def plain_name(column: object) -> str:
    """Return `system_prompt` for `System Prompt` and for `systemPrompt`."""
    return _BETWEEN_WORDS.sub("_", str(column).strip()).lower()


def find_header(lines: Iterable[str], wanted: Collection[str]) -> Header | None:
    """The header is the first line to name a column that is `wanted`, under any separator, or else the first line."""

    def cells(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=_is_spaced(line, separator)))

    def fit(line: str, separator: str) -> tuple[int, int]:
        names = cells(line, separator)
        return sum(plain_name(name) in wanted for name in names), len(names)

    numbered = islice(enumerate(lines, start=1), _LINES_SEARCHED)
    filled = [(number, line) for number, line in numbered if not _BLANK.fullmatch(line)]
    headers = []
    for titles, (number, line) in enumerate(filled):
        separator = max(_NO_SEPARATOR + _SEPARATORS, key=lambda separator: fit(line, separator))
        header = Header(cells(line, separator), separator, _is_spaced(line, separator), number, titles)
        headers.append(header)
        if not fit(line, separator)[0]:
            continue
        below = (fit(text, each)[0] for _, text in filled[titles + 1 :][:1] for each in _SEPARATORS)
        if len(header.names) == 1 and max(below, default=0) > 1:
            continue  # A title may be a word such as "Text".
        above = [text for _, text in filled[:titles]]
        if all(sum(map(bool, cells(text, separator))) == 1 < len(header.names) for text in above):
            return header
        raise UnclearHeader(
            f"begins with {above[0].strip()!r:.80}, which names no column to train on, though line {number} does. If "
            "that is a title, remove what stands above the header. If it is the header, set workload.args.columns."
        )
    return headers[0] if headers else None


def _is_spaced(line: str, separator: str) -> bool:
    return separator in ",;" and f"{separator} " in line
