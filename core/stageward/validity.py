"""The rules whose breach makes a plan `invalid`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stageward.ops import COMPUTE, RECEIVES, Op
from stageward.plan import DEFAULT_STREAM, Plan
from stageward.schedule import Schedule


class Flaw(NamedTuple):
    ops: tuple[Op, ...]
    message: str


def plan_flaws(plan: Plan) -> Iterator[Flaw]:
    """What is wrong with a plan's form. Each rule assumes those before it, so only the first flaw is sure."""
    yield from _entry_flaws(plan)
    yield from schedule_flaws(plan.schedule)
    yield from transfer_flaws(plan.schedule, [[entry.op for entry in entries] for entries in plan.ranks])
    cut, stages = plan.layers_per_stage, plan.schedule.stages
    if cut is not None and (len(cut) != stages or min(cut) < 1):
        yield Flaw((), f"layers_per_stage is {list(cut)}. Give a count of at least 1 for each of {stages} stages.")


def _entry_flaws(plan: Plan) -> Iterator[Flaw]:
    for rank, entries in enumerate(plan.ranks):
        earlier: set[Op] = set()
        for op, stream, after, buffer in entries:
            if op.action in COMPUTE and stream != DEFAULT_STREAM:
                yield Flaw((op,), f"{op} is on stream {stream}. Compute runs on {DEFAULT_STREAM}.")
            if buffer is not None and op.action not in RECEIVES:
                yield Flaw((op,), f"{op} names a buffer, which only a receive may do. Remove it.")
            for named in after:
                if named not in earlier:
                    yield Flaw((op, named), f"{op} is after {named}, which is no earlier op of rank {rank}.")
            earlier.add(op)


def schedule_flaws(schedule: Schedule) -> Iterator[Flaw]:
    if not schedule.ranks:
        yield Flaw((), "There are no ranks.")
    positions: dict[Op, int] = {}
    for rank, ops in enumerate(schedule.ranks):
        if not ops:
            yield Flaw((), f"Rank {rank} computes nothing. Give it a stage, or remove it.")
        for position, op in enumerate(ops):
            if (home := schedule.rank_of[op.stage]) != rank:
                yield Flaw((op,), f"Stage {op.stage} is on ranks {rank} and {home}. Keep it on one.")
            if op in positions:
                yield Flaw((op,), f"{op} appears twice. Remove one.")
            positions[op] = position
    for stage in range(schedule.stages):
        for microbatch in range(schedule.microbatches):
            forward = Op(stage, "F", microbatch)
            whole, inputs, weights = forward.doing("B"), forward.doing("I"), forward.doing("W")
            split = [op for op in (inputs, weights) if op in positions]
            if split and whole in positions:
                yield Flaw((whole, *split), f"{split[0]} repeats part of {whole}. Keep B, or both I and W.")
            for op in (forward, inputs, weights) if split else (forward, whole):
                if op not in positions:
                    yield Flaw((op,), f"{op} is missing. Each micro-batch needs F, and B or both I and W.")
    for rank, ops in enumerate(schedule.ranks):
        for position, op in enumerate(ops):
            for read in schedule.reads(op):
                if schedule.rank_of[read.stage] == rank and positions[read] > position:
                    yield Flaw((op, read), f"{op} comes before {read}, whose result it reads. Swap them.")


def transfer_flaws(schedule: Schedule, ranks: Sequence[Sequence[Op]]) -> Iterator[Flaw]:
    """Hold the transfers in `ranks` against those that the schedule needs."""
    needed: list[dict[Op, None]] = [{} for _ in ranks]
    for stage in range(schedule.stages - 1):
        here, there = schedule.rank_of[stage], schedule.rank_of[stage + 1]
        for index in range(schedule.microbatches if here != there else 0):
            needed[here][Op(stage, "SEND_F", index)] = needed[here][Op(stage, "RECV_B", index)] = None
            needed[there][Op(stage + 1, "RECV_F", index)] = needed[there][Op(stage + 1, "SEND_B", index)] = None
    for rank, ops in enumerate(ranks):
        seen: set[Op] = set()
        for op in ops:
            if op.action in COMPUTE:
                continue
            if op in seen:
                yield Flaw((op,), f"{op} appears twice. Remove one.")
            if op not in needed[rank]:
                yield Flaw((op,), f"{op} is surplus: rank {rank} has no such transfer to make. Remove it.")
            seen.add(op)
        for op in needed[rank]:
            if op not in seen:
                yield Flaw((op,), f"{op} is missing from rank {rank}, so {op.partner} has no partner. Add it.")
