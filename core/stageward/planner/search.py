"""Local search over the cut, the placement of stages and the list scheduler's policy."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest
from math import ceil, inf, log

from stageward.planner.cuts import Choice, balanced_cut
from stageward.planner.list_scheduler import ListScheduler, Policy
from stageward.planner.neighbours import MAX_STAGES_PER_RANK, Candidate, Neighbours
from stageward.planner.polish import Polisher
from stageward.planner.starts import FinishEstimator, Layout, usual_placements
from stageward.plans.costs import Costs
from stageward.plans.simulator import ideal_step_time

_OPS_BUDGET = 340_000
"""The search stops after simulating about this many ops. A time limit would make its result depend on the machine."""
_MOST_BUDGETS = 6
"""With few micro-batches for each rank there is more idle time to win, so the budget is up to this many times that.

On the profiles that are furthest from the bound, four times the budget gains only one or two percent.
"""
_OPS_PER_LAYER_AND_RANK = 12_000
"""A small model has few layouts, and so gets a smaller budget."""
_OPS_PER_TRIAL = 100
"""What a trial costs besides its simulation."""
_STARTING_SHARE = 0.25
_POLISHING_SHARE = 0.4
"""The shares of the budget for finding starts and for polishing. The walks get the rest."""
_WALKING_ROUNDS = ((6, 0.3), (3, 0.3), (1, 0.4))
"""For each round, how many walks go on, and their share of the budget for walking."""
_PLACEMENTS_KEPT = 16
_PASSES_EACH = 16
"""As many layouts are polished as the budget gives this many passes."""
_GOOD_ENOUGH = 1.005
"""The search ends early at this many times the lower bound."""
_FAR = 1.05
"""Above this many times the lower bound, a model that is not small gets a second search."""
_THRIFTY = Policy(stretch=2.0, patience=0.35)
_ROOMY = Policy(stretch=2.7, patience=0.3)
"""The policies that the first search and the second start with."""
_EXTRA_IN_FLIGHT_PER_RANK = 4


@dataclass(frozen=True)
class Rating:
    """A candidate that fits in memory, and how fast the list scheduler's order for it is."""

    candidate: Candidate
    step_time: float
    score: float
    """What a walk minimizes: the step time, plus a tenth of the mean time at which the ranks finish.

    Many moves leave the step time as it is, and the second term tells which of those lead somewhere better.
    """


def _time_and_stages(rating: Rating) -> tuple[float, int]:
    return rating.step_time, len(rating.candidate.cut)


