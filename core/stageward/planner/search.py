"""Local search over the cut, the placement of stages and the list scheduler's policy."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import exp, inf

from stageward.planner.cuts import balanced_cut
from stageward.planner.list_scheduler import ListScheduler, Ordering, Policy
from stageward.plans.costs import Costs

MAX_STAGES_PER_RANK = 6
_OPS_BUDGET = 1_100_000
"""The search stops after simulating about this many ops. A time limit would make its result depend on the machine."""
_TRIALS_PER_LAYER = 120


@dataclass(frozen=True)
class Candidate:
    """A point in the search: the layers of each stage, the rank of each stage, and the list scheduler's policy."""

    cut: tuple[int, ...]
    rank_of: tuple[int, ...]
    policy: Policy


@dataclass(frozen=True)
class Rating:
    """A candidate that fits in memory, with the order that the list scheduler found for it and how fast that is."""

    candidate: Candidate
    ordering: Ordering
    step_time: float
    score: float
    """What a walk minimizes: the step time, plus a tenth of the mean time at which the ranks finish.

    Many moves leave the step time as it is, and the second term tells which of those lead somewhere better.
    """


class LocalSearch:
    """Looks for the fastest candidate within a memory limit, by random walks from several usual placements.

    It is seeded, and its budget counts ops and trials, so the same costs always give the same result. If `cut` is
    given, every candidate keeps it.
    """

    def __init__(self, costs: Costs, ranks: int, microbatches: int, limit: float, cut: Sequence[int] | None) -> None:
        self._costs, self._ranks, self._microbatches, self._limit, self._cut = costs, ranks, microbatches, limit, cut
        self._work = costs.work(microbatches)
        self._random = random.Random(0)
        self._tried: dict[Candidate, Rating | None] = {}
        self._ops_left = _OPS_BUDGET
        self._trials = min(_TRIALS_PER_LAYER * len(costs.layers), 150 * ranks * ranks)

    def run(self) -> Rating | None:
        """Return the fastest candidate tried, or None if none fits in memory. A tie goes to the fewest stages.

        The budget is spent in three rounds: the best eight starts each get a short walk, the best three of those walk
        on, and then the best one.
        """
        walkers = [
            rating
            for placement in self._usable_placements()
            if self._ops_left > 0
            for rating in self._starts(placement)
        ]
        budget = self._ops_left
        for count, share in ((8, 0.3), (3, 0.3), (1, 0.4)):
            walkers = sorted(walkers, key=lambda rating: rating.score)[:count]
            walkers = [
                self._walk(rating, budget * share / len(walkers), self._trials * share / len(walkers))
                for rating in walkers
            ]
        return min(filter(None, self._tried.values()), key=lambda t: (t.step_time, len(t.candidate.cut)), default=None)

    def _starts(self, placement: tuple[int, ...]) -> list[Rating]:
        """Rate a placement on the cut that evens out time or, if that does not fit, the one that evens out memory."""
        splits = (True, False) if self._costs.split_costs_more else (True,)
        for measure in (self._work, self._costs.sizes()):
            cut = tuple(self._cut or balanced_cut(measure, placement))
            candidates = (
                Candidate(cut, placement, Policy(s, stretch=1.3, extra_in_flight=(0,) * len(cut))) for s in splits
            )
            if ratings := list(filter(None, map(self._try, candidates))):
                return ratings
        return []

    def _usable_placements(self) -> Iterator[tuple[int, ...]]:
        for placement in dict.fromkeys(self._placements()):
            fits = len(placement) == len(self._cut) if self._cut else len(placement) <= len(self._work)
            if fits and len(set(placement)) == self._ranks:
                yield placement

    def _placements(self) -> Iterator[tuple[int, ...]]:
        """Yield the placements to start from, in which the stages zigzag over the ranks or loop round them.

        The last layer is often heavy, so in some of them rank 0 holds only the last stage, or only the first and the
        last.
        """
        for chunks in (2, 1, 3, 4, -(-len(self._cut or ()) // self._ranks)):
            for body in (range(self._ranks), range(1, self._ranks)):
                zigzag = tuple(rank for chunk in range(chunks) for rank in (body[::-1] if chunk % 2 else body))
                for path in (zigzag, tuple(body) * chunks):
                    if self._cut:
                        yield path[: len(self._cut)]
                    yield from (path,) if len(body) == self._ranks else ((*path, 0), (0, *path, 0))

    def _walk(self, start: Rating, ops: float, trials: float) -> Rating:
        """Move from neighbour to neighbour until `ops` or `trials` are spent, and return the best rating on the way.

        A better neighbour is always taken. To get out of local minima, so is a worse one at times, with a chance that
        falls by a factor of e for each 0.2% that it is worse.
        """
        best = current = start
        stop_at = self._ops_left - ops
        for _ in range(int(trials) * 4):
            if self._ops_left < stop_at or trials <= 0:
                break
            candidate = self._neighbour(current.candidate)
            if candidate is None or candidate in self._tried or self._load(candidate) > current.step_time:
                continue
            trials -= 1
            if rating := self._try(candidate):
                worsening = (rating.score - current.score) / (0.002 * current.score or 1)
                if worsening <= 0 or self._random.random() < exp(-worsening):
                    current = rating
                    best = min(best, current, key=lambda rating: rating.score)
        return best

    def _load(self, candidate: Candidate) -> float:
        """Return the busiest rank's work in a step, which rules many candidates out without a simulation.

        It is infinite if a stage has no layer or a rank has no stage.
        """
        loads, first = [0.0] * self._ranks, 0
        for count, rank in zip(candidate.cut, candidate.rank_of, strict=True):
            loads[rank] += sum(self._work[first : first + count])
            first += count
        return (
            max(loads) * self._microbatches
            if min(candidate.cut) > 0 and len(set(candidate.rank_of)) == self._ranks
            else inf
        )

    def _try(self, candidate: Candidate) -> Rating | None:
        """Rate a candidate, charge the budget for it, and remember it. Return None if it does not fit in memory."""
        costs = self._costs.of_stages(candidate.cut)
        scheduler = ListScheduler(candidate.rank_of, costs, self._limit, candidate.policy)
        rating = None
        self._ops_left -= len(self._work)
        if scheduler.fits():
            self._ops_left -= len(candidate.cut) * self._microbatches * 3
            ordering = scheduler.order(self._microbatches)
            step_time = ordering.makespan + costs.tail(candidate.rank_of)
            rating = Rating(candidate, ordering, step_time, step_time + 0.1 * sum(ordering.last_ends) / self._ranks)
        self._tried[candidate] = rating
        return rating

    def _neighbour(self, candidate: Candidate) -> Candidate | None:
        """Return `candidate` with one random change, or None if that leaves no usable cut."""
        pick, policy = self._random, candidate.policy
        # Each stage is [count of layers, rank, extra micro-batches in flight]. One left with no layer is dropped.
        stages = [list(stage) for stage in zip(candidate.cut, candidate.rank_of, policy.extra_in_flight, strict=True)]
        one, other = pick.choice(stages), pick.choice(stages)
        moves = {"cap": 4, "stretch": 2, "patience": 1, "split": self._costs.split_costs_more, "swap": 1, "move": 1}
        if not self._cut:
            moves |= {"give": 6, "carve": 2}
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
            case "carve":  # A layer becomes a stage of its own.
                one[0] -= 1
                stages.insert(pick.randrange(len(stages) + 1), [1, pick.choice((one[1], other[1])), 0])
        cut, rank_of, extras = (
            zip(*(stage for stage in stages if stage[0]), strict=True) if any(s[0] for s in stages) else ((), (), ())
        )
        if sum(cut) != len(self._work) or len(cut) > max(MAX_STAGES_PER_RANK * self._ranks, len(candidate.cut)):
            return None
        return Candidate(cut, rank_of, replace(policy, extra_in_flight=extras))
