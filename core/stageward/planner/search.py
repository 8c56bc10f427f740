"""Local search over the cut, the placement of stages and the list scheduler's policy."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, takewhile, zip_longest
from math import inf, log

from stageward.planner.cuts import Choice, balanced_cut
from stageward.planner.list_scheduler import ListScheduler, Policy
from stageward.planner.polish import Polisher
from stageward.planner.starts import Finishes, Layout, usual_placements
from stageward.plans.costs import Costs

MAX_STAGES_PER_RANK = 8
_OPS_BUDGET = 340_000
"""The search stops after simulating about this many ops. A time limit would make its result depend on the machine."""
_MOST_BUDGETS = 6
"""With few micro-batches for each rank there is more idle time to win, so the budget is up to this many times that."""
_OPS_PER_LAYER_AND_RANK = 12_000
"""A small model has few layouts, and so gets a smaller budget."""
_OPS_PER_TRIAL = 100
"""What a trial costs besides its simulation."""
_STARTING_SHARE, _POLISHING_SHARE = 0.25, 0.4
_PLACEMENTS_KEPT = 16
_PASSES_EACH = 16
"""As many layouts are polished as the budget gives this many passes."""
_GOOD_ENOUGH = 1.005
"""The search ends early at this many times the lower bound."""


@dataclass(frozen=True)
class Candidate:
    """A point in the search: the layers of each stage, the rank of each stage, and the list scheduler's policy."""

    cut: tuple[int, ...]
    rank_of: tuple[int, ...]
    policy: Policy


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
        self._costs, self._ranks, self._microbatches, self._limit, self._cut = costs, ranks, microbatches, limit, cut
        self._layers, self._finishes = len(costs.layers), Finishes(costs, ranks, microbatches, limit)
        self._random = random.Random(0)
        self._tried: dict[Candidate, Rating | None] = {}
        self._simulated = min(microbatches, max(2 * ranks, 8))
        """A trial simulates only this many micro-batches, as ranks idle mostly while the pipeline fills and drains."""
        budget = _OPS_BUDGET * min(max(4 * ranks / microbatches, 1) ** 2, _MOST_BUDGETS)
        self._ops_left = min(budget, _OPS_PER_LAYER_AND_RANK * self._layers * (ranks - 1))

    def run(self, bound: float) -> Choice | None:
        """Return the fastest plan found, or None if none fits in memory. No plan can be faster than `bound`.

        Walking and polishing each go in three rounds, of which each keeps only the best few of the round before.
        """
        polishing = _POLISHING_SHARE * self._ops_left
        walkers = starts = list(self._starts(bound))
        walking = self._ops_left - polishing
        for count, share in ((6, 0.3), (3, 0.3), (1, 0.4)):
            walkers = sorted(walkers, key=lambda rating: rating.score)[:count]
            if walkers and walkers[0].step_time > bound * _GOOD_ENOUGH:
                walkers = [self._walk(rating, walking * share / len(walkers)) for rating in walkers]
        # A start is more regular than what a walk has made of it, and so often gains more from polishing.
        by_time = (sorted(filter(None, each), key=_time_and_stages) for each in (self._tried.values(), starts))
        ratings = list(filter(None, chain(*zip_longest(*by_time))))
        return self._polish(ratings, polishing, bound) if ratings else None

    def _starts(self, bound: float) -> Iterator[Rating]:
        fastest, stop_at = inf, self._ops_left * (1 - _STARTING_SHARE)
        for cut, placement in self._layouts_of_cut(self._cut) if self._cut else self._layouts(stop_at):
            for split in (True, False) if self._costs.split_costs_more else (True,):
                policy = Policy(split, stretch=2.0, patience=0.35, extra_in_flight=(0,) * len(cut))
                candidate = Candidate(cut, placement, policy)
                if candidate not in self._tried and (rating := self._try(candidate, 1.06 * fastest)):
                    fastest = min(fastest, rating.step_time)
                    yield rating
            if fastest < inf and (self._ops_left < stop_at or fastest <= bound * _GOOD_ENOUGH):
                return

    def _layouts_of_cut(self, cut: Sequence[int]) -> Iterator[Layout]:
        chunks = -(-len(cut) // self._ranks)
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
        placements = [each for each in usual if len(each) <= self._layers + self._ranks // 2]
        best = sorted((even_out(each, 4, evenness=2), each) for each in placements)[:_PLACEMENTS_KEPT]
        yield from (layout for (rating, layout), _ in best if rating < inf)
        for _, placement in takewhile(lambda _: self._ops_left > stop_at, cycle(best)):
            rating, layout = even_out(placement, 40, evenness=self._random.choice((1, 2, 4)))
            if rating < inf:
                yield layout
        for placement in placements if not any(self._tried.values()) else ():
            if len(placement) <= self._layers and len(set(placement)) == self._ranks:
                yield tuple(balanced_cut(self._costs.sizes(), placement)), placement

    def _walk(self, start: Rating, ops: float) -> Rating:
        """Move from neighbour to neighbour until `ops` are spent, and return the best rating on the way.

        A better neighbour is always taken. To get out of local minima, so is a worse one at times, with a chance that
        falls by a factor of e for each `heat` that it is worse. In a small plan every move makes a large difference.
        """
        best = current = start
        stop_at, heat = self._ops_left - ops, 0.001 + 0.3 / (self._layers * self._microbatches)
        while self._ops_left > stop_at:
            self._ops_left -= _OPS_PER_TRIAL // 6
            candidate, allowed = self._neighbour(current.candidate), 1 - heat * log(1 - self._random.random())
            if candidate is None or candidate in self._tried or not self._has_hope(candidate, current):
                continue
            rating = self._try(candidate, current.step_time * allowed)
            if rating and rating.score <= current.score * allowed:
                current = rating
                best = min(best, current, key=lambda rating: rating.score)
        return best

    def _has_hope(self, candidate: Candidate, current: Rating) -> bool:
        """A plan idles more than is estimated. So a layout may use up only half of what the current one does."""
        new, old = (self._finishes.latest(each.cut, each.rank_of) for each in (candidate, current.candidate))
        return new <= max(old, (old + current.step_time) / 2)

    def _try(self, candidate: Candidate, slowest: float) -> Rating | None:
        """Rate a candidate, charge the budget for it, and remember it.

        Return None if it does not fit in memory, or if it is sure to be slower than `slowest`.
        """
        costs, placement, rating = self._costs.of_stages(candidate.cut), candidate.rank_of, None
        scheduler = ListScheduler(placement, costs, self._limit, candidate.policy)
        latest_end, skipped = slowest - costs.tail(placement), self._microbatches - self._simulated
        if scheduler.fits() and (ordering := scheduler.order(self._simulated, latest_end, skipped)):
            step_time = costs.step_time(placement, ordering.last_ends)
            rating = Rating(candidate, step_time, step_time + 0.1 * sum(ordering.last_ends) / self._ranks)
        self._ops_left -= _OPS_PER_TRIAL + 2 * self._layers + scheduler.ops_simulated
        self._tried[candidate] = rating
        return rating

    def _polish(self, ratings: Sequence[Rating], ops: float, bound: float) -> Choice:
        """`ratings` have the most promising first. Of those with the same layout, only that one is polished."""
        policies: dict[Layout, Policy] = {}
        for rating in ratings:
            policies.setdefault((rating.candidate.cut, rating.candidate.rank_of), rating.candidate.policy)
        size = 3 * len(ratings[0].candidate.cut) * self._microbatches
        count, polishers = max(1, int(ops / size / _PASSES_EACH)), []
        for (cut, placement), policy in islice(policies.items(), count):
            costs = self._costs.of_stages(cut)
            ordering = ListScheduler(placement, costs, self._limit, policy).order(self._microbatches)
            assert ordering
            if ops < 6 * size or costs.step_time(placement, ordering.last_ends) <= bound * _GOOD_ENOUGH:
                return Choice("searched", ordering.schedule(), cut)
            polishers.append((Polisher(ordering.schedule(), costs, self._limit), cut))
        ops -= 3 * size * len(polishers)
        for kept in (count, max(1, count // 3), 1):
            polishers = sorted(polishers, key=lambda pair: pair[0].step_time)[:kept]
            for polisher, _ in polishers:
                for _ in range(max(1, int(ops / 3 / len(polishers) / (2 * size)))):
                    polisher.improve()
        return Choice("searched", polishers[0][0].schedule(), polishers[0][1])

    def _neighbour(self, candidate: Candidate) -> Candidate | None:
        """Return `candidate` with one random change, or None if that leaves no usable cut."""
        pick, policy = self._random, candidate.policy
        # Each stage is [count of layers, rank, extra micro-batches in flight]. One left with no layer is dropped.
        stages = [list(stage) for stage in zip(candidate.cut, candidate.rank_of, policy.extra_in_flight, strict=True)]
        one, other = pick.choice(stages), pick.choice(stages)
        moves = {
            "cap": 0.5,
            "stretch": 0.5,
            "patience": 0.5,
            "split": self._costs.split_costs_more,
            "swap": 1,
            "move": 1,
        }
        if not self._cut:
            moves |= {"give": 6, "carve": 2, "trade": 3}
        match pick.choices(list(moves), list(moves.values()))[0]:
            case "cap":
                one[2] += pick.choice((-1, 1))
            case "stretch":
                policy = replace(policy, stretch=round(max(0.3, policy.stretch * pick.uniform(0.75, 1.33)), 3))
            case "patience":
                policy = replace(policy, patience=pick.choice((0, 0.1, 0.2, 0.35, 0.5, 0.75)))
            case "split":
                policy = replace(policy, split=not policy.split)
            case "swap":
                one[1], other[1] = other[1], one[1]
            case "move":
                one[1] = pick.randrange(self._ranks)
            case "give":  # One layer's worth goes to another stage, half of the time to one on the same rank.
                other = pick.choice([s for s in stages if s[1] == one[1]]) if pick.random() < 0.5 else other
                one[0], other[0] = one[0] - 1, other[0] + (1 if other is not one else 0)
            case "trade":  # A rank gets a neighbour's layer in one place, and gives one up in another.
                own = [at for at, stage in enumerate(stages) if stage[1] == one[1]]
                for at, change in ((pick.choice(own), 1), (pick.choice(own), -1)):
                    beside = stages[min(max(at + pick.choice((-1, 1)), 0), len(stages) - 1)]
                    stages[at][0] += change
                    beside[0] -= change
            case "carve":  # A layer becomes a stage of its own.
                one[0] -= 1
                stages.insert(pick.randrange(len(stages) + 1), [1, pick.choice((one[1], other[1])), 0])
        cut, rank_of, extras = (
            zip(*(stage for stage in stages if stage[0]), strict=True) if any(s[0] for s in stages) else ((), (), ())
        )
        if (
            sum(cut) != self._layers
            or min(cut) < 0
            or len(cut) > max(MAX_STAGES_PER_RANK * self._ranks, len(candidate.cut))
        ):
            return None
        return Candidate(cut, rank_of, replace(policy, extra_in_flight=extras))
