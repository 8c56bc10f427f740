"""Reads the lines of a text file, and the rows of JSON, CSV, TSV and Parquet files, a few at a time.

`datasets` reads those formats too, but it guesses each column's type, which turns the text `007` into 7 and `NA` into
nothing. It also holds a JSON array in memory whole, and stops at the first bad row without saying which.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from stageward.errors import BadInput
from stageward_worker.extras import require

JSON, TABLES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
SUFFIXES = (".txt", ".text", ".md", *JSON, *TABLES, *PARQUET)
NOT_TEXT = re.compile("[\x00\ud800-\udfff]")  # Surrogates stand for bytes that did not decode.
ROWS_AT_ONCE = 64

_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_NOT_UTF8 = "is not UTF-8 text, or holds a NUL character. Save the file as UTF-8, without any."


class Row(NamedTuple):
    """A row's columns by their names, or what is wrong with it."""

    place: str
    columns: Any = None
    problem: str = ""


def format_of(file: Path) -> str:
    """Return the suffix in lower case, without that of any compression."""
    return (file.with_suffix("") if file.suffix.lower() in _UNPACKERS else file).suffix.lower()


def plain_name(column: object) -> str:
    return str(column).strip().lower()


class DataFile:
    """One file, which is read once."""

    def __init__(self, path: Path, setting: str) -> None:
        self.path, self._setting = path, setting
        self.bytes_read: Callable[[], int] = int

    def lines(self) -> Iterator[str]:
        with self._opened() as data:
            for number, line in enumerate(_decoded(data), start=1):
                if NOT_TEXT.search(line):
                    raise BadInput(f"{self._setting}: line {number} of {self.path} {_NOT_UTF8}")
                yield line

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        """`wanted` are the names of the columns that may matter, in lower case."""
        kind = format_of(self.path)
        if kind in PARQUET:
            return self._parquet(wanted)
        if kind in TABLES:
            return self._table(wanted)
        with self._opened() as data:
            start = data.read(1 << 16).decode("utf-8-sig", "replace").lstrip()
        return self._json_array() if start.startswith("[") else self._json_lines()

    def sample(self, characters: int) -> str:
        with self._opened() as data:
            return _decoded(data).read(characters)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as file:
                self.bytes_read = lambda: self.path.stat().st_size if file.closed else file.tell()
                unpack = _UNPACKERS.get(self.path.suffix.lower())
                yield unpack(file) if unpack else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None) and not isinstance(error, PermissionError):
                raise  # The storage is at fault, which may pass.
            raise BadInput(f"{self._setting}: cannot read {self.path} ({error}). Copy or save it again.") from None

    def _json_lines(self) -> Iterator[Row]:
        for number, line in enumerate(self.lines(), start=1):
            try:
                if line.strip():
                    yield Row(f"line {number}", json.loads(line))
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                yield Row(f"line {number}", problem=f"is not JSON ({cause}). Put one object on each line.")

    def _json_array(self) -> Iterator[Row]:
        require("ijson", self._setting)
        import ijson

        number, items = 0, ijson.sendable_list()
        parser = ijson.items_coro(items, "item", use_float=True)
        with self._opened() as data:
            text = _decoded(data)
            try:
                while piece := text.read(1 << 16):
                    if NOT_TEXT.search(piece):
                        raise BadInput(f"{self._setting}: {self.path} {_NOT_UTF8}")
                    parser.send(piece.encode())
                    for item in items:
                        yield Row(f"row {(number := number + 1)}", item)
                    items.clear()
                parser.close()
            except (ijson.JSONError, UnicodeError) as error:
                cause = str(error).partition("\n")[0].strip(". ")
                yield Row(f"row {number + len(items) + 1}", problem=f"is not JSON ({cause}). Mend the array.")

    def _table(self, wanted: Collection[str]) -> Iterator[Row]:
        """The separator is the one under which the first row has a column that is wanted."""
        csv.field_size_limit(1 << 30)
        lines, skipped = self.lines(), 0
        for first in lines:
            if first.strip(f'{_SEPARATORS}" \n') and not re.fullmatch(r'"?sep=."?\n', first, re.IGNORECASE):
                break
            skipped += 1
        else:
            return

        def fit(separator: str) -> tuple[int, int]:
            names = [plain_name(name).strip('"') for name in next(csv.reader([first], delimiter=separator))]
            return sum(name in wanted for name in names), len(names)

        separator = max(_NO_SEPARATOR + _SEPARATORS, key=fit)
        is_spaced = separator in ",;" and f"{separator} " in first
        reader = csv.reader(chain([first], lines), delimiter=separator, strict=True, skipinitialspace=is_spaced)
        header: list[str] | None = None
        while True:
            place = f"line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield Row(place, problem=f"has a stray quotation mark ({error}). Within quotes, write it twice.")
                continue
            if header is None:
                header = cells
                if twice := [name for name in wanted if list(map(plain_name, header)).count(name) > 1]:
                    raise BadInput(f"{self._setting}: {self.path} has the column '{twice[0]}' twice. Keep one.")
            elif not any(map(str.strip, cells)):
                continue
            elif any(map(str.strip, cells[len(header) :])):
                cure = f"Put text that holds {separator!r} in quotes."
                yield Row(place, problem=f"has {len(cells)} cells under {len(header)} names. {cure}")
            else:
                yield Row(place, dict.fromkeys(header) | dict(zip(header, cells, strict=False)))

    def _parquet(self, wanted: Collection[str]) -> Iterator[Row]:
        require("pyarrow", self._setting)
        import pyarrow.parquet

        with self._opened() as data:
            try:
                file = pyarrow.parquet.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False)
                names, size, done = file.schema_arrow.names, self.path.stat().st_size, 0
                self.bytes_read = lambda: size * done // max(1, file.metadata.num_rows)
                columns = [name for name in names if plain_name(name) in wanted] or names[:1]
                for batch in file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False):
                    for row in batch.to_pylist():
                        yield Row(f"row {(done := done + 1)}", dict.fromkeys(names) | row)
            except pyarrow.ArrowException as error:
                raise BadInput(f"{self._setting}: {self.path} is no sound Parquet file ({error}).") from None


def _decoded(data: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(data, "utf-8-sig", "surrogateescape")
