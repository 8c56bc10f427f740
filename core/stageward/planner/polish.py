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
from typing import NamedTuple

from stageward.plans.costs import StageCosts
from stageward.plans.ops import Op
from stageward.plans.schedule import Schedule
from stageward.plans.simulator import timeline

Edges = list[list[tuple[int, float]]]
"""For each op, the ops that wait for it, each with the time that has to pass in between."""

_PATIENCES = (0.2, 0.35, 0.35, 0.5)
_MOST_MEMORY_GROWTH = 1.25
"""However much memory is free, a rank holds at most this many times what it did in the given schedule."""
_WORST_TAKEN = 1.005
"""A round goes on from the last one's order, unless that is this many times slower than the best."""


class _Timing(NamedTuple):
    """The result of a pass: each rank's ops in order, and when each op ends."""

    orders: list[list[int]]
    ends: list[float]


class Polisher:
    """Improves one schedule, a round at a time, and keeps it within the memory limit.

    For speed, an op is known here by its index in `_ops`.
    """

    def __init__(self, schedule: Schedule, costs: StageCosts, limit: float) -> None:
        self._costs = costs
        self._placement = schedule.placement
        self._random = random.Random(0)
        timed = timeline(schedule, costs)
        self._ops = [op for _, op, _, _, _ in timed]
        self._ranks = [rank for rank, _, _, _, _ in timed]
        self._durations = [costs.time(op) for op in self._ops]
        self._memory_changes = [_memory_change(op, costs) for op in self._ops]
        index_of = {op: index for index, op in enumerate(self._ops)}

        self._successors: Edges = [[] for _ in timed]
        self._predecessors: Edges = []
        latest: dict[object, int] = {}
        for index, (_, op, remote_source, _, _) in enumerate(timed):
            waits = [(index_of[read], costs.transfer if read == remote_source else 0.0) for read in schedule.reads(op)]
            lane = (op.stage, op.action)
            if lane in latest:  # A stage keeps taking its micro-batches in the same order.
                waits.append((latest[lane], 0.0))
            latest[lane] = index
            self._predecessors.append(waits)
            for predecessor, delay in waits:
                self._successors[predecessor].append((index, delay))

        orders = [[index_of[op] for op in ops] for ops in schedule.ranks]
        self._best = _Timing(orders, [end for _, _, _, _, end in timed])
        self._current = self._best
        self.step_time = self._step_time(self._best)
        self._activation_limits = []
        for order, allowed in zip(orders, costs.activation_limits(self._placement, limit), strict=True):
            peak = max(accumulate(self._memory_changes[op] for op in order))
            self._activation_limits.append(max(peak, min(allowed, _MOST_MEMORY_GROWTH * peak)))

    def schedule(self) -> Schedule:
        return Schedule([[self._ops[op] for op in order] for order in self._best.orders])

    def improve(self) -> None:
        """Make a pass backwards, and one forwards."""
        successors = self._successors.copy()
        predecessors = self._predecessors.copy()
        for freeing, taking in self._memory_waits(self._current.orders):
            successors[freeing] = [*successors[freeing], (taking, 0.0)]
            predecessors[taking] = [*predecessors[taking], (freeing, 0.0)]
        backwards = self._list_schedule(predecessors, successors, self._current.ends)
        forwards = self._list_schedule(successors, predecessors, backwards.ends)
        step_time = self._step_time(forwards)
        if step_time < self.step_time:
            self.step_time = step_time
            self._best = forwards
        self._current = forwards if step_time <= _WORST_TAKEN * self.step_time else self._best

    def _step_time(self, timing: _Timing) -> float:
        return self._costs.step_time(self._placement, [timing.ends[order[-1]] for order in timing.orders])

    def _memory_waits(self, orders: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        """Pair each forward with the ops that have freed the memory that it takes, the oldest first.

        Any order in which it still comes after those stays within the memory limit.
        """
        pairs = []
        for order, limit in zip(orders, self._activation_limits, strict=True):
            freeing_ops: deque[int] = deque()
            available = limit * (1 + 1e-12)
            last_freeing = -1
            for op in order:
                need = self._memory_changes[op]
                if need < 0:
                    freeing_ops.append(op)
                elif need > 0:
                    if last_freeing >= 0 and available > 1e-9 * need:  # It takes the rest of what that op freed.
                        pairs.append((last_freeing, op))
                    available -= need
                    while available < -1e-9 * need and freeing_ops:
                        last_freeing = freeing_ops.popleft()
                        pairs.append((last_freeing, op))
                        available -= self._memory_changes[last_freeing]
        return pairs

    def _list_schedule(self, following: Edges, preceding: Edges, opposite_ends: Sequence[float]) -> _Timing:
        """Make one pass. The later an op ended in the last pass, which ran the other way, the more urgent it is."""
        # For speed, the loop below is one piece and reads only local names.
        durations = self._durations
        ranks = self._ranks
        patience = self._random.choice(_PATIENCES)
        unmet = list(map(len, preceding))
        arrivals = [0.0] * len(unmet)
        ends = [0.0] * len(unmet)
        free_at = [0.0] * len(self._activation_limits)
        # For each rank, the ops that wait for nothing but the arrival of their inputs, the most urgent first.
        offers: list[list[tuple[float, int]]] = [[] for _ in free_at]
        orders: list[list[int]] = [[] for _ in free_at]
        for op, count in enumerate(unmet):
            if not count:
                insort(offers[ranks[op]], (-opposite_ends[op], op))
        wake_ups = [(0.0, rank) for rank in range(len(offers))]
        while wake_ups:
            now, rank = heappop(wake_ups)
            if now < free_at[rank]:
                continue
            more_urgent_at = inf
            for offer in offers[rank]:
                op = offer[1]
                arrival = arrivals[op]
                if arrival <= now:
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
            end = now + durations[op]
            ends[op] = end
            free_at[rank] = end
            heappush(wake_ups, (end, rank))
            for other, delay in following[op]:
                if end + delay > arrivals[other]:
                    arrivals[other] = end + delay
                unmet[other] -= 1
                if not unmet[other]:
                    receiver = ranks[other]
                    insort(offers[receiver], (-opposite_ends[other], other))
                    if receiver != rank and arrivals[other] >= free_at[receiver]:
                        heappush(wake_ups, (arrivals[other], receiver))
        return _Timing(orders, ends)


def _memory_change(op: Op, costs: StageCosts) -> float:
    """Return the memory that an op takes. It is negative for a B or a W, which frees what the forward took."""
    if op.action == "F":
        return costs.memory[op.stage]
    if op.action == "I":
        return 0.0
    return -costs.memory[op.stage]
