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
_HEAT = 0.003


def usual_placements(ranks: int, chunk_counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yield placements in which the stages zigzag over the ranks, or loop round them.

    The last layer is often heavy, so in some of them rank 0 holds only the last stage, or only the first and the last.
    """
    for chunks in chunk_counts:
        for body in (range(ranks), range(1, ranks)):
            zigzag = tuple(rank for chunk in range(chunks) for rank in (body[::-1] if chunk % 2 else body))
            for path in (zigzag, tuple(body) * chunks):
                yield from (path, (*path, 0)) if len(body) == ranks else ((0, *path, 0), (*path, 0))


class Finishes:
    """Estimates when the ranks finish, without a simulation. It counts only the idling that no order can avoid."""

    def __init__(self, costs: Costs, ranks: int, microbatches: int, limit: float) -> None:
        self._costs, self._ranks, self._microbatches = costs, ranks, microbatches
        layers, work = costs.layers, costs.work(microbatches)
        self._sums = list(accumulate(work, initial=0.0))
        self._forwards = list(accumulate((layer.forward for layer in layers), initial=0.0))
        self._inputs = list(accumulate((layer.backward_input for layer in layers), initial=0.0))
        self._forward_share = self._forwards[-1] / (self._sums[-1] or 1.0)
        self._weight_share = sum(layer.backward_weight for layer in layers) / (self._sums[-1] or 1.0)
        room = limit - sum(layer.state for layer in layers) / ranks
        self._most_held = room * median(each / (x.memory or 1e-30) for each, x in zip(work, layers, strict=True))
        """For how much work a rank can hold the activations."""
        self._usual = median(work)
        self._plain_sums = list(accumulate((min(each, 1.5 * self._usual) for each in work), initial=0.0))
        """The running sums of the work, without the excess of an outsized layer, which no cut can even out."""

    def latest(self, cut: Sequence[int], rank_of: Sequence[int]) -> float:
        """It is infinite if a rank has no layer."""
        return max(self._ends(list(accumulate(cut, initial=0)), rank_of))

    def even_out(
        self, rank_of: Sequence[int], evenness: float, moves: int, pick: random.Random
    ) -> tuple[float, Layout]:
        """Shift runs of boundaries by simulated annealing, and return a rating with the layout. Stages may vanish.

        Long ops hold short ones up, so `evenness` says how much the stages' sizes count besides the ranks' finishes.
        """
        stages, plain = len(rank_of), self._plain_sums
        mean = self._microbatches * self._sums[-1] / self._ranks

        def rating(bounds: Sequence[int]) -> float:
            ends = self._ends(bounds, rank_of)
            if not 0 < (latest := max(ends)) < inf:
                return latest
            squares = sum([(plain[end] - plain[start]) ** 2 for start, end in pairwise(bounds)])
            nearly_latest: float = latest * sum([(end / latest) ** _POWER for end in ends]) ** (1 / _POWER)
            return nearly_latest + evenness * squares / (plain[-1] or 1.0)

        inner = (bisect_left(plain, plain[-1] * stage / stages - self._usual / 2) for stage in range(1, stages))
        bounds = [0, *inner, len(plain) - 1]
        best = current = rating(bounds), bounds
        for move in range(moves if stages > 1 else 0):
            bounds, first = current[1], 1 + int(pick.random() * (stages - 1))
            last, shift = min(stages, first + 1 + int(pick.expovariate(0.3))), 1 if pick.random() < 0.5 else -1
            bounds = bounds[:first] + [bound + shift for bound in bounds[first:last]] + bounds[last:]
            if bounds[first - 1] <= bounds[first] and bounds[last - 1] <= bounds[last]:
                allowance = -_HEAT * mean * (1 - move / moves) * log(1 - pick.random())
                if (rated := rating(bounds)) < current[0] + allowance:
                    best = min(best, current := (rated, bounds))
        kept = [
            (end - start, rank) for (start, end), rank in zip(pairwise(best[1]), rank_of, strict=True) if end > start
        ]
        return best[0], (tuple(count for count, _ in kept), tuple(rank for _, rank in kept))

    def _ends(self, bounds: Sequence[int], rank_of: Sequence[int]) -> list[float]:
        """Return each rank's finish, and that of the last micro-batch if it queues only at the longest stage.

        A rank idles until its first input comes, or until its first gradient does, less the forwards that it can hold.
        After its last gradient has left, it can only run the weight gradients that it has put off.
        """
        sums, forwards, inputs, overhead = self._sums, self._forwards, self._inputs, self._costs.op_overhead
        loads, firsts, lasts = [0.0] * self._ranks, {}, {}
        stages, longest = 0, 0.0
        for rank, start, end in zip(rank_of, bounds, bounds[1:], strict=False):
            if end > start:
                loads[rank] += (load := sums[end] - sums[start] + 2 * overhead)
                if load > longest:
                    longest = load
                if rank not in firsts:
                    firsts[rank] = start, stages
                lasts[rank] = end, (stages := stages + 1)
        if len(firsts) < self._ranks:
            return [inf]
        hop, there_and_back = self._costs.transfer + overhead, forwards[-1] + inputs[-1]
        ends = [there_and_back + 2 * (stages - 1) * hop + (self._microbatches - 1) * longest * (1 - self._weight_share)]
        for rank, (start, before) in firsts.items():
            (end, so_far), work = lasts[rank], self._microbatches * loads[rank]
            held, gradient_at = (
                min(work, self._most_held),
                there_and_back - inputs[end] + (2 * stages - so_far - 1) * hop,
            )
            filling = max(forwards[start] + before * hop, gradient_at - held * self._forward_share)
            ends.append(filling + work + max(0.0, inputs[start] + before * hop - held * self._weight_share))
        return ends
