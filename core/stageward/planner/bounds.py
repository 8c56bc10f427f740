"""Step times that no plan can beat, whatever its cut, its placement of stages and its order.

The bound is loose for a model of many layers with only one or two micro-batches for each rank. It does not see that
fewer stages save transfers only by making ranks wait longer, nor that one op holds up another.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import inf

from stageward.planner.placement_bound import LeastCosts, PlacementBound, most_work_held
from stageward.planner.supply_bound import supply_bound
from stageward.plans.costs import Costs

_HALVINGS = 10
_MOST_PLACEMENTS = 600
_MOST_GROUPS = 4


def lower_bound(costs: Costs, ranks: int, microbatches: int) -> float:
    """Return the largest of four bounds on the last op's end, plus the least time that has to follow it."""
    updates = [*(layer.update for layer in costs.layers), *(tied.update for tied in costs.tied)]
    last_end = max(bound(costs, ranks, microbatches) for bound in (_by_busiest_rank, _by_slowest_layer, supply_bound))
    last_end = PlacementBound(costs, ranks, microbatches).least(last_end)
    return last_end + costs.commit + max(*updates, sum(updates) / ranks)


def _by_slowest_layer(costs: Costs, ranks: int, microbatches: int) -> float:
    """Bound the last op's end by the layer that takes longest.

    A layer waits for its first input, runs every micro-batch, and its last gradient then goes back to layer 0.

    Only weight gradients can overlap that way back, and only as many as the memory limit lets wait. One micro-batch's
    way to the loss and back bounds the step too, and crosses between ranks at least once for each rank but the first.
    """
    layers = [LeastCosts.of(layer, costs.memory_limit, microbatches) for layer in costs.layers]
    forwards = list(accumulate((layer.forward for layer in layers), initial=0.0))
    backwards = list(accumulate((layer.inputs for layer in layers), initial=0.0))
    bounds = []
    for index, layer in enumerate(layers):
        way_back = max(0.0, backwards[index] - layer.in_flight * layer.weights)
        bounds.append(forwards[index] + microbatches * (layer.forward + layer.inputs + layer.weights) + way_back)
    round_trip = forwards[-1] + backwards[-1] + 2 * (ranks - 1) * costs.transfer
    return max(*bounds, round_trip)


def _by_busiest_rank(costs: Costs, ranks: int, microbatches: int) -> float:
    """Bound the last op's end by the rank that finishes last.

    A rank runs all micro-batches of its layers, which cannot be divided, and has to wait for some time besides.

    The n-th rank to start does so after n layers and n transfers. The n-th rank to get a gradient does so after the
    whole forward, and n layers and n transfers of the way back. Until then it can only run forwards, and no more of
    those than its memory holds. The first to get one is the rank of the last layer.

    That rank runs every op of the last layer, and all its other backwards, after that layer's first input has come. So
    it can take only layers whose backwards fit into the time that is then left.
    """
    layers = costs.layers
    transfer = costs.transfer
    backwards = [
        microbatches * min(layer.whole_backward, layer.backward_input + layer.backward_weight) for layer in layers
    ]
    works = [microbatches * layer.forward + backward for layer, backward in zip(layers, backwards, strict=True)]
    reached_at = list(accumulate((layer.forward for layer in layers), initial=0.0))
    starts = [reached_at[n] + n * transfer for n in range(ranks)]
    way_back = (min(layer.backward_input, layer.whole_backward) + transfer for layer in layers[:-ranks:-1])
    gradients_at = list(accumulate(way_back, initial=reached_at[-1] + (ranks - 1) * transfer))
    forwards = most_work_held([layer.forward for layer in layers[:-1]], layers[:-1], costs.memory_limit, microbatches)
    waits = [max(start, at - forwards) for start, at in zip(starts, gradients_at[1:], strict=False)]
    last_layer_ends_at = reached_at[-2] + (ranks - 1) * transfer + works[-1]

    def room_beside_last_layer(time: float) -> float:
        return _most_work(works[:-1], backwards[:-1], time - last_layer_ends_at)

    bound = _least_time(works, starts, last_layer_ends_at)
    bound = _least_time(works[:-1], [works[-1], *waits], bound, room_beside_last_layer)
    return _least_time(backwards[:-1], [gradients_at[0] + backwards[-1], *gradients_at[1:]], bound)


