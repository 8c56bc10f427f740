"""Shortens a schedule by ordering its ops again, backwards in time and then forwards.

A list scheduler fills a pipeline well and drains it badly, as it cannot see which ops the end will wait for. Run
backwards, it sees just that. So each pass takes the ops in the order that the last pass, in the other direction, has
found. Project scheduling knows this as forward-backward improvement.
"""

import random
from bisect import insort
from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate
from math import inf

from stageward.plans.costs import StageCosts
from stageward.plans.schedule import Schedule
from stageward.plans.simulator import timeline

Edges = list[list[tuple[int, float]]]
"""For each op, the ops that wait for it, each with the time that has to pass in between."""

_PATIENCES = (0.2, 0.35, 0.35, 0.5)
_MOST_TIMES_HELD = 1.25
"""However much memory is free, a rank holds at most this many times what it did in the given schedule."""
_WORST_TAKEN = 1.005
"""A round goes on from the last one's order, unless that is this many times slower than the best."""


class Polisher:
    """Improves one schedule, a round at a time, and keeps it within the memory limit. Ops go by numbers here."""

    def __init__(self, schedule: Schedule, costs: StageCosts, limit: float) -> None:
        self._costs, self._placement, self._random = costs, schedule.placement, random.Random(0)
        timed = {op: (rank, remote, end) for rank, op, remote, _, end in timeline(schedule, costs)}
        self._ops = ops = list(timed)
        number = {op: index for index, op in enumerate(ops)}
        self._ranks = [rank for rank, _, _ in timed.values()]
        self._durations = list(map(costs.time, ops))
        self._takes = [costs.memory[op.stage] * {"F": 1, "I": 0}.get(op.action, -1) for op in ops]
        self._later: Edges = [[] for _ in ops]
        self._earlier: Edges = [[] for _ in ops]
        latest: dict[object, int] = {}
        for index, (op, (_, remote, _)) in enumerate(timed.items()):
            waits = [(number[read], costs.transfer * (read == remote)) for read in schedule.reads(op)]
            if op[:2] in latest:  # A stage keeps taking its micro-batches in the same order.
                waits.append((latest[op[:2]], 0.0))
            latest[op[:2]], self._earlier[index] = index, waits
            for other, delay in waits:
                self._later[other].append((index, delay))
        self._best = self._current = (
            [[number[op] for op in own] for own in schedule.ranks],
            [t[2] for t in timed.values()],
        )
        self.step_time = self._step_time(*self._best)
        self._rooms = []
        for order, room in zip(self._best[0], costs.rooms(self._placement, limit), strict=True):
            held = max(accumulate(self._takes[op] for op in order))
            self._rooms.append(max(held, min(room, _MOST_TIMES_HELD * held)))

    def schedule(self) -> Schedule:
        return Schedule([[self._ops[op] for op in order] for order in self._best[0]])

    def improve(self) -> None:
        """Make a pass backwards, and one forwards."""
        orders, ends = self._current
        later, earlier = self._later.copy(), self._earlier.copy()
        for freeing, taking in self._handovers(orders):
            later[freeing] = [*later[freeing], (taking, 0.0)]
            earlier[taking] = [*earlier[taking], (freeing, 0.0)]
        for following, preceding in ((earlier, later), (later, earlier)):
            orders, ends = self._list_schedule(following, list(map(len, preceding)), ends)
        if (step_time := self._step_time(orders, ends)) < self.step_time:
            self.step_time, self._best = step_time, (orders, ends)
        self._current = (orders, ends) if step_time <= _WORST_TAKEN * self.step_time else self._best

    def _step_time(self, orders: Sequence[Sequence[int]], ends: Sequence[float]) -> float:
        return self._costs.step_time(self._placement, [ends[order[-1]] for order in orders])

    def _handovers(self, orders: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        """Pair each forward with the ops that have freed the memory that it takes, the oldest first.

        Any order in which it still comes after those stays within the memory limit.
        """
        pairs = []
        for order, unused in zip(orders, self._rooms, strict=True):
            freed: deque[int] = deque()
            left, last = unused * (1 + 1e-12), -1
            for op in order:
                if (need := self._takes[op]) < 0:
                    freed.append(op)
                elif need:
                    if last >= 0 and left > 1e-9 * need:
                        pairs.append((last, op))
                    left -= need
                    while left < -1e-9 * need and freed:
                        pairs.append((last := freed.popleft(), op))
                        left -= self._takes[last]
        return pairs

    def _list_schedule(
        self, following: Edges, unmet: list[int], opposite_ends: Sequence[float]
    ) -> tuple[list[list[int]], list[float]]:
        """Return each rank's order and each op's end. The later an op ended in the last pass, the more urgent it is."""
        durations, ranks, patience = self._durations, self._ranks, self._random.choice(_PATIENCES)
        arrivals, ends, free_at = [0.0] * len(unmet), [0.0] * len(unmet), [0.0] * len(self._rooms)
        offers: list[list[tuple[float, int]]] = [[] for _ in free_at]
        orders: list[list[int]] = [[] for _ in free_at]
        for op in (op for op, count in enumerate(unmet) if not count):
            insort(offers[ranks[op]], (-opposite_ends[op], op))
        wake_ups = [(0.0, rank) for rank in range(len(offers))]
        while wake_ups:
            now, rank = heappop(wake_ups)
            if now < free_at[rank]:
                continue
            more_urgent_at = inf
            for offer in offers[rank]:
                if (arrival := arrivals[op := offer[1]]) <= now:
                    break
                if arrival < more_urgent_at:
                    more_urgent_at = arrival
            else:
                if more_urgent_at < inf:
                    heappush(wake_ups, (more_urgent_at, rank))
                continue
            if more_urgent_at < now + patience * durations[op]:
                heappush(wake_ups, (more_urgent_at, rank))
                continue
            offers[rank].remove(offer)
            orders[rank].append(op)
            end = ends[op] = free_at[rank] = now + durations[op]
            heappush(wake_ups, (end, rank))
            for other, delay in following[op]:
                if end + delay > arrivals[other]:
                    arrivals[other] = end + delay
                unmet[other] -= 1
                if not unmet[other]:
                    insort(offers[receiver := ranks[other]], (-opposite_ends[other], other))
                    if receiver != rank and arrivals[other] >= free_at[receiver]:
                        heappush(wake_ups, (arrivals[other], receiver))
        return orders, ends
