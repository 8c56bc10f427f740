"""Recognises structured data in a file that would be read as plain text, with its keys, headers and separators."""

import csv
import re
from collections.abc import Sequence

SAMPLE_CHARACTERS = 1 << 16

_BY_SUFFIX = {
    "a table": ".psv .tab .feather .orc .avro .xls .xlsx .ods .db .sqlite",
    "an image": ".png .jpg .jpeg .gif .webp .bmp .tif .tiff",
    "compressed": ".gz .bz2 .xz .zst .zip .tar .tgz .7z",
    "structured data": ".xml .yaml .yml .toml .json5 .pkl .pt .npy .npz",
}
_OBJECT_BEGINS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_ARRAY_BEGINS = re.compile(r'\s*\[\s*"([^"\\\n]|\\.)*"\s*(,\s*"|\]\s*$)')
_COLUMN_NAME = re.compile(r"([^\W\d][\w.-]{0,30}( [\w(][\w()-]{0,30}){0,2})?")
_SAMPLE_ROWS = 8


def structure_of(suffix: str, sample: str) -> str | None:
    """Say what kind of structured data a file is, by its name or else by its first lines. Plain text is none."""
    for kind, suffixes in _BY_SUFFIX.items():
        if suffix in suffixes.split():
            return kind
    if _OBJECT_BEGINS.match(sample) or _ARRAY_BEGINS.match(sample):
        return "JSON"
    lines = sample.splitlines()
    if len(sample) == SAMPLE_CHARACTERS:
        lines.pop()  # The sample may end within this line.
    if any(_is_table(lines, separator) for separator in ",\t;|"):
        return "a table"
    return None


def _is_table(lines: Sequence[str], separator: str) -> bool:
    """Whether a header of column names comes first, and the next rows have as many cells.

    Prose has no tabs within its lines, so a few rows of those need no header.
    """
    records = [record for record in csv.reader(lines, delimiter=separator) if record]
    if not records:
        return False
    header, *rows = records[:_SAMPLE_ROWS]
    is_indented = not any(row[0].strip() for row in rows)
    if len(header) < 2 or is_indented or any(len(row) != len(header) for row in rows):
        return False
    if separator == "\t" and len(rows) > 2:
        return True
    return all(header[1:]) and all(map(_COLUMN_NAME.fullmatch, header))  # pandas leaves its index column unnamed.