def _most_work(works: Sequence[float], backwards: Sequence[float], time: float) -> float:
    """Return the most work of layers whose backwards fit into `time`, if one may count in part. If all do, any."""
    most = 0.0
    for work, backward in sorted(zip(works, backwards, strict=True), key=lambda pair: pair[1] / (pair[0] or 1)):
        if backward > time:
            return most + work * time / backward if time > 0 else most
        most += work
        time -= backward
    return inf


def _least_time(
    works: Sequence[float],
    lost_times: Sequence[float],
    known_bound: float,
    room_of_first: Callable[[float], float] = lambda _: inf,
) -> float:
    """Bisect for the longest time that is too short to share the works out among the ranks.

    Each rank has lost its entry of `lost_times` already, to waiting or to other work. Within a time, the first rank
    can also take no more than `room_of_first` gives.
    """
    packing = _Packing(works)

    def may_suffice(time: float) -> bool:
        first, *others = (time - lost for lost in lost_times)
        return packing.may_fit([min(first, room_of_first(time)), *others])

    low = max(known_bound, *lost_times, (sum(works) + sum(lost_times)) / len(lost_times))
    high = low + max(works, default=0.0)
    if may_suffice(low):
        return low
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if may_suffice(middle):
            high = middle
        else:
            low = middle
    return low


class _Packing:
    """Tries to prove that items do not fit into bins. It tries the largest in each bin, and counts the rest."""

    def __init__(self, sizes: Sequence[float]) -> None:
        self._sizes = sorted(sizes)
        self._sums = list(accumulate(self._sizes, initial=0.0))
        by_jump = sorted(range(1, len(sizes)), key=lambda n: self._sizes[n - 1] / (self._sizes[n] or 1))
        self._group_starts = [0, *by_jump[: _MOST_GROUPS - 1]]
        """Small items would pad the counts, so each count is also made from the largest jumps in size upwards."""

    def may_fit(self, capacities: list[float]) -> bool:
        """Whether the items may fit these bins. False is a proof, but True may only mean that the search gave up."""
        budget = _MOST_PLACEMENTS * 8 // max(8, len(capacities)) ** 1.5
        # A state is the number of items that are left, which are the smallest, and the free space of each bin.
        pending = [(len(self._sizes), tuple(sorted(capacities)))]
        while pending and budget > 0:
            budget -= 1
            left, free = pending.pop()
            if not left:
                return True
            if all(self._has_places(first, left, free) for first in self._group_starts if first < left):
                for free_after in _ways_to_place(self._sizes[left - 1], free):
                    pending.append((left - 1, free_after))
        return bool(pending)

    def _has_places(self, first: int, left: int, free: Sequence[float]) -> bool:
        """Whether the items from `first` to `left` may fit, by their number and by their total.

        No bin holds more of them than it does of the smallest, and one that holds k is no fuller than the k largest.
        """
        sums = self._sums
        places = 0
        usable = 0.0
        for space in free:
            count = max(0, bisect_right(sums, (sums[first] + space) * (1 + 1e-9), first, left + 1) - 1 - first)
            places += count
            usable += min(max(space, 0.0), sums[left] - sums[left - count])
        return places >= left - first and usable >= (sums[left] - sums[first]) * (1 - 1e-9)


def _ways_to_place(size: float, free: tuple[float, ...]) -> list[tuple[float, ...]]:
    """Return the bins' free space after an item has gone into one of them, once for each distinct result."""
    results = set()
    for index, space in enumerate(free):
        if space >= size * (1 - 1e-9):
            results.add(tuple(sorted((*free[:index], max(0.0, space - size), *free[index + 1 :]))))
    return sorted(results)
