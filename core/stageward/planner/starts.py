"""Where the search starts: usual placements of stages, each with a cut that evens out when the ranks finish."""

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import inf, log
from statistics import median

from stageward.plans.costs import Costs

Layout = tuple[tuple[int, ...], tuple[int, ...]]
"""The layers of each stage, and the rank of each stage."""

_POWER = 32
"""The norm of this order is nearly the latest of the finishes, but it also falls when another one does."""
_TEMPERATURE = 0.003
"""The temperature at which the annealing starts, as a share of a rank's mean work in a step."""


def usual_placements(ranks: int, chunk_counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield placements in which the stages zigzag over the ranks, or loop round them.

    The last layer is often heavy, so in some of them rank 0 holds only the last stage, or only the first and the last.
    """
    for chunks in chunk_counts:
        for path in _zigzag_and_loop(range(ranks), chunks):
            yield path
            yield (*path, 0)
        for path in _zigzag_and_loop(range(1, ranks), chunks):
            yield (0, *path, 0)
            yield (*path, 0)


def _zigzag_and_loop(ranks: range, chunks: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    zigzag: list[int] = []
    for chunk in range(chunks):
        zigzag.extend(reversed(ranks) if chunk % 2 else ranks)
    return tuple(zigzag), tuple(ranks) * chunks


class FinishEstimator:
    """Estimates when the ranks finish, without a simulation. It counts only the idling that no order can avoid."""

    def __init__(self, costs: Costs, ranks: int, microbatches: int, limit: float) -> None:
        self._costs = costs
        self._ranks = ranks
        self._microbatches = microbatches
        layers = costs.layers
        works = costs.work(microbatches)
        self._work_sums = list(accumulate(works, initial=0.0))
        self._forward_sums = list(accumulate((layer.forward for layer in layers), initial=0.0))
        self._input_sums = list(accumulate((layer.backward_input for layer in layers), initial=0.0))
        total_work = self._work_sums[-1] or 1.0
        self._forward_share = self._forward_sums[-1] / total_work
        self._weight_share = sum(layer.backward_weight for layer in layers) / total_work
        activation_limit = limit - sum(layer.state for layer in layers) / ranks
        work_per_memory = median(work / (layer.memory or 1e-30) for work, layer in zip(works, layers, strict=True))
        self._most_work_in_flight = activation_limit * work_per_memory
        """For how much work a rank can hold the activations."""
        self._median_work = median(works)
        self._capped_sums = list(accumulate((min(work, 1.5 * self._median_work) for work in works), initial=0.0))
        """The running sums of the work, without the excess of an outsized layer, which no cut can even out."""

    def latest(self, cut: Sequence[int], rank_of: Sequence[int]) -> float:
        """Return the latest finish under a layout. It is infinite if a rank has no layer."""
        return max(self._finishes(list(accumulate(cut, initial=0)), rank_of))

    def even_out(self, rank_of: Sequence[int], evenness: float, moves: int, rng: random.Random) -> tuple[float, Layout]:
        """Shift runs of boundaries by simulated annealing, and return a rating with the layout. Stages may vanish.

        Long ops hold short ones up, so `evenness` says how much the stages' sizes count besides the ranks' finishes.
        """
        stages = len(rank_of)
        if stages == 1:
            moves = 0
        mean_work = self._microbatches * self._work_sums[-1] / self._ranks
        bounds = self._even_bounds(stages)
        rating = self._rating(bounds, rank_of, evenness)
        best = (rating, bounds)
        for move in range(moves):
            first = 1 + int(rng.random() * (stages - 1))
            last = min(stages, first + 1 + int(rng.expovariate(0.3)))
            shift = 1 if rng.random() < 0.5 else -1
            moved = bounds[:first] + [bound + shift for bound in bounds[first:last]] + bounds[last:]
            if moved[first - 1] > moved[first] or moved[last - 1] > moved[last]:
                continue
            allowance = -_TEMPERATURE * mean_work * (1 - move / moves) * log(1 - rng.random())
            moved_rating = self._rating(moved, rank_of, evenness)
            if moved_rating < rating + allowance:
                bounds = moved
                rating = moved_rating
                best = min(best, (rating, bounds))
        best_rating, best_bounds = best
        return best_rating, _without_empty_stages(best_bounds, rank_of)

    def _even_bounds(self, stages: int) -> list[int]:
        sums = self._capped_sums
        inner = [bisect_left(sums, sums[-1] * stage / stages - self._median_work / 2) for stage in range(1, stages)]
        return [0, *inner, len(sums) - 1]

    def _rating(self, bounds: Sequence[int], rank_of: Sequence[int], evenness: float) -> float:
        """Return nearly the latest finish, plus a penalty for uneven stages. Lower is better."""
        finishes = self._finishes(bounds, rank_of)
        latest = max(finishes)
        if not 0 < latest < inf:
            return latest
        sums = self._capped_sums
        squares = sum([(sums[end] - sums[start]) ** 2 for start, end in pairwise(bounds)])
        nearly_latest: float = latest * sum([(finish / latest) ** _POWER for finish in finishes]) ** (1 / _POWER)
        return nearly_latest + evenness * squares / (sums[-1] or 1.0)

    def _finishes(self, bounds: Sequence[int], rank_of: Sequence[int]) -> list[float]:
        """Return each rank's finish, and that of the last micro-batch if it queues only at the longest stage.

        A rank idles until its first input comes, or until its first gradient does, less the forwards that it can hold.
        After its last gradient has left, it can only run the weight gradients that it has put off.
        """
        # This runs for every move of the annealing, so what its loops look up is put in local names, for speed.
        work_sums = self._work_sums
        forward_sums = self._forward_sums
        input_sums = self._input_sums
        overhead = self._costs.op_overhead

        loads = [0.0] * self._ranks
        firsts = {}  # For each rank, where its first stage starts, and how many stages come before that.
        lasts = {}  # For each rank, where its last stage ends, and how many stages there are up to there.
        stages = 0
        longest = 0.0
        for rank, start, end in zip(rank_of, bounds, bounds[1:], strict=False):
            if end > start:
                load = work_sums[end] - work_sums[start] + 2 * overhead
                loads[rank] += load
                if load > longest:
                    longest = load
                if rank not in firsts:
                    firsts[rank] = (start, stages)
                stages += 1
                lasts[rank] = (end, stages)
        if len(firsts) < self._ranks:
            return [inf]

        hop = self._costs.transfer + overhead
        round_trip = forward_sums[-1] + input_sums[-1]
        queueing = (self._microbatches - 1) * longest * (1 - self._weight_share)
        finishes = [round_trip + 2 * (stages - 1) * hop + queueing]
        for rank, (start, stages_before) in firsts.items():
            end, stages_up_to_end = lasts[rank]
            work = self._microbatches * loads[rank]
            in_flight = min(work, self._most_work_in_flight)
            input_at = forward_sums[start] + stages_before * hop
            gradient_at = round_trip - input_sums[end] + (2 * stages - stages_up_to_end - 1) * hop
            filling = max(input_at, gradient_at - in_flight * self._forward_share)
            draining = max(0.0, input_sums[start] + stages_before * hop - in_flight * self._weight_share)
            finishes.append(filling + work + draining)
        return finishes


def _without_empty_stages(bounds: Sequence[int], rank_of: Sequence[int]) -> Layout:
    cut = []
    placement = []
    for (start, end), rank in zip(pairwise(bounds), rank_of, strict=True):
        if end > start:
            cut.append(end - start)
            placement.append(rank)
    return tuple(cut), tuple(placement)
