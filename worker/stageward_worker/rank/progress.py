"""Where a rank is. Training only sets fields here; the reporter reads them at its own pace."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from stageward.plan import Entry
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase


class Watchable(Protocol):
    bytes: int

    def query(self) -> tuple[bool, bool]:
        """Whether it has started, and whether it has finished."""


class Round(NamedTuple):
    """One run of an op list. `tasks` grows as the ops are issued."""

    number: int
    entries: Sequence[Entry]
    tasks: Sequence[Watchable]
    evaluating: bool = False


class Progress:
    """The progress of one order."""

    def __init__(self, order: pb.Order) -> None:
        self.order = order
        self.phase = Phase.STARTING
        self.step = 0
        self.round = Round(0, (), ())
        self.meeting: pb.Meeting | None = None
        self.joined: Counter[str] = Counter()
        self.saving_step = 0
        self.link_error = self.save_error = ""
        self.findings = pb.Report()
        """The parts of the report that are results. Replaced whole, never changed, as another thread reads it."""

    def note(self, **fields: object) -> None:
        update = pb.Report(**fields)  # type: ignore[arg-type]
        findings = pb.Report()
        findings.CopyFrom(self.findings)
        for field in fields:
            findings.ClearField(field)
        findings.MergeFrom(update)
        self.findings = findings

    def begin_round(self, entries: Sequence[Entry], tasks: Sequence[Watchable], *, evaluating: bool) -> None:
        self.round = Round(self.round.number + 1, entries, tasks, evaluating)

    @contextmanager
    def meet(self, group: str, purpose: str, members: Sequence[int] = (), size: int = 0) -> Iterator[None]:
        """Mark a wait for other ranks. All members enter a group's meetings in the same order."""
        self.joined[group] += 1
        self.meeting = pb.Meeting(group=group, purpose=purpose, members=members, bytes=size)
        try:
            yield
        finally:
            self.meeting = None


def stream_positions(current: Round) -> list[pb.Position]:
    """The last op started and the last finished on each stream. On CUDA this asks the device, and can hang."""
    lanes: dict[str, list[int]] = {}
    for index, entry in enumerate(current.entries[: len(current.tasks)]):
        lanes.setdefault(entry.stream, []).append(index)
    positions = []
    for stream, lane in lanes.items():
        head = bisect_left(lane, True, key=lambda index: not current.tasks[index].query()[1])
        finished = str(current.entries[lane[head - 1]].op) if head else ""
        position = pb.Position(stream=stream, started=finished, finished=finished)
        if head < len(lane) and (task := current.tasks[lane[head]]).query()[0]:
            position.started, position.bytes = str(current.entries[lane[head]].op), task.bytes
        positions.append(position)
    return positions
