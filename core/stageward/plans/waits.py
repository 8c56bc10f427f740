"""The one definition of "waits for", shared by the verifier, simulator, executor and diagnoser."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stageward.plans.ops import COMPUTE, Op
from stageward.plans.plan import Entry, Plan
from stageward.topology import name_ranks


def waits_in(entries: Iterable[Entry]) -> Iterator[tuple[Op, ...]]:
    """For each entry: the op before it on its stream, the op before it at its end of its channel, and `after`."""
    latest: dict[object, Op] = {}
    for op, stream, after, _ in entries:
        on_stream, latest[stream] = latest.get(stream), op
        if op.action not in COMPUTE:
            on_channel, latest[end] = latest.get(end := op[:2]), op
            if on_channel and on_channel is not on_stream:
                after = (on_channel, *after)
        yield (on_stream, *after) if on_stream else after


def plan_waits(plan: Plan) -> dict[Op, tuple[Op, ...]]:
    return {entry.op: waits for entries in plan.ranks for entry, waits in zip(entries, waits_in(entries), strict=True)}


def finishing_order(queues: Sequence[Sequence[Op]], waits: Mapping[Op, Sequence[Op]]) -> list[Op]:
    """Run in-order queues as far as they go. The two ends of a transfer finish together."""
    finished: dict[Op, None] = {}
    started: set[Op] = set()
    sleepers: dict[Op, list[int]] = {}
    cursors = [0] * len(queues)
    awake = list(range(len(queues)))

    def finish(op: Op) -> None:
        finished[op] = None
        if op in sleepers:
            awake.extend(sleepers.pop(op))

    def advance(op: Op) -> Op | None:
        """Finish `op`, or return the op whose end would let it go further."""
        for earlier in waits.get(op, ()):
            if earlier not in finished:
                return earlier
        if op.action not in COMPUTE:
            if (partner := op.partner) not in started:
                started.add(op)
                return op
            finish(partner)
        finish(op)
        return None

    while awake:
        queue = awake.pop()
        ops = queues[queue]
        while cursors[queue] < len(ops):
            op = ops[cursors[queue]]
            if op not in finished and (obstacle := advance(op)):
                sleepers.setdefault(obstacle, []).append(queue)
                break
            cursors[queue] += 1
    return list(finished)


def finishes_in_list_order(lists: Sequence[Sequence[Op]]) -> bool:
    """`finishing_order` for ranks that run one op at a time, where only transfers wait. It is much quicker."""
    transfers: list[Iterator[Op]] = [(op for op in ops if op.action not in COMPUTE) for ops in lists]
    started: dict[Op, Iterator[Op]] = {}
    while transfers:
        for op in (rest := transfers.pop()):
            if (peer := started.pop(op, None)) is None:
                started[op.partner] = rest
                break
            transfers.append(peer)
    return not started


def stream_queues(plan: Plan) -> list[list[Op]]:
    queues: dict[tuple[int, str], list[Op]] = {}
    for rank, entries in enumerate(plan.ranks):
        for entry in entries:
            queues.setdefault((rank, entry.stream), []).append(entry.op)
    return list(queues.values())


class Precedence:
    """Which ops of one rank are known to end before which: a vector clock over its streams."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        axes = {stream: axis for axis, stream in enumerate({entry.stream for entry in entries})}
        latest = [[0] * len(axes)] * len(axes)
        clocks: dict[Op, tuple[int, list[int]]] = {}
        for (op, stream, _, _), waits in zip(entries, waits_in(entries), strict=True):
            axis = axes[stream]
            clock = latest[axis] = latest[axis].copy()
            clock[axis] += 1
            for earlier in waits:
                other, known = clocks[earlier]
                if known[other] > clock[other]:
                    for index, count in enumerate(known):
                        if count > clock[index]:
                            clock[index] = count
            clocks[op] = axis, clock
        self._clocks = clocks

    def holds(self, earlier: Op, later: Op) -> bool:
        axis, clock = self._clocks[earlier]
        return self._clocks[later][1][axis] >= clock[axis]


class CycleLink(NamedTuple):
    """A started transfer whose other end cannot start until `behind`, on that rank, has ended."""

    op: Op
    behind: Op


def find_cycle(heads: Iterable[Op], obstacle: Callable[[Op], Op | None]) -> list[CycleLink]:
    """Follow the waits from each of `heads`, and return the first cycle, as the transfers that close it."""
    cleared: set[Op] = set()
    for head in heads:
        path: dict[Op, int] = {}
        op: Op | None = head
        while op is not None and op not in cleared and op not in path:
            path[op] = len(path)
            op = obstacle(op)
        if op in path:
            cycle = list(path)[path[op] :]
            # Waits within a rank point backwards, so only a transfer's wait for its partner can close a cycle.
            links = [a for a, b in _around(cycle) if a.action not in COMPUTE and a.partner == b]
            return _from_lowest([CycleLink(a, b) for a, b in _around(links)])
        cleared.update(path)
    return []


def _around(ops: list[Op]) -> Iterator[tuple[Op, Op]]:
    return zip(ops, ops[1:] + ops[:1], strict=True)


def _from_lowest(cycle: list[CycleLink]) -> list[CycleLink]:
    first = cycle.index(min(cycle))
    return cycle[first:] + cycle[:first]


def cycle_ops(cycle: Iterable[CycleLink]) -> tuple[str, ...]:
    return tuple(str(op) for link in cycle for op in (link.op, link.op.partner))


def describe_cycle(cycle: Sequence[CycleLink], place: Callable[[Op], tuple[int, str]]) -> str:
    """Explain a cycle, given the rank and the stream of each op."""
    ranks = sorted({place(link.op)[0] for link in cycle})
    actions = {link.op.action[:4] for link in cycle}
    habit = {"SEND": "each send before they receive", "RECV": "each receive before they send"}
    cause = habit[actions.pop()] if len(actions) == 1 else "wait for each other"
    lines = [f"{name_ranks(ranks)} {cause}."]
    for op, behind in cycle:
        rank, stream = place(op)
        lines.append(f"  rank {rank}  {op} (stream {stream})  waits for  {op.partner}, queued behind {behind}")
    return "\n".join(lines)
