"""Turns a schedule into a `safe` plan, by adding transfers, streams, buffers and waits.

All compute is put in one global order, by simulated end times. A send and its receive go at one point of that order,
between producer and consumer, and each rank's list is its own ops in that order. Running the global order op by op is
then a way for every rank to finish with one op at a time. So the plan cannot deadlock, and streams decide only speed.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Literal

from stageward.errors import BadInput
from stageward.gc_pause import gc_paused
from stageward.plans.costs import Costs, StageCosts, unit_costs
from stageward.plans.ops import COMPUTE, RECEIVES, SENDS, Action, Op
from stageward.plans.plan import Entry, Plan
from stageward.plans.schedule import CyclicOrder, Schedule
from stageward.plans.simulator import timeline
from stageward.plans.validity import schedule_flaws
from stageward.streams import DEFAULT_STREAM

StreamPolicy = Literal["overlap", "recv_on_default", "default"]


@dataclass(frozen=True)
class Routing:
    """The ranks whose receives, and those whose sends, run on the default stream."""

    receives: frozenset[int] = frozenset()
    sends: frozenset[int] = frozenset()

    @classmethod
    def of_policy(cls, policy: StreamPolicy, ranks: int) -> "Routing":
        everyone, nobody = frozenset(range(ranks)), frozenset[int]()
        return cls(nobody if policy == "overlap" else everyone, everyone if policy == "default" else nobody)

    @classmethod
    def of_plan(cls, plan: Plan) -> "Routing":
        """Read a routing off a plan. A rank is listed only if all its receives, or sends, are on the default stream."""

        def on_default(actions: frozenset[str]) -> frozenset[int]:
            return frozenset(
                rank
                for rank, entries in enumerate(plan.ranks)
                if all(entry.stream == DEFAULT_STREAM for entry in entries if entry.op.action in actions)
            )

        return cls(on_default(RECEIVES), on_default(SENDS))

    def with_receives(self, ranks: Iterable[int]) -> "Routing":
        return replace(self, receives=self.receives.union(ranks))

    def streams(self, rank: int) -> dict[str, str]:
        """Return the stream on which `rank` runs each action."""
        return (
            dict.fromkeys(COMPUTE, DEFAULT_STREAM)
            | dict.fromkeys(SENDS, DEFAULT_STREAM if rank in self.sends else "send")
            | dict.fromkeys(RECEIVES, DEFAULT_STREAM if rank in self.receives else "recv")
        )


@gc_paused()
def lower(
    schedule: Schedule,
    routing: Routing,
    layers_per_stage: Sequence[int] | None = None,
    costs: Costs | None = None,
) -> Plan:
    """Add transfers, streams, buffers and waits. Costs only tune where the transfers go."""
    if costs and layers_per_stage:
        stage_costs = costs.of_stages(layers_per_stage)
    else:
        stage_costs = unit_costs(schedule.stages).of_stages([1] * schedule.stages)
    ranks = tuple(
        tuple(_entries(placed, routing.streams(rank), schedule))
        for rank, placed in enumerate(_place_transfers(schedule, routing, stage_costs))
    )
    return Plan(ranks, tuple(layers_per_stage) if layers_per_stage else None)


def lower_again(plan: Plan, routing: Routing, costs: Costs | None = None) -> Plan:
    """Return a safe plan with the same cut and compute order as `plan`, and its transfers on `routing`'s streams."""
    return lower(plan.schedule, routing, plan.layers_per_stage, costs)


class Irreparable(BadInput):
    """A plan's fault lies in its compute order or its cut, both of which a repair has to keep."""


def repaired(plan: Plan) -> Plan:
    """Return a safe plan with the same compute order, or raise `Irreparable`.

    If a rank had all its sends, or all its receives, on the default stream, they stay there.
    """
    for flaw in schedule_flaws(plan.schedule):
        raise Irreparable(flaw.message)
    cut = plan.layers_per_stage
    if cut is not None and (len(cut) != plan.schedule.stages or min(cut) < 1):
        raise Irreparable("layers_per_stage does not match the stages, and only you know which is right.")
    try:
        return lower(plan.schedule, Routing.of_plan(plan), cut)
    except CyclicOrder as cycle:
        raise Irreparable(str(cycle)) from None


