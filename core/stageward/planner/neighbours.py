"""A point in the search, and the random changes that lead from one to the next."""

import random
from dataclasses import dataclass, replace

from stageward.planner.list_scheduler import Policy

MAX_STAGES_PER_RANK = 8


@dataclass(frozen=True)
class Candidate:
    """A point in the search: the layers of each stage, the rank of each stage, and the list scheduler's policy."""

    cut: tuple[int, ...]
    rank_of: tuple[int, ...]
    policy: Policy


@dataclass(slots=True)
class _Stage:
    """One stage of a candidate, while it is being changed."""

    layers: int
    rank: int
    extra_in_flight: int


class Neighbours:
    """Draws candidates that differ from a given one by one random move."""

    def __init__(self, ranks: int, rng: random.Random, *, may_change_split: bool, may_change_cut: bool) -> None:
        self._ranks = ranks
        self._rng = rng
        self._weights = {
            "cap": 0.5,
            "stretch": 0.5,
            "patience": 0.5,
            "split": 1 if may_change_split else 0,
            "swap ranks": 1,
            "change rank": 1,
        }
        if may_change_cut:
            self._weights |= {"give a layer": 6, "new stage": 2, "trade layers": 3}

    def draw(self, candidate: Candidate) -> Candidate | None:
        """Return `candidate` with one random change, or None if that leaves no usable cut."""
        stages = list(map(_Stage, candidate.cut, candidate.rank_of, candidate.policy.extra_in_flight))
        policy = self._make_move(stages, candidate.policy)
        stages = [stage for stage in stages if stage.layers]
        cut = tuple([stage.layers for stage in stages])
        most_stages = max(MAX_STAGES_PER_RANK * self._ranks, len(candidate.cut))
        if sum(cut) != sum(candidate.cut) or min(cut) < 0 or len(cut) > most_stages:
            return None
        rank_of = tuple([stage.rank for stage in stages])
        extras = tuple([stage.extra_in_flight for stage in stages])
        return Candidate(cut, rank_of, replace(policy, extra_in_flight=extras))

    def _make_move(self, stages: list[_Stage], policy: Policy) -> Policy:
        """Change either `stages`, in place, or the policy. Return the policy to go on with."""
        rng = self._rng
        stage = rng.choice(stages)
        other = rng.choice(stages)
        (move,) = rng.choices(list(self._weights), list(self._weights.values()))
        match move:
            case "stretch":
                return replace(policy, stretch=round(max(0.3, policy.stretch * rng.uniform(0.75, 1.33)), 3))
            case "patience":
                return replace(policy, patience=rng.choice((0, 0.1, 0.2, 0.35, 0.5, 0.75)))
            case "split":
                return replace(policy, split=not policy.split)
            case "cap":
                stage.extra_in_flight += rng.choice((-1, 1))
            case "swap ranks":
                stage.rank, other.rank = other.rank, stage.rank
            case "change rank":
                stage.rank = rng.randrange(self._ranks)
            case "give a layer":
                if rng.random() < 0.5:  # Half of the time, it stays on the same rank.
                    other = rng.choice([sibling for sibling in stages if sibling.rank == stage.rank])
                stage.layers -= 1
                if other is not stage:  # Otherwise a layer is missing, and `draw` refuses the cut.
                    other.layers += 1
            case "trade layers":
                self._trade_layers(stages, stage.rank)
            case "new stage":
                stage.layers -= 1
                position = rng.randrange(len(stages) + 1)
                rank = rng.choice((stage.rank, other.rank))
                stages.insert(position, _Stage(layers=1, rank=rank, extra_in_flight=0))
        return policy

    def _trade_layers(self, stages: list[_Stage], rank: int) -> None:
        """Let a rank take a layer from an adjacent stage in one place, and give one up in another."""
        positions = [position for position, stage in enumerate(stages) if stage.rank == rank]
        taker = self._rng.choice(positions)
        giver = self._rng.choice(positions)
        for position, change in ((taker, 1), (giver, -1)):
            adjacent = position + self._rng.choice((-1, 1))
            adjacent = min(max(adjacent, 0), len(stages) - 1)
            stages[position].layers += change
            stages[adjacent].layers -= change
