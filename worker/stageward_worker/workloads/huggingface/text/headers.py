"""Finds the header of a CSV file, and with it the separator."""

import csv
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
"""The separator of a table with one column: a control character that no text holds."""
_LINES_SEARCHED = 50
_BETWEEN_WORDS = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-z])")
_BLANK = re.compile(rf'[{_SEPARATORS}"\s]*|"?sep=."?\s*', re.IGNORECASE)


class UnclearHeader(Exception):
    """It is not clear which line is the header. The message is to follow the file's name."""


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
    """Return the first line that names a `wanted` column under any separator, or else the first that is not blank."""
    numbered = islice(enumerate(lines, start=1), _LINES_SEARCHED)
    filled = [(number, line) for number, line in numbered if not _BLANK.fullmatch(line)]
    texts = [line for _, line in filled]
    first_line = None
    for index, (number, line) in enumerate(filled):
        separator = _best_separator(line, wanted)
        header = Header(_cells(line, separator), separator, _is_spaced(line, separator), number, titles=index)
        first_line = first_line or header
        if not _count_wanted(header.names, wanted):
            continue
        has_next_line = index + 1 < len(texts)
        if len(header.names) == 1 and has_next_line and _names_several(texts[index + 1], wanted):
            continue  # A title may be a word such as "Text".
        if all(_is_title(text, header) for text in texts[:index]):
            return header
        raise UnclearHeader(
            f"begins with {texts[0].strip()!r:.80}, which names no column to train on, though line {number} does. If "
            "that is a title, remove what stands above the header. If it is the header, set workload.args.columns."
        )
    return first_line


def _best_separator(line: str, wanted: Collection[str]) -> str:
    """Return the separator that gives the most wanted names, and of those the one that gives the most cells."""

    def score(separator: str) -> tuple[int, int]:
        names = _cells(line, separator)
        return _count_wanted(names, wanted), len(names)

    return max(_NO_SEPARATOR + _SEPARATORS, key=score)


def _names_several(line: str, wanted: Collection[str]) -> bool:
    return any(_count_wanted(_cells(line, separator), wanted) > 1 for separator in _SEPARATORS)


def _is_title(line: str, header: Header) -> bool:
    """Whether a line above the header fills only one cell of a table that has several columns."""
    filled_cells = [cell for cell in _cells(line, header.separator) if cell]
    return len(filled_cells) == 1 and len(header.names) > 1


def _count_wanted(names: list[str], wanted: Collection[str]) -> int:
    return len([name for name in names if plain_name(name) in wanted])


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=_is_spaced(line, separator)))


def _is_spaced(line: str, separator: str) -> bool:
    return separator in ",;" and f"{separator} " in line
