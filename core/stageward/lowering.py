"""From a schedule to a `safe` plan.

All compute is put in one global order. A send and its receive go at one point of it, between producer and
consumer, and each rank's list is cut from that order. Running the global order op by op is then a way for
every rank to finish with one op at a time, so streams decide only speed.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stageward.costs import Costs, StageCosts, unit_costs
from stageward.ops import COMPUTE, RECEIVES, SENDS, Op
from stageward.plan import DEFAULT_STREAM, Entry, Plan
from stageward.schedule import Schedule
from stageward.simulator import timeline
from stageward.waits import Precedence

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
        def on_default(actions: frozenset[str]) -> frozenset[int]:
            return frozenset(
                rank
                for rank, entries in enumerate(plan.ranks)
                if all(entry.stream == DEFAULT_STREAM for entry in entries if entry.op.action in actions)
            )

        return cls(on_default(RECEIVES), on_default(SENDS))

    def with_receives(self, ranks: Iterable[int]) -> "Routing":
        return replace(self, receives=self.receives.union(ranks))

    def stream(self, rank: int, op: Op) -> str:
        if op.action in SENDS and rank not in self.sends:
            return "send"
        if op.action in RECEIVES and rank not in self.receives:
            return "recv"
        return DEFAULT_STREAM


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
    ranks = []
    for rank, ops in enumerate(_place_transfers(schedule, routing, stage_costs)):
        entries = [Entry(op, routing.stream(rank, op)) for op in ops]
        ranks.append(tuple(_add_waits(_assign_buffers(entries, schedule), schedule)))
    return Plan(tuple(ranks), tuple(layers_per_stage) if layers_per_stage else None)


def lower_again(plan: Plan, routing: Routing, costs: Costs | None = None) -> Plan:
    """A safe plan with the same cut and compute order."""
    return lower(plan.schedule, routing, plan.layers_per_stage, costs)


def _place_transfers(schedule: Schedule, routing: Routing, costs: StageCosts) -> list[list[Op]]:
    # A point is a simulated time, then a sequence number for ties, then before (0), at (1) or after (2) that op.
    points: list[list[tuple[float, int, int, Op]]] = [[] for _ in schedule.ranks]
    ends: dict[Op, tuple[float, int]] = {}
    for sequence, (rank, op, source, start, end) in enumerate(timeline(schedule, costs)):
        if source:
            # An early transfer overlaps compute. On the default stream it would hold compute up, so it goes late.
            point = (start, sequence, 0) if rank in routing.receives else (*ends[source], 2)
            receive = op.doing("RECV_F" if op.action == "F" else "RECV_B")
            points[rank].append((*point, receive))
            points[schedule.rank_of[source.stage]].append((*point, receive.partner))
        ends[op] = end, sequence
        points[rank].append((end, sequence, 1, op))
    return [[point[-1] for point in sorted(placed)] for placed in points]


def _assign_buffers(entries: list[Entry], schedule: Schedule) -> list[Entry]:
    """Give each receive the buffer of its channel that has been free for longest, or a new one."""
    computes = [entry.op for entry in entries if entry.op.action in COMPUTE]
    preceding = dict(zip(computes[1:], computes, strict=False))
    free: dict[tuple[int, str], deque[tuple[str, Op]]] = {}
    held: dict[Op, list[tuple[Op, str]]] = {}
    count = 0
    assigned = []
    for entry in entries:
        op = entry.op
        if op.action in RECEIVES:
            queue = free.setdefault(op[:2], deque())
            # A buffer that the op just before the consumer frees would leave the receive nothing to overlap.
            too_late = preceding.get(schedule.compute_of(op)) if entry.stream != DEFAULT_STREAM else None
            if queue and queue[0][1] != too_late:
                buffer, reader = queue.popleft()
                entry = Entry(op, entry.stream, (reader,), buffer)
            else:
                buffer, count = f"b{count}", count + 1
                entry = Entry(op, entry.stream, (), buffer)
            held.setdefault(schedule.last_use(op), []).append((op, buffer))
        for receive, buffer in held.pop(op, ()):
            free[receive[:2]].append((buffer, op))
        assigned.append(entry)
    return assigned


def _add_waits(entries: list[Entry], schedule: Schedule) -> Iterator[Entry]:
    """Order each transfer against its compute op and its buffer, leaving out waits that others imply."""
    precedence = Precedence(entry.stream for entry in entries)
    latest: dict[str, Op] = {}
    feeds: dict[Op, Op] = {}
    for op, stream, needs, buffer in entries:
        if op.action in SENDS:
            needs = (schedule.compute_of(op),)
        elif op.action in RECEIVES:
            feeds[schedule.compute_of(op)] = op
        elif op in feeds:
            needs = (feeds.pop(op),)
        previous = latest.get(stream)
        if previous and needs and precedence.holds(needs[0], previous):
            needs = ()
        precedence.add(op, stream, (previous, *needs) if previous else needs)
        latest[stream] = op
        yield Entry(op, stream, needs, buffer)
