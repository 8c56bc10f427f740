"""The one definition of "waits for", shared by the verifier, simulator, executor and diagnoser."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stageward.cycles import first_cycle
from stageward.plans.ops import COMPUTE, RECEIVES, SENDS, TRANSFERS, Op
from stageward.plans.plan import Entry, Plan
from stageward.topology import name_ranks


def waits_in(entries: Iterable[Entry]) -> Iterator[tuple[Op, ...]]:
    """Yield, for each entry of one rank's list, the ops that have to finish before it can start.

    They are the op before it on its stream, the op before it at its end of its channel, and those in its `after`.
    """
    # This is keyed both by stream and by end of a channel, which is a transfer's stage and action: `op[:2]`.
    latest: dict[object, Op] = {}
    for op, stream, after, _ in entries:
        on_stream = latest.get(stream)
        latest[stream] = op
        if op.action not in COMPUTE:
            channel_end = op[:2]
            on_channel = latest.get(channel_end)
            latest[channel_end] = op
            if on_channel and on_channel is not on_stream:
                after = (on_channel, *after)
        yield (on_stream, *after) if on_stream else after


def plan_waits(plan: Plan) -> dict[Op, tuple[Op, ...]]:
    """Return what each op of a plan waits for on its own rank."""
    waits: dict[Op, tuple[Op, ...]] = {}
    for ops, entries in zip(plan.ops, plan.ranks, strict=True):
        waits.update(zip(ops, waits_in(entries), strict=True))
    return waits


def finishing_order(queues: Sequence[Sequence[Op]], waits: Mapping[Op, Sequence[Op]]) -> list[Op]:
    """Run in-order queues as far as they go, and return the ops in the order in which they finish.

    An op starts once it heads its queue and its `waits` have finished. The two ends of a transfer finish together, once
    both have started. A queue that cannot go on sleeps until the op in its way finishes. Any op that is missing from
    the result is held up by a deadlock.
    """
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
        """Finish `op`, or return the op to sleep on. That is `op` itself if it only waits for its partner to start."""
        for earlier in waits.get(op, ()):
            if earlier not in finished:
                return earlier
        if op.action not in COMPUTE:
            partner = op.partner
            if partner not in started:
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
            obstacle = None if op in finished else advance(op)
            if obstacle:
                sleepers.setdefault(obstacle, []).append(queue)
                break
            cursors[queue] += 1
    return list(finished)


def finishes_in_list_order(plan: Plan) -> bool:
    """Whether every rank finishes if it runs one op at a time, in the order of its list. It has to have no mismatch.

    `finishing_order` could tell too, but this is much quicker because only transfers can wait here. A rank runs up to a
    transfer whose partner has not started, and is parked under that channel until the other rank gets there.
    """
    stages = range(plan.schedule.stages)
    channels = {action: [_channel_number(Op(stage, action, 0)) for stage in stages] for action in TRANSFERS}
    # A rank is an iterator over the channels of the transfers that it has yet to make.
    running = [iter([channels[action][stage] for stage, action, _ in ops]) for ops in plan.transfers]
    parked: dict[int, Iterator[int]] = {}
    while running:
        remaining = running.pop()
        for channel in remaining:
            if channel not in parked:
                parked[channel] = remaining
                break
            running.append(parked.pop(channel))
    return not parked


def _channel_number(transfer: Op) -> int:
    """Number a transfer's channel, since a number is a quicker key than a pair of stages."""
    sender, receiver = transfer.channel
    return 2 * sender + 1 if receiver > sender else 2 * sender