def _place_transfers(schedule: Schedule, routing: Routing, costs: StageCosts) -> Iterator[list[tuple[Op, Op]]]:
    """Yield each rank's ops in order, transfers included, as pairs of an op and its compute op.

    The compute op of a send is its producer, that of a receive is its consumer, and that of a compute op is itself.
    """
    # A point of the global order sorts by simulated time, then by a compute op's sequence number to break ties, and
    # then by whether it is before (0), at (1) or after (2) that op.
    points: list[list[tuple[float, int, int, Op, Action | None]]] = [[] for _ in schedule.ranks]
    ends: dict[Op, tuple[float, int]] = {}
    for sequence, (rank, op, source, start, end) in enumerate(timeline(schedule, costs)):
        if source:
            # A transfer goes right after its producer, so that it overlaps compute. But a receive on the default stream
            # would hold compute up there, so that transfer goes just before its consumer starts.
            at, tie, side = (start, sequence, 0) if rank in routing.receives else (*ends[source], 2)
            points[rank].append((at, tie, side, op, "RECV_F" if op.action == "F" else "RECV_B"))
            points[schedule.rank_of[source.stage]].append(
                (at, tie, side, source, "SEND_F" if op.action == "F" else "SEND_B")
            )
        ends[op] = end, sequence
        points[rank].append((end, sequence, 1, op, None))
    for placed in points:
        yield [(op.doing(transfer) if transfer else op, op) for _, _, _, op, transfer in sorted(placed)]


def _entries(placed: list[tuple[Op, Op]], streams: dict[str, str], schedule: Schedule) -> Iterator[Entry]:
    """Yield one rank's entries, with the stream, the buffer and the wait of each op.

    A send waits for its producer, a consumer for its receive, and a receive for the last reader of its buffer. A wait
    within one stream is left out, and so is one that an earlier wait implies. Each stream waits for only one other: the
    side streams for the default one, and that for the receives. So it is enough to keep, in `reached`, the furthest
    position that each stream has waited for.
    """
    positions = {op: position for position, (op, _) in enumerate(placed)}
    buffers = _Buffers(positions, schedule)
    reached = dict.fromkeys(streams.values(), -1)
    feeds: dict[Op, Op] = {}
    for op, compute in placed:
        stream, buffer = streams[op.action], None
        if op is compute:
            need = feeds.pop(op, None)
            buffers.release(op)
        elif op.action in SENDS:
            need = compute
        else:
            feeds[compute] = op
            buffer, need = buffers.take(op, compute, overlaps=stream != DEFAULT_STREAM)
        if need and streams[need.action] != stream and (position := positions[need]) > reached[stream]:
            reached[stream] = position
            yield Entry(op, stream, (need,), buffer)
        else:
            yield Entry(op, stream, (), buffer)


class _Buffers:
    """Gives each receive the buffer of its channel that has been free for longest, or a new one."""

    def __init__(self, ops: Iterable[Op], schedule: Schedule) -> None:
        self._schedule = schedule
        self._preceding = {op: before for before, op in pairwise(op for op in ops if op.action in COMPUTE)}
        self._free: dict[object, deque[tuple[str, Op]]] = defaultdict(deque)
        self._held: dict[Op, list[tuple[object, str]]] = defaultdict(list)
        self._names = (f"b{number}" for number in count())

    def take(self, receive: Op, consumer: Op, *, overlaps: bool) -> tuple[str, Op | None]:
        """Return a buffer for `receive`, and the op that last reads its old contents, or None if it is new."""
        free = self._free[channel := receive[:2]]
        # If the op just before the consumer frees the buffer, a receive that waited for it would overlap no compute.
        if free and not (overlaps and free[0][1] == self._preceding.get(consumer)):
            taken: tuple[str, Op | None] = free.popleft()
        else:
            taken = next(self._names), None
        self._held[self._schedule.last_use(consumer)].append((channel, taken[0]))
        return taken

    def release(self, reader: Op) -> None:
        """Free the buffers whose last reader is `reader`."""
        for channel, buffer in self._held.pop(reader, ()):
            self._free[channel].append((buffer, reader))
