"""A step's timeline, simulated or measured, in the Chrome trace format that Perfetto opens."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from stageward.plans.ops import COMPUTE, SENDS, Op


class Span(NamedTuple):
    """The time during which one op or collective ran on a stream of a rank."""

    rank: int
    op: Op | str
    """The op, or the label of a collective, which is not an op of the plan."""
    stream: str
    start: float
    end: float


def perfetto_trace(spans: Iterable[Span], microseconds_per_unit: float, replicas: int = 1) -> dict[str, Any]:
    """Build a trace with a process for each rank, a track for each stream, and an arrow from send to receive.

    `replicas` is how many ranks run each list of the plan. It keeps each arrow within its own pipeline.
    """
    tracks: dict[tuple[int, str], list[Span]] = {}
    for span in spans:
        tracks.setdefault((span.rank, span.stream), []).append(span)
    origin = min(track[0].start for track in tracks.values())
    events: list[dict[str, Any]] = []
    arrows: dict[tuple[int, Op], dict[Op, dict[str, Any]]] = {}
    for number, ((rank, stream), track) in enumerate(sorted(tracks.items()), start=1):
        place = {"pid": rank + 1, "tid": number}
        events.append({"ph": "M", "name": "process_name", **place, "args": {"name": f"rank {rank}"}})
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": stream}})
        # Simulated transfers can overlap on a stream, but slices on a track may not.
        limits = [*(span.start for span in track[1:]), track[-1].end]
        for (_, op, _, start, end), limit in zip(track, limits, strict=True):
            start_us = (start - origin) * microseconds_per_unit
            length_us = max(0.0, min(end, limit) - start) * microseconds_per_unit
            events.append({"ph": "X", "name": str(op), "cat": _category(op), "ts": start_us, "dur": length_us, **place})
            if isinstance(op, str) or op.action in COMPUTE:
                continue
            if op.action in SENDS:
                send = op
                arrow_end = {"ph": "s", "ts": start_us, **place}
            else:
                send = op.partner
                arrow_end = {"ph": "f", "bp": "e", "ts": start_us + length_us * 0.99, **place}
            arrows.setdefault((rank % replicas, send), {})[op] = arrow_end
    for number, ((_, send), ends) in enumerate(arrows.items(), start=1):
        events.extend({"name": str(send), "cat": "transfer", "id": number, **end} for end in ends.values())
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _category(op: Op | str) -> str:
    if isinstance(op, str):
        return "collective"
    return "compute" if op.action in COMPUTE else "transfer"
