"""Seeded plans that nobody would write."""

import random

from stageward.plans.lowering import Routing, lower
from stageward.plans.ops import COMPUTE, SENDS, Op
from stageward.plans.plan import Entry, Plan
from stageward.plans.schedule import Schedule


def random_schedule(pick):
    """Any placement, and any order that can finish."""
    ranks, microbatches = pick.randint(2, 3), pick.randint(1, 3)
    placement = [*range(ranks), *(pick.randrange(ranks) for _ in range(pick.randint(0, 2)))]
    pick.shuffle(placement)
    stages = range(len(placement))
    ways = [
        [Op(s, "F", m) for s in stages] + [Op(s, pick.choice("BI"), m) for s in reversed(stages)]
        for m in range(microbatches)
    ]
    lists = [[] for _ in range(ranks)]
    while ways := [way for way in ways if way]:
        op = pick.choice(ways).pop(0)
        lists[placement[op.stage]].append(op)
        if op.action == "I":
            ways.append([op.doing("W")])
    return Schedule(lists)


def random_lowered_plan(seed):
    pick = random.Random(seed)
    schedule = random_schedule(pick)
    some = [frozenset(rank for rank in range(len(schedule.ranks)) if pick.random() < 0.3) for _ in range(2)]
    return lower(schedule, Routing(*some))


def random_shuffled_plan(seed):
    """Transfers moved about and put on any stream, but never racing with their own compute op."""
    pick, plan = random.Random(seed), random_lowered_plan(seed)
    lists = []
    for entries in plan.ranks:
        ops = [entry.op for entry in entries]
        for transfer in [op for op in ops if op.action not in COMPUTE and pick.random() < 0.25]:
            ops.remove(transfer)
            at = ops.index(plan.schedule.compute_of(transfer))
            ops.insert(pick.randint(at + 1, len(ops)) if transfer.action in SENDS else pick.randint(0, at), transfer)
        transfers = [op for op in ops if op.action not in COMPUTE]
        after = {op: (plan.schedule.compute_of(op),) for op in transfers if op.action in SENDS}
        after |= {plan.schedule.compute_of(op): (op,) for op in transfers if op.action not in SENDS}
        streams = {op: pick.choice(("default", "a", "b", op.action)) for op in transfers}
        lists.append(tuple(Entry(op, streams.get(op, "default"), after.get(op, ())) for op in ops))
    return Plan(tuple(lists))


def without_each_wait(plan):
    """Each plan that lacks one wait, with the op that lost it and the op that it named."""
    for rank, entries in enumerate(plan.ranks):
        for index, entry in enumerate(entries):
            if entry.after:
                changed = (*entries[:index], entry._replace(after=()), *entries[index + 1 :])
                yield Plan((*plan.ranks[:rank], changed, *plan.ranks[rank + 1 :])), entry.op, entry.after[0]
