"""Gives a plan its verdict, before anything runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stageward.gc_pause import gc_paused
from stageward.plans.ops import COMPUTE, RECEIVES, SENDS, Op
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
    for entries in plan.ranks:
        for flaw in _races(entries, plan.schedule):
            return _finding("race", flaw)

    lists = [[entry.op for entry in entries] for entries in plan.ranks]
    if finishes_in_list_order(lists):
        return Finding("safe", (), "It finishes even if every rank runs one op at a time.")
    if stall := _stall(plan, stream_queues(plan), plan_waits(plan)):
        return Finding("deadlock", stall[0], f"Deadlock: {stall[1]}\n{_REPAIR}")
    stall = _stall(plan, lists, {})
    assert stall
    opening = "It finishes only if streams advance independently, which CUDA does not promise. If they do not,"
    return Finding("needs_concurrency", stall[0], f"{opening} {stall[1]}\n{_REPAIR}")


def _finding(verdict: Verdict, flaw: Flaw) -> Finding:
    return Finding(verdict, tuple(map(str, flaw.ops)), flaw.message)


def _mismatches(plan: Plan) -> Iterator[Flaw]:
    ends: dict[tuple[int, str], list[Op]] = defaultdict(list)
    for entries in plan.ranks:
        for op, _, _, _ in entries:
            if op.action not in COMPUTE:
                ends[op[:2]].append(op)
    for (_, action), sends in ends.items():
        if action in SENDS:
            for send, receive in zip(sends, ends[sends[0].partner[:2]], strict=True):
                if send.microbatch != receive.microbatch:
                    yield Flaw(
                        (send, receive),
                        f"A channel pairs by order alone, so {receive} would get the data of {send}. "
                        "Put both ends in the same order.",
                    )


def _races(entries: Sequence[Entry], schedule: Schedule) -> Iterator[Flaw]:
    precedence = Precedence(entries)
    holders: dict[str, Op] = {}
    for op, _, _, buffer in entries:
        if op.action in COMPUTE:
            continue
        compute = schedule.compute_of(op)
        if op.action in SENDS and not precedence.holds(compute, op):
            yield _race(compute, op, f"{op} may read its tensor before {compute} has written it.")
        if op.action in RECEIVES and not precedence.holds(op, compute):
            yield _race(op, compute, f"{compute} may read its input before {op} has delivered it.")
        if buffer is not None:
            if buffer in holders and not precedence.holds(reader := schedule.last_use(holders[buffer]), op):
                yield _race(reader, op, f"{op} may overwrite buffer {buffer} while {reader} still reads it.")
            holders[buffer] = op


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
