"""Gives a plan its verdict, before anything runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from stageward.gc_pause import gc_paused
from stageward.plans.ops import COMPUTE, SENDS, Action, Op
from stageward.plans.plan import Entry, Plan
from stageward.plans.schedule import Schedule
from stageward.plans.validity import Flaw, plan_flaws
from stageward.plans.waits import (
    Precedence,
    cycle_ops,
    describe_cycle,
    find_cycle,
    finishes_in_list_order,
    finishing_order,
    not_directly_ordered,
    plan_waits,
    stream_queues,
)

Verdict = Literal["invalid", "mismatch", "race", "deadlock", "needs_concurrency", "safe"]
Waits = Mapping[Op, Sequence[Op]]

_REPAIR = "`stageward verify --repair` places the transfers afresh."


@dataclass(frozen=True)
class Finding:
    """A plan's verdict, with the ops that show its fault, if any, and an explanation for the user."""

    verdict: Verdict
    ops: tuple[str, ...]
    message: str


@gc_paused()
def verify(plan: Plan) -> Finding:
    """Return the first verdict that applies, in the order in which `Verdict` lists them."""
    for flaw in plan_flaws(plan):
        return _finding("invalid", flaw)
    for flaw in _mismatches(plan):
        return _finding("mismatch", flaw)
    for entries, ops in zip(plan.ranks, plan.ops, strict=True):
        for flaw in _races(entries, ops, plan.schedule):
            return _finding("race", flaw)

    if finishes_in_list_order(plan):
        return Finding("safe", (), "It finishes even if every rank runs one op at a time.")
    if stall := _stall(plan, stream_queues(plan), plan_waits(plan)):
        return Finding("deadlock", stall[0], f"Deadlock: {stall[1]}\n{_REPAIR}")
    stall = _stall(plan, plan.ops, {})
    assert stall
    opening = "It finishes only if streams advance independently, which CUDA does not promise. If they do not,"
    return Finding("needs_concurrency", stall[0], f"{opening} {stall[1]}\n{_REPAIR}")


def _finding(verdict: Verdict, flaw: Flaw) -> Finding:
    return Finding(verdict, tuple(map(str, flaw.ops)), flaw.message)


def _mismatches(plan: Plan) -> Iterator[Flaw]:
    orders: dict[tuple[int, Action], list[int]] = defaultdict(list)
    """For each end of a channel, the micro-batches in the order in which it takes them."""
    for stage, action, microbatch in chain(*plan.transfers):
        orders[stage, action].append(microbatch)
    for (stage, action), sent in orders.items():
        end = Op(stage, action, 0).partner
        if action in SENDS and sent != (received := orders[end[:2]]):
            one, other = next(pair for pair in zip(sent, received, strict=True) if pair[0] != pair[1])
            send, receive = Op(stage, action, one), end._replace(microbatch=other)
            yield Flaw(
                (send, receive),
                f"A channel pairs by order alone, so {receive} would get the data of {send}. "
                "Put both ends in the same order.",
            )


def _races(entries: Sequence[Entry], ops: Sequence[Op], schedule: Schedule) -> Iterator[Flaw]:
    pairs = [
        (ops[first], ops[second]) for first, second in not_directly_ordered(entries, _conflicts(entries, schedule))
    ]
    precedence = Precedence(entries) if pairs else None
    for first, second in pairs:
        if precedence and not precedence.holds(first, second):
            if second.action in SENDS:
                danger = f"{second} may read its tensor before {first} has written it."
            elif second.action in COMPUTE:
                danger = f"{second} may read its input before {first} has delivered it."
            else:
                buffer = entries[ops.index(second)].buffer
                danger = f"{second} may overwrite buffer {buffer} while {first} still reads it."
            yield _race(first, second, danger)


def _conflicts(entries: Sequence[Entry], schedule: Schedule) -> list[int]:
    """For each position of a list, return that of the op which has to be done with its memory first, or else -1."""
    computes = {entry[0]: position for position, entry in enumerate(entries) if entry[0][1] in COMPUTE}
    forwards, backwards, last_uses = schedule.forwards, schedule.backwards, schedule.last_uses
    conflicts, last_readers = [-1] * len(entries), dict[str, int]()
    for position, ((stage, action, microbatch), _, _, buffer) in enumerate(entries):
        if action in COMPUTE:
            continue
        compute = computes[(forwards if action[-1] == "F" else backwards)[stage][microbatch]]
        if action in SENDS:
            conflicts[position] = compute
        else:
            conflicts[compute] = position
            if buffer is not None:
                conflicts[position] = last_readers.get(buffer, -1)
                last_readers[buffer] = computes[last_uses[stage][microbatch]]
    return conflicts


def _race(first: Op, second: Op, danger: str) -> Flaw:
    return Flaw((first, second), f'{danger} Put {second} later in the list, with "after": ["{first}"].')


def _stall(plan: Plan, queues: Sequence[Sequence[Op]], waits: Waits) -> tuple[tuple[str, ...], str] | None:
    """Run the queues until they stop, and return the cycle that holds them, as ops and in words.

    Return None if they finish.
    """
    finished = set(finishing_order(queues, waits))
    head_of: dict[Op, Op] = {}
    for queue in queues:
        remaining = [op for op in queue if op not in finished]
        head_of.update((op, remaining[0]) for op in remaining)

    def obstacle(op: Op) -> Op:
        """Return what holds `op` up: the head of its queue, or else a wait that is unmet, or else its partner."""
        if head_of[op] != op:
            return head_of[op]
        return next((earlier for earlier in waits.get(op, ()) if earlier not in finished), None) or op.partner

    cycle = find_cycle(head_of.values(), obstacle)
    if not cycle:
        return None
    places = {entry.op: (rank, entry.stream) for rank, entries in enumerate(plan.ranks) for entry in entries}
    return cycle_ops(cycle), describe_cycle(cycle, places.__getitem__)
