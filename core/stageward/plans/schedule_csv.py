"""Reads PyTorch's schedule CSV: a row for each rank, with or without transfers."""

import csv
import io
import re
from collections.abc import Iterator

from stageward.errors import BadInput
from stageward.plans.ops import COMPUTE, OP_FORM, Op, parse_op
from stageward.plans.plan import check_size
from stageward.plans.schedule import Schedule
from stageward.plans.validity import Flaw, schedule_flaws, transfer_flaws

_OVERLAP = re.compile(r"\((.*);(.*)\)\s*OVERLAP_F_B", re.IGNORECASE)
_SHARDING = re.compile(r"[0-9]+(UNSHARD|RESHARD|REDUCE_GRAD)[0-9]*", re.IGNORECASE)


def parse_schedule_csv(data: bytes) -> Schedule:
    """Read and check a schedule. Its transfers are checked and then dropped, since lowering places them afresh."""
    rows: list[list[Op]] = []
    places: dict[Op, str] = {}
    for row, cells in _rows(data):
        ops = []
        for column, cell in enumerate(cells, start=1):
            place = f"row {row}, column {column}"
            for op in _parse_cell(cell.strip(), place):
                ops.append(op)
                places[op] = place
        if ops:
            rows.append(ops)
        check_size(len(places))
    schedule = Schedule([[op for op in ops if op.action in COMPUTE] for ops in rows])
    flaw = next(_flaws(schedule, rows), None)
    if flaw:
        cells = [places[op] for op in flaw.ops if op in places]
        raise BadInput(f"{cells[0]}: {flaw.message}" if cells else flaw.message)
    return schedule


def _flaws(schedule: Schedule, rows: list[list[Op]]) -> Iterator[Flaw]:
    yield from schedule_flaws(schedule)
    transfers = [[op for op in ops if op.action not in COMPUTE] for ops in rows]
    if any(transfers):
        yield from transfer_flaws(schedule, transfers)


def _rows(data: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each row, apart from comments and a spreadsheet's `sep=` line."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput("the file is not UTF-8 text. Save it as CSV UTF-8.") from None
    # No op contains a semicolon, a tab or a bar, so each can stand for a comma. Text in parentheses is kept as it is,
    # because an overlap cell such as (0F3;7B1)OVERLAP_F_B has a semicolon of its own.
    text = re.sub(r"(\([^()\n]*\))|[;\t|]", lambda match: match[1] or ",", text)
    try:
        for number, cells in enumerate(csv.reader(io.StringIO(text, newline=None), skipinitialspace=True), start=1):
            if not "".join(cells).strip().lower().startswith(("#", "sep=")):
                yield number, cells
    except csv.Error as error:
        raise BadInput(f"the file is not CSV: {error}.") from None


def _parse_cell(cell: str, place: str) -> Iterator[Op]:
    if not cell or _SHARDING.fullmatch(cell):  # Stageward places its own parameter syncs and reductions.
        return
    overlap = _OVERLAP.fullmatch(cell)
    texts = overlap.groups() if overlap else (cell,)
    for text in texts:
        op = parse_op(text)
        if op is None:
            raise BadInput(f"{place}: {cell!r:.60} is not an op. {OP_FORM} The file takes no header or labels.")
        yield op
