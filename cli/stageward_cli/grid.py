"""Draws a simulated step as text: a row for each rank, and time from left to right."""

from collections.abc import Iterator

from rich.text import Text

from stageward.plans.ops import COMPUTE, Op
from stageward.plans.simulator import Simulation

_STYLES = {"F": "black on bright_blue", "B": "black on green", "I": "black on cyan", "W": "black on yellow"}
MAX_ROWS = 32


def draw_grid(simulation: Simulation, width: int) -> Iterator[Text]:
    """Yield the rows, scaled to `width` columns. Each op shows as much of its name as fits, and a dot is idle time."""
    ranks = len(simulation.ranks)
    spans = [
        (rank, op, start, end)
        for rank, op, _, start, end in simulation.spans
        if isinstance(op, Op) and op.action in COMPUTE
    ]
    margin = len(f"rank {ranks - 1} ")
    scale = (width - margin) / (max(end for *_, end in spans) or 1)
    rows = [Text(f"rank {rank}".ljust(margin)) for rank in range(min(ranks, MAX_ROWS))]
    for rank, op, start, end in spans:
        if rank >= len(rows):
            continue
        row = rows[rank]
        row.append("." * (margin + round(start * scale) - len(row)), "dim")
        cells = margin + round(end * scale) - len(row)
        if cells > 0:
            row.append(_label(op, cells).ljust(cells), _STYLES[op.action])
    for row in rows:
        yield row.append("." * (width - len(row)), "dim")
    if ranks > MAX_ROWS:
        yield Text(f"and {ranks - MAX_ROWS} more ranks; --trace shows them all")


def _label(op: Op, cells: int) -> str:
    """Return the longest form of the op's name that leaves a cell free, or else its letter."""
    for text in (str(op), f"{op.action}{op.microbatch}"):
        if len(text) < cells:
            return text
    return op.action
