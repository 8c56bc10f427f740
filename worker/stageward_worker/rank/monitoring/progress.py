"""Where a rank is. Training only sets fields here; the reporter reads them at its own pace."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from stageward.plans.ops import COMPUTE
from stageward.plans.plan import Entry
from stageward.streams import CollectiveKind
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from stageward_worker.interprocess.step_marker import StepMarker
from stageward_worker.interprocess.traffic import Traffic


class Watchable(Protocol):
    """The part of a back end's `Task` that monitoring reads. It is repeated here, as `comm` may not be imported."""

    issued: bool
    bytes: int

    def query(self) -> tuple[bool, bool]:
        """Whether it has started, and whether it has finished."""

    def span(self) -> tuple[float, float]: ...


class Collective(NamedTuple):
    """Describes one collective for the reports and the timeline."""

    kind: CollectiveKind
    purpose: str
    group: str
    members: Sequence[int]
    number: int
    """Its place among the collectives of its group, from 1. It is the same on every member."""
    bytes: int
    stream: str


class CollectiveTask(NamedTuple):
    """A task that runs a collective, or that blocks the default stream until one is over, or both."""

    collective: Collective
    runs: bool
    blocks: bool
    task: Watchable


class CollectiveLog:
    """The collective tasks of one step, in the order of their issue. Training appends, and the reporter samples."""

    def __init__(self) -> None:
        self.listed: list[CollectiveTask] = []
        self._over = 0
        """How many of the first tasks are known to have finished, and need not be queried again."""
        self._joined: dict[str, int] = {}

    def sample(self) -> pb.Report:
        """Return a partial report that says which collectives have started, and which the default stream waits in."""
        blocked, running = None, False
        for index, (collective, runs, blocks, task) in enumerate(self.listed[self._over :], self._over):
            started, finished = task.query()
            if started and runs:
                self._joined[collective.group] = max(collective.number, self._joined.get(collective.group, 0))
            if started and blocks and not finished:
                blocked = collective
            running |= started and runs and not finished
            self._over += finished and index == self._over
        report = pb.Report(joined=self._joined, collective_running=running)
        if blocked:
            # What it waits for may be queued behind an earlier one, which is then what the others have to join.
            number = min(blocked.number, self._joined.get(blocked.group, blocked.number))
            report.waiting_in.MergeFrom(
                pb.CollectiveWait(
                    group=blocked.group,
                    purpose=blocked.purpose,
                    members=blocked.members,
                    number=number,
                    bytes=blocked.bytes,
                )
            )
        return report


class Round(NamedTuple):
    """One run of an op list. `tasks` grows as the ops are issued."""

    number: int
    entries: Sequence[Entry]
    tasks: Sequence[Watchable]
    evaluating: bool = False
    prelude: Watchable | None = None
    """Ends when the default stream has done all that came before the list, such as the last step's update."""


class LongWork(NamedTuple):
    """Work within a phase that has no time limit as long as it advances, such as tokenising."""

    phase: Phase
    share_done: float
    advances: int


class Progress:
    """How far a rank has got with one order. Each order gets a new one."""

    def __init__(self, order: pb.Order, marker: StepMarker | None = None) -> None:
        self._marker = marker
        self.attempt, self.kind = order.attempt, order.kind
        self.phase = Phase.STARTING
        self.step = 0
        self.round = Round(0, (), ())
        self.waiting_in: pb.CollectiveWait | None = None
        self.joined: Counter[str] = Counter()
        """How many collectives of each group the rank has entered, apart from those still in `collectives`."""
        self.collectives = CollectiveLog()
        self.saving_step = 0
        self.long_work: LongWork | None = None
        self.link_error = ""
        self.traffic = Traffic()
        self.results = pb.Report()
        """The parts of the report that are results. Replaced whole, never changed, as another thread reads it."""

    def note(self, **fields: object) -> None:
        """Set these fields in every later report of this order."""
        update = pb.Report(**fields)  # type: ignore[arg-type]
        results = pb.Report()
        results.CopyFrom(self.results)
        for field in fields:
            results.ClearField(field)
        results.MergeFrom(update)
        self.results = results

    def advance(self, work: Phase, share_done: float | None) -> None:
        """Note that long work has advanced, or with None that it has ended."""
        advances = self.long_work.advances + 1 if self.long_work else 1
        self.long_work = None if share_done is None else LongWork(work, share_done, advances)

    def enter_step(self, step: int) -> None:
        self.step = step
        if self._marker:
            self._marker.write(self.attempt, step)

    def begin_round(
        self, entries: Sequence[Entry], tasks: Sequence[Watchable], prelude: Watchable, *, evaluating: bool
    ) -> None:
        self.round = Round(self.round.number + 1, entries, tasks, evaluating, prelude)

    def take_collectives(self) -> list[CollectiveTask]:
        """Return the logged collective tasks, which all have to be over, and start a new log."""
        collectives = self.collectives.listed
        for entry in collectives:
            self.joined[entry.collective.group] = max(entry.collective.number, self.joined[entry.collective.group])
        self.collectives = CollectiveLog()
        return collectives

    @contextmanager
    def waiting_for_peers(self, group: str, purpose: str, members: Sequence[int] = (), size: int = 0) -> Iterator[None]:
        """Report a wait for other ranks. All members enter a group's collectives in the same order."""
        self.joined[group] += 1
        self.waiting_in = pb.CollectiveWait(
            group=group, purpose=purpose, members=members, number=self.joined[group], bytes=size
        )
        try:
            yield
        finally:
            self.waiting_in = None


def stream_positions(current: Round) -> list[pb.Position]:
    """Return the last op started and the last finished on each stream."""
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
            position.issuing, position.computes = not task.issued, current.entries[lane[head]].op.action in COMPUTE
        positions.append(position)
    return positions
