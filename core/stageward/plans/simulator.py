"""Times a plan under given costs."""

from dataclasses import dataclass
from operator import add

from stageward.errors import BadInput
from stageward.gc_pause import gc_paused
from stageward.plans.costs import StageCosts
from stageward.plans.ops import COMPUTE, RECEIVES, Op
from stageward.plans.plan import Plan
from stageward.plans.schedule import CyclicOrder, Schedule
from stageward.plans.trace import Span
from stageward.plans.waits import finishing_order, plan_waits, stream_queues


class PlanDeadlocks(BadInput):
    """The plan cannot be timed, because it never finishes."""


@dataclass(frozen=True)
class RankLoad:
    """One rank's time and memory in a simulated step. `busy` is its time in compute ops."""

    busy: float
    idle_share: float
    """The share of the whole step in which it runs neither a compute op nor the optimizer."""
    peak_memory: float


@dataclass(frozen=True)
class Simulation:
    """The predicted course of one step, in the units of the costs, with a span for every op."""

    step_time: float
    ranks: list[RankLoad]
    bubble_rate: float
    """The mean idle share within the longest stretch from a rank's first compute op to its last, as in Qi et al."""
    spans: list[Span]

    @property
    def idle_share(self) -> float:
        return sum(rank.idle_share for rank in self.ranks) / len(self.ranks)

    @property
    def peak_memory(self) -> float:
        return max(rank.peak_memory for rank in self.ranks)


@gc_paused()
def simulate(plan: Plan, costs: StageCosts) -> Simulation:
    """Time one step of a plan, with every stream advancing independently.

    A transfer leaves once both ends have started. It then delays its consumer and occupies neither rank.
    """
    schedule = plan.schedule
    waits = plan_waits(plan)
    order = finishing_order(stream_queues(plan), waits)
    if len(order) < len(waits):
        raise PlanDeadlocks("The plan deadlocks, so it has no step time.")
    starts: dict[Op, float] = {}
    ends: dict[Op, float] = {}
    arrivals: dict[Op, float] = {}
    for op in order:
        if op.action in COMPUTE:
            starts[op] = max([arrivals.get(op, 0.0), *(ends[earlier] for earlier in waits[op])])
            ends[op] = starts[op] + costs.time(op)
        else:
            starts[op] = ends[op] = max([0.0, *(ends[earlier] for earlier in waits[op] + waits[op.partner])])
            if op.action in RECEIVES:
                arrivals[schedule.compute_of(op)] = ends[op] + costs.transfer

    updates = costs.updates(schedule.placement)
    last_ends = [max(ends[op] for op in ops) for ops in plan.ops]
    step_time = costs.step_time(schedule.placement, last_ends)
    busy_times = [sum(map(costs.time, ops)) for ops in schedule.ranks]
    loads = [
        RankLoad(busy, _idle_share(busy + update, step_time), peak)
        for busy, update, peak in zip(busy_times, updates, peak_memory(schedule, costs), strict=True)
    ]
    longest_stretch = max(ends[ops[-1]] - starts[ops[0]] for ops in schedule.ranks)
    bubble_rate = _idle_share(sum(busy_times) / len(busy_times), longest_stretch)
    spans = []
    for rank, entries in enumerate(plan.ranks):
        for op, stream, _, _ in entries:
            end = ends[op] if op.action in COMPUTE else ends[op] + costs.transfer
            spans.append(Span(rank, op, stream, starts[op], end))
    return Simulation(step_time, loads, bubble_rate, spans)


def _idle_share(busy: float, total: float) -> float:
    return max(0.0, 1 - busy / total) if total else 0.0


def ideal_step_time(schedule: Schedule, costs: StageCosts) -> float:
    """The step time if no transfer is ever held up, which lowering achieves with the `overlap` policy."""
    last_ends = {rank: end for rank, *_, end in timeline(schedule, costs)}
    return costs.step_time(schedule.placement, [last_ends[rank] for rank in range(len(schedule.ranks))])


def timeline(schedule: Schedule, costs: StageCosts) -> list[tuple[int, Op, Op | None, float, float]]:
    """Time a schedule as if no transfer were held up, and return (rank, op, source, start, end) in dependency order.

    `source` is the op on another rank whose result `op` reads, or None if it needs no transfer. Each rank runs until it
    needs a result that is not there, and goes on once it is. If no rank can go on, this raises `CyclicOrder`.
    """
    timed: list[tuple[int, Op, Op | None, float, float]] = []
    unread_ends: dict[Op, float] = {}  # When each op ended whose result has not been read yet.
    waiting: dict[Op, int] = {}  # The rank that waits for each op.
    cursors = [0] * len(schedule.ranks)
    free_at = [0.0] * len(schedule.ranks)
    runnable = list(range(len(schedule.ranks)))
    # The loop runs for every op, so what it looks up is put in local names, for speed.
    times = costs.times
    rank_of = schedule.rank_of
    source_of = schedule.source
    while runnable:
        rank = runnable.pop()
        ops = schedule.ranks[rank]
        cursor = cursors[rank]
        end = free_at[rank]
        while cursor < len(ops):
            op = ops[cursor]
            start = end
            source = source_of(op)
            if source:
                ready_at = unread_ends.pop(source, None)
                if ready_at is None:
                    waiting[source] = rank
                    break
                if rank_of[source.stage] == rank:
                    source = None
                elif ready_at + costs.transfer > start:
                    start = ready_at + costs.transfer
            end = start + times[op.action][op.stage]
            unread_ends[op] = end
            timed.append((rank, op, source, start, end))
            cursor += 1
            if op in waiting:
                runnable.append(waiting.pop(op))
        cursors[rank] = cursor
        free_at[rank] = end
    if waiting:
        stalls = [
            f"rank {rank} stops at {schedule.ranks[rank][cursors[rank]]}, which reads {source}"
            for source, rank in waiting.items()
        ]
        raise CyclicOrder(
            f"The compute order itself is a cycle: {'; '.join(stalls[:8])}. "
            "No choice of streams can cure that; reorder the compute ops."
        )
    return timed


def peak_memory(schedule: Schedule, costs: StageCosts) -> list[float]:
    """Return the most memory that each rank holds at once: its stages' state and their activations."""
    return list(map(add, costs.states(schedule.placement), peak_activations(schedule, costs)))


def peak_activations(schedule: Schedule, costs: StageCosts) -> list[float]:
    """Return the most activation memory on each rank, with the transient memory of the op that runs.

    A stage holds a micro-batch's activations from its F to its B or W.
    """
    peaks = []
    for ops in schedule.ranks:
        activations = 0.0
        peak = 0.0
        for op in ops:
            if op.action == "F":
                activations += costs.memory[op.stage]
            peak = max(peak, activations + costs.transient[op.stage])
            if op.action in ("B", "W"):
                activations -= costs.memory[op.stage]
        peaks.append(peak)
    return peaks