class LocalSearch:
    """Looks for the fastest plan within a memory limit, by random walks from several starts, and then by polishing.

    It is seeded, and its budget counts ops, so the same costs always give the same result. If `cut` is given, every
    candidate keeps it.
    """

    def __init__(self, costs: Costs, ranks: int, microbatches: int, limit: float, cut: Sequence[int] | None) -> None:
        self._costs = costs
        self._ranks = ranks
        self._microbatches = microbatches
        self._limit = limit
        self._cut = cut
        self._layers = len(costs.layers)
        self._finishes = FinishEstimator(costs, ranks, microbatches, limit)
        self._random = random.Random(0)
        self._neighbours = Neighbours(
            ranks, self._random, may_change_split=costs.split_costs_more, may_change_cut=not cut
        )
        self._tried: dict[Candidate, Rating | None] = {}
        self._simulated = min(microbatches, max(2 * ranks, 8))
        """A trial simulates only this many micro-batches, as ranks idle mostly while the pipeline fills and drains."""
        budget = _OPS_BUDGET * min(max(4 * ranks / microbatches, 1) ** 2, _MOST_BUDGETS)
        most_ops = _OPS_PER_LAYER_AND_RANK * self._layers * (ranks - 1)
        self._budget = min(budget, most_ops)
        self._has_second_budget = 2 * budget <= most_ops
        self._ops_left = 0.0

    def run(self, bound: float) -> Choice | None:
        """Return the fastest plan found, or None if none fits in memory. No plan can be faster than `bound`.

        Walks stall, so a longer search gains less than a new one. If the first ends far from the bound, there is a
        second, with more micro-batches in flight. That takes more memory, but often fills the pipeline sooner.
        """
        first = self._search(bound, _THRIFTY, extra_in_flight=0)
        if not (first and self._has_second_budget) or self._step_time(first) <= bound * _FAR:
            return first
        second = self._search(bound, _ROOMY, extra_in_flight=_EXTRA_IN_FLIGHT_PER_RANK * self._ranks)
        return min(first, second or first, key=self._step_time)

    def _step_time(self, choice: Choice) -> float:
        return ideal_step_time(choice.schedule, choice.stage_costs(self._costs))

    def _search(self, bound: float, policy: Policy, extra_in_flight: int) -> Choice | None:
        """Walking and polishing each go in three rounds, of which each keeps only the best few of the round before."""
        self._random.seed(0)
        self._tried.clear()
        self._ops_left = self._budget
        polishing_ops = _POLISHING_SHARE * self._ops_left
        starts = list(self._starts(bound, policy, extra_in_flight))
        walking_ops = self._ops_left - polishing_ops
        walkers = starts
        for count, share in _WALKING_ROUNDS:
            walkers = sorted(walkers, key=lambda rating: rating.score)[:count]
            if walkers and walkers[0].step_time > bound * _GOOD_ENOUGH:
                walkers = [self._walk(rating, walking_ops * share / len(walkers)) for rating in walkers]

        # A start is more regular than what a walk has made of it, and so often gains more from polishing. So the best
        # of all candidates and the best of the starts take turns.
        best_tried = sorted((rating for rating in self._tried.values() if rating), key=_time_and_stages)
        best_starts = sorted(starts, key=_time_and_stages)
        ratings: list[Rating] = []
        for pair in zip_longest(best_tried, best_starts):
            ratings.extend(rating for rating in pair if rating)
        return self._polish(ratings, polishing_ops, bound) if ratings else None

    def _starts(self, bound: float, policy: Policy, extra_in_flight: int) -> Iterator[Rating]:
        """Rate the first layouts, until their share of the budget is spent or one is good enough."""
        fastest = inf
        stop_at = self._ops_left * (1 - _STARTING_SHARE)
        layouts = self._layouts_of_cut(self._cut) if self._cut else self._layouts(stop_at)
        splits = (True, False) if self._costs.split_costs_more else (True,)
        for cut, placement in layouts:
            for split in splits:
                extras = (extra_in_flight,) * len(cut)
                candidate = Candidate(cut, placement, replace(policy, split=split, extra_in_flight=extras))
                if candidate in self._tried:
                    continue
                rating = self._try(candidate, 1.06 * fastest)
                if rating:
                    fastest = min(fastest, rating.step_time)
                    yield rating
            if fastest < inf and (self._ops_left < stop_at or fastest <= bound * _GOOD_ENOUGH):
                return

    def _layouts_of_cut(self, cut: Sequence[int]) -> Iterator[Layout]:
        """Yield the user's cut with each usual placement that gives every rank a stage."""
        chunks = ceil(len(cut) / self._ranks)
        for path in usual_placements(self._ranks, (chunks, chunks - 1, chunks + 1)):
            if len(path) >= len(cut) and len(set(path[: len(cut)])) == self._ranks:
                yield tuple(cut), path[: len(cut)]

    def _layouts(self, stop_at: float) -> Iterator[Layout]:
        """Even all usual placements out roughly, and then the best few again and again with more effort.

        If none of those fits, there follow the cuts that even out memory.
        """

        def even_out(placement: Sequence[int], effort: int, evenness: float) -> tuple[float, Layout]:
            moves = effort * min(len(placement), 1000 // len(placement))
            self._ops_left -= _OPS_PER_TRIAL + moves * (len(placement) + 2 * self._ranks + 12) // 12
            return self._finishes.even_out(placement, evenness, moves, self._random)

        most_chunks = min(MAX_STAGES_PER_RANK - 1, self._layers // self._ranks + 1)
        usual = dict.fromkeys(usual_placements(self._ranks, (2, 1, *range(3, most_chunks + 1))))
        placements = [placement for placement in usual if len(placement) <= self._layers + self._ranks // 2]
        rough = [(even_out(placement, 4, evenness=2), placement) for placement in placements]
        best = sorted(rough)[:_PLACEMENTS_KEPT]
        for (rating, layout), _ in best:
            if rating < inf:
                yield layout
        for _, placement in cycle(best):
            if self._ops_left <= stop_at:
                break
            rating, layout = even_out(placement, 40, evenness=self._random.choice((1, 2, 4)))
            if rating < inf:
                yield layout
        if any(self._tried.values()):
            return
        for placement in placements:
            if len(placement) <= self._layers and len(set(placement)) == self._ranks:
                yield tuple(balanced_cut(self._costs.sizes(), placement)), placement

    def _walk(self, start: Rating, ops: float) -> Rating:
        """Move from neighbour to neighbour until `ops` are spent, and return the best rating on the way.

        A better neighbour is always taken. To get out of local minima, so is a worse one at times, with a chance that
        falls by a factor of e for each `temperature` that it is worse. That is higher for a small plan, in which every
        move makes a large difference.
        """
        best = start
        current = start
        stop_at = self._ops_left - ops
        temperature = 0.001 + 0.3 / (self._layers * self._microbatches)
        while self._ops_left > stop_at:
            self._ops_left -= _OPS_PER_TRIAL // 6
            candidate = self._neighbours.draw(current.candidate)
            allowed = 1 - temperature * log(1 - self._random.random())
            if candidate is None or candidate in self._tried or not self._is_worth_trying(candidate, current):
                continue
            rating = self._try(candidate, current.step_time * allowed)
            if rating and rating.score <= current.score * allowed:
                current = rating
                best = min(best, current, key=lambda rating: rating.score)
        return best

    def _is_worth_trying(self, candidate: Candidate, current: Rating) -> bool:
        """Whether the candidate's estimated finish is early enough for it to be simulated.

        A plan idles more than is estimated. So the estimate may grow by only half of the gap between the current
        candidate's estimate and its simulated step time.
        """
        new = self._finishes.latest(candidate.cut, candidate.rank_of)
        old = self._finishes.latest(current.candidate.cut, current.candidate.rank_of)
        return new <= max(old, (old + current.step_time) / 2)

    def _try(self, candidate: Candidate, slowest: float) -> Rating | None:
        """Rate a candidate, charge the budget for it, and remember it.

        Return None if it does not fit in memory, or if it is sure to be slower than `slowest`.
        """
        costs = self._costs.of_stages(candidate.cut)
        placement = candidate.rank_of
        scheduler = ListScheduler(placement, costs, self._limit, candidate.policy)
        ordering = None
        if scheduler.fits():
            latest_end = slowest - costs.tail(placement)
            ordering = scheduler.order(self._simulated, latest_end, skipped=self._microbatches - self._simulated)
        rating = None
        if ordering:
            step_time = costs.step_time(placement, ordering.last_ends)
            rating = Rating(candidate, step_time, step_time + 0.1 * sum(ordering.last_ends) / self._ranks)
        self._ops_left -= _OPS_PER_TRIAL + 2 * self._layers + scheduler.ops_simulated
        self._tried[candidate] = rating
        return rating

    def _polish(self, ratings: Sequence[Rating], ops: float, bound: float) -> Choice:
        """Polish the first few of `ratings`, one for each layout, within a budget of `ops`. Return the fastest."""
        policies: dict[Layout, Policy] = {}
        for rating in ratings:
            policies.setdefault((rating.candidate.cut, rating.candidate.rank_of), rating.candidate.policy)
        ops_per_pass = 3 * len(ratings[0].candidate.cut) * self._microbatches
        count = max(1, int(ops / ops_per_pass / _PASSES_EACH))
        polishers = []
        for (cut, placement), policy in islice(policies.items(), count):
            costs = self._costs.of_stages(cut)
            ordering = ListScheduler(placement, costs, self._limit, policy).order(self._microbatches)
            assert ordering
            if ops < 6 * ops_per_pass or costs.step_time(placement, ordering.last_ends) <= bound * _GOOD_ENOUGH:
                return Choice("searched", ordering.schedule(), cut)
            polishers.append((Polisher(ordering.schedule(), costs, self._limit), cut))
        ops -= 3 * ops_per_pass * len(polishers)
        for survivors in (count, max(1, count // 3), 1):
            polishers = sorted(polishers, key=lambda pair: pair[0].step_time)[:survivors]
            # Each of the three rounds has a third of the budget, and an improvement takes two passes.
            improvements = max(1, int(ops / 3 / len(polishers) / (2 * ops_per_pass)))
            for polisher, _ in polishers:
                for _ in range(improvements):
                    polisher.improve()
        polisher, cut = polishers[0]
        return Choice("searched", polisher.schedule(), cut)
