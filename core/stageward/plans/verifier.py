"""Gives a plan its verdict, before anything runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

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


class _Stall(NamedTuple):
    """The cycle of waits that stops a plan: its ops, and a description for the user."""

    ops: tuple[str, ...]
    description: str


@gc_paused()
def verify(plan: Plan) -> Finding:
    """Return the first verdict that applies, in the order in which `Verdict` lists them."""
    flaw = next(plan_flaws(plan), None)
    if flaw:
        return _finding("invalid", flaw)
    flaw = next(_mismatches(plan), None)
    if flaw:
        return _finding("mismatch", flaw)
    for entries, ops in zip(plan.ranks, plan.ops, strict=True):
        flaw = next(_races(entries, ops, plan.schedule), None)
        if flaw:
            return _finding("race", flaw)

    if finishes_in_list_order(plan):
        return Finding("safe", (), "It finishes even if every rank runs one op at a time.")
    stall = _stall(plan, stream_queues(plan), plan_waits(plan))
    if stall:
        return Finding("deadlock", stall.ops, f"Deadlock: {stall.description}\n{_REPAIR}")
    stall = _stall(plan, plan.ops, {})
    assert stall
    opening = "It finishes only if streams advance independently, which CUDA does not promise. If they do not,"
    return Finding("needs_concurrency", stall.ops, f"{opening} {stall.description}\n{_REPAIR}")


def _finding(verdict: Verdict, flaw: Flaw) -> Finding:
    return Finding(verdict, tuple(map(str, flaw.ops)), flaw.message)


def _mismatches(plan: Plan) -> Iterator[Flaw]:
    """Yield a flaw for each channel whose two ends take the micro-batches in different orders."""
    orders: dict[tuple[int, Action], list[int]] = defaultdict(list)  # The micro-batches at each end of a channel.
    for stage, action, microbatch in chain(*plan.transfers):
        orders[stage, action].append(microbatch)
    for (stage, action), sent in orders.items():
        if action not in SENDS:
            continue
        far_stage, far_action, _ = Op(stage, action, 0).partner
        received = orders[far_stage, far_action]
        if sent == received:
            continue
        position = next(position for position in range(len(sent)) if sent[position] != received[position])
        send = Op(stage, action, sent[position])
        receive = Op(far_stage, far_action, received[position])
        yield Flaw(
            (send, receive),
            f"A channel pairs by order alone, so {receive} would get the data of {send}. "
            "Put both ends in the same order.",
        )


def _races(entries: Sequence[Entry], ops: Sequence[Op], schedule: Schedule) -> Iterator[Flaw]:
    """Yield a flaw for each two ops of a rank that use the same memory, and that no wait puts in order."""
    doubtful = list(not_directly_ordered(entries, _conflicts(entries, schedule)))
    if not doubtful:
        return
    precedence = Precedence(entries)
    for first_position, second_position in doubtful:
        first = ops[first_position]
        second = ops[second_position]
        if precedence.holds(first, second):
            continue
        if second.action in SENDS:
            danger = f"{second} may read its tensor before {first} has written it."
        elif second.action in COMPUTE:
            danger = f"{second} may read its input before {first} has delivered it."
        else:
            danger = f"{second} may overwrite buffer {entries[second_position].buffer} while {first} still reads it."
        yield Flaw((first, second), f'{danger} Put {second} later in the list, with "after": ["{first}"].')


def _conflicts(entries: Sequence[Entry], schedule: Schedule) -> list[int]:
    """For each position of a list, return that of the op which has to be done with its memory first, or else -1."""
    computes = {entry.op: position for position, entry in enumerate(entries) if entry.op.action in COMPUTE}
    forwards = schedule.forwards
    backwards = schedule.backwards
    last_uses = schedule.last_uses
    conflicts = [-1] * len(entries)
    last_readers: dict[str, int] = {}
    for position, ((stage, action, microbatch), _, _, buffer) in enumerate(entries):
        if action in COMPUTE:
            continue
        table = forwards if action[-1] == "F" else backwards  # This is `Schedule.compute_of`, inlined for speed.
        compute = computes[table[stage][microbatch]]
        if action in SENDS:
            conflicts[position] = compute
        else:
            conflicts[compute] = position
            if buffer is not None:
                conflicts[position] = last_readers.get(buffer, -1)
                last_readers[buffer] = computes[last_uses[stage][microbatch]]
    return conflicts


def _stall(plan: Plan, queues: Sequence[Sequence[Op]], waits: Waits) -> _Stall | None:
    """Run the queues until they stop, and return the cycle that holds them up. Return None if they finish."""
    finished = set(finishing_order(queues, waits))
    head_of: dict[Op, Op] = {}
    for queue in queues:
        remaining = [op for op in queue if op not in finished]
        head_of.update((op, remaining[0]) for op in remaining)

    def obstacle(op: Op) -> Op:
        """Return what holds `op` up: the head of its queue, or else a wait that is unmet, or else its partner."""
        if head_of[op] != op:
            return head_of[op]
        for earlier in waits.get(op, ()):
            if earlier not in finished:
                return earlier
        return op.partner

    cycle = find_cycle(head_of.values(), obstacle)
    if not cycle:
        return None
    places = {entry.op: (rank, entry.stream) for rank, entries in enumerate(plan.ranks) for entry in entries}
    return _Stall(cycle_ops(cycle), describe_cycle(cycle, places.__getitem__))