def not_directly_ordered(entries: Sequence[Entry], firsts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of positions whose order only `Precedence`, which is slower, can tell.

    `firsts[position]` is the position of an op that has to end before the one at `position` starts, or -1. That needs
    no more proof if the two are on one stream, or if the second's stream has waited for the first op, or for a later op
    on the first's stream.
    """
    positions = {entry.op: position for position, entry in enumerate(entries)}
    streams = [entry.stream for entry in entries]
    # For each stream, the furthest position on every stream that it has waited for.
    reached = {stream: dict.fromkeys(set(streams), -1) for stream in set(streams)}
    for position, ((_, stream, after, _), first) in enumerate(zip(entries, firsts, strict=True)):
        known = reached[stream]
        for op in after:
            earlier = positions[op]
            earlier_stream = streams[earlier]
            if earlier > known[earlier_stream]:
                known[earlier_stream] = earlier
        if first >= 0 and first > known[streams[first]]:
            yield first, position
        known[stream] = position


def stream_queues(plan: Plan) -> list[list[Op]]:
    """Return the ops of each stream of each rank, in order, as the queues that `finishing_order` takes."""
    queues: dict[tuple[int, str], list[Op]] = {}
    for rank, entries in enumerate(plan.ranks):
        for entry in entries:
            queues.setdefault((rank, entry.stream), []).append(entry.op)
    return list(queues.values())


class Precedence:
    """Knows which ops of one rank are sure to end before which others start, by a vector clock over its streams.

    An op's clock counts, for each stream, the ops that are sure to have ended when it ends. It is the element-wise
    maximum of the clocks of the ops that it waits for, with the op itself counted on its own stream.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        axes = {stream: axis for axis, stream in enumerate({entry.stream for entry in entries})}
        latest = [[0] * len(axes)] * len(axes)
        clocks: dict[Op, tuple[int, list[int]]] = {}
        for (op, stream, _, _), waits in zip(entries, waits_in(entries), strict=True):
            axis = axes[stream]
            clock = latest[axis].copy()
            latest[axis] = clock
            clock[axis] += 1
            for earlier in waits:
                other, known = clocks[earlier]
                # If this clock already counts `earlier`, it also counts all that came before that.
                if known[other] > clock[other]:
                    for index, count in enumerate(known):
                        if count > clock[index]:
                            clock[index] = count
            clocks[op] = axis, clock
        self._clocks = clocks

    def holds(self, earlier: Op, later: Op) -> bool:
        """Whether the rank's waits, directly or through other ops, make `earlier` end before `later` starts."""
        axis, clock = self._clocks[earlier]
        return self._clocks[later][1][axis] >= clock[axis]


class CycleLink(NamedTuple):
    """A started transfer whose other end cannot start until `behind`, on that rank, has ended."""

    op: Op
    behind: Op


def find_cycle(heads: Iterable[Op], obstacle: Callable[[Op], Op | None]) -> list[CycleLink]:
    """Follow the waits from each of `heads`, and return the first cycle, as the transfers that close it.

    `obstacle` gives the one op that holds an op up, or None. The result is empty if there is no cycle. Otherwise it
    starts at its lowest op, so that a cycle reads the same from wherever it was entered.
    """
    cycle = first_cycle(heads, obstacle)
    if not cycle:
        return []
    # Waits within a rank point backwards, so only a transfer's wait for its partner can close a cycle.
    transfers = [op for op, awaited in _with_next(cycle) if op.action not in COMPUTE and op.partner == awaited]
    return _from_lowest([CycleLink(op, behind) for op, behind in _with_next(transfers)])


def _with_next(ops: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Pair each op with the next, and the last with the first."""
    return zip(ops, ops[1:] + ops[:1], strict=True)


def _from_lowest(cycle: list[CycleLink]) -> list[CycleLink]:
    first = cycle.index(min(cycle))
    return cycle[first:] + cycle[:first]


def cycle_ops(cycle: Iterable[CycleLink]) -> tuple[str, ...]:
    return tuple(str(op) for link in cycle for op in (link.op, link.op.partner))


def describe_cycle(cycle: Sequence[CycleLink], place: Callable[[Op], tuple[int, str]]) -> str:
    """Explain a cycle, given the rank and the stream of each op."""
    ranks = sorted({place(link.op)[0] for link in cycle})
    actions = {link.op.action for link in cycle}
    if actions <= SENDS:
        cause = "each send before they receive"
    elif actions <= RECEIVES:
        cause = "each receive before they send"
    else:
        cause = "wait for each other"
    lines = [f"{name_ranks(ranks)} {cause}."]
    for op, behind in cycle:
        rank, stream = place(op)
        lines.append(f"  rank {rank}  {op} (stream {stream})  waits for  {op.partner}, queued behind {behind}")
    return "\n".join(lines)
