"""Step times that no plan can beat, whatever its cut, its placement of stages and its order."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import inf

from stageward.plans.costs import Costs, LayerCost

_HALVINGS = 10
_MOST_PLACEMENTS = 600
_MOST_GROUPS = 4


def lower_bound(costs: Costs, ranks: int, microbatches: int) -> float:
    """Return the larger of two bounds on the last op's end, plus the least time that has to follow it."""
    updates = [*(layer.update for layer in costs.layers), *(tied.update for tied in costs.tied)]
    ops = max(_by_busiest_rank(costs, ranks, microbatches), _by_slowest_layer(costs, ranks, microbatches))
    return ops + costs.commit + max(*updates, sum(updates) / ranks)


def _by_slowest_layer(costs: Costs, ranks: int, microbatches: int) -> float:
    """A layer waits for its first input, runs every micro-batch, and its last gradient then goes back to layer 0.

    Only weight gradients can overlap that way back, and only as many as the memory limit lets wait. One micro-batch's
    way to the loss and back bounds the step too, and crosses between ranks at least once for each rank but the first.
    """
    forwards = list(accumulate((layer.forward for layer in costs.layers), initial=0.0))
    inputs = [min(layer.backward_input, layer.whole_backward) for layer in costs.layers]
    backwards, bounds = list(accumulate(inputs, initial=0.0)), []
    for index, layer in enumerate(costs.layers):
        weights = min(layer.backward_weight, layer.whole_backward - inputs[index])
        held = costs.memory_limit * (1 + 1e-6) // layer.memory if costs.memory_limit and layer.memory else microbatches
        way_back = max(0.0, backwards[index] - min(held, microbatches) * weights)
        bounds.append(forwards[index] + microbatches * (layer.forward + inputs[index] + weights) + way_back)
    return max(*bounds, forwards[-1] + backwards[-1] + 2 * (ranks - 1) * costs.transfer)


def _by_busiest_rank(costs: Costs, ranks: int, microbatches: int) -> float:
    """A rank runs all micro-batches of its layers, which cannot be divided, and has to wait for some time besides.

    The n-th rank to start does so after n layers and n transfers. The n-th rank to get a gradient does so after the
    whole forward, and n layers and n transfers of the way back. Until then it can only run forwards, and no more of
    those than its memory holds. The first to get one is the rank of the last layer.
    """
    layers, transfer = costs.layers, costs.transfer
    backwards = [microbatches * min(x.whole_backward, x.backward_input + x.backward_weight) for x in layers]
    works = [microbatches * layer.forward + backward for layer, backward in zip(layers, backwards, strict=True)]
    reached_at = list(accumulate((layer.forward for layer in layers), initial=0.0))
    starts = [reached_at[n] + n * transfer for n in range(ranks)]
    way_back = (min(layer.backward_input, layer.whole_backward) + transfer for layer in layers[:-ranks:-1])
    gradients_at = list(accumulate(way_back, initial=reached_at[-1] + (ranks - 1) * transfer))
    forwards = _most_forwards(layers[:-1], costs.memory_limit or inf, microbatches)
    waits = [max(start, at - forwards) for start, at in zip(starts, gradients_at[1:], strict=False)]
    bound = _least_time(works, starts, 0.0)
    bound = _least_time(works[:-1], [works[-1], *waits], bound)
    return _least_time(backwards[:-1], [gradients_at[0] + backwards[-1], *gradients_at[1:]], bound)


def _most_forwards(layers: Sequence[LayerCost], memory: float, microbatches: int) -> float:
    """Return for how long a rank can run forwards of these layers before its memory is full."""
    most_per_memory = max((layer.forward / layer.memory for layer in layers if layer.memory), default=0.0)
    needing_none = microbatches * sum(layer.forward for layer in layers if not layer.memory)
    return needing_none + (memory * most_per_memory if most_per_memory else 0.0)


def _least_time(works: Sequence[float], taken: Sequence[float], known: float) -> float:
    """Bisect for the longest time that is too short to share out the works among ranks, of which each has lost some."""
    low = max(known, *taken, (sum(works) + sum(taken)) / len(taken))
    high, packing = low + max(works, default=0.0), _Packing(works)
    if not packing.may_fit([low - each for each in taken]):
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if packing.may_fit([middle - each for each in taken]) else (middle, high)
    return low


class _Packing:
    """Tries to prove that items do not fit into bins. It tries the largest in each bin, and counts the rest."""

    def __init__(self, sizes: Sequence[float]) -> None:
        self._sizes = sorted(sizes)
        self._sums = list(accumulate(self._sizes, initial=0.0))
        by_jump = sorted(range(1, len(sizes)), key=lambda n: self._sizes[n - 1] / (self._sizes[n] or 1))
        self._group_starts = [0, *by_jump[: _MOST_GROUPS - 1]]
        """Small items would pad the counts, so these are made without them too."""

    def may_fit(self, rooms: list[float]) -> bool:
        """False is a proof. True may only mean that the search has given up."""
        pending, budget = [(len(self._sizes), tuple(sorted(rooms)))], _MOST_PLACEMENTS * 8 // max(8, len(rooms)) ** 1.5
        while pending and budget > 0:
            budget -= 1
            left, free = pending.pop()
            if not left:
                return True
            if all(self._has_places(first, left, free) for first in self._group_starts if first < left):
                size = self._sizes[left - 1]
                after = {
                    (*free[:n], room - size, *free[n + 1 :]) for n, room in enumerate(free) if room >= size * (1 - 1e-9)
                }
                pending += ((left - 1, each) for each in sorted({tuple(sorted(each)) for each in after}))
        return bool(pending)

    def _has_places(self, first: int, left: int, rooms: Sequence[float]) -> bool:
        """Whether the items from `first` to `left` may fit, by their number and by their total.

        No bin holds more of them than it does of the smallest, and one that holds k is no fuller than the k largest.
        """
        sums, places, usable = self._sums, 0, 0.0
        for room in rooms:
            count = max(0, bisect_right(sums, (sums[first] + room) * (1 + 1e-9), first, left + 1) - 1 - first)
            places, usable = places + count, usable + min(max(room, 0.0), sums[left] - sums[left - count])
        return places >= left - first and usable >= (sums[left] - sums[first]) * (1 - 1e-9)
