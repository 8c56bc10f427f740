"""Prints results on standard output (`show`) and progress on standard error (`say`).

Text may come from users or ranks, so it is never read as Rich markup.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from stageward_coordinator.tokens import Tokens

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Return `text` without the escape sequences and control characters by which it could drive a terminal."""
    return _CONTROLS.sub("", re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text))


def say(text: str, style: str | None = None) -> None:
    err.print(plain(text), style=style)


def dashboard_link(url: str, job: str, token: str) -> str:
    """The link to a job's page, for `say`. Only a terminal gets the operator's `token`, and a log gets the viewer's."""
    # Rich's own `is_terminal` would obey FORCE_COLOR, which CI logs often have.
    shown = token if err.file.isatty() else Tokens(token).by_role["viewer"]
    return f"{url}/jobs/{job}#token={shown}"


def show(text: str) -> None:
    out.print(plain(text))


def show_json(value: object) -> None:
    sys.stdout.write(json.dumps(value) + "\n")
    sys.stdout.flush()


def show_either(value: object, text: str, *, as_json: bool) -> None:
    if as_json:
        show_json(value)
    else:
        show(text)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else str(cell)) for cell in row))
    # Away from a terminal, Rich would fold the table into 80 columns.
    console = out if out.is_terminal else Console(markup=False, highlight=False, emoji=False, width=400)
    console.print(table)


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 rank" or "2 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    """Return the time as H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
