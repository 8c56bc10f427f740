"""Orders the ops of any placement of stages, within a memory limit, by simulating ranks that never idle needlessly.

Each op gets a due time: when it would run in a steady pipeline that starts one micro-batch every period, a period being
the busiest rank's work for one micro-batch. The earlier an op is due, the more urgent it is. Whenever a rank is free,
it starts the most urgent op whose input has arrived. A forward must also fit in the rank's memory, and within its
stage's cap on micro-batches in flight, which are those whose activations the stage still holds.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from math import inf

from stageward.plans.costs import StageCosts
from stageward.plans.ops import Action, Op
from stageward.plans.schedule import Schedule

_FORWARD, _BACKWARD, _WEIGHTS = range(3)
_NEVER = 1000
"""More periods than any other op is due after a weight gradient."""
_MOST_TIMES_NEED = 2
"""However much memory is free, a stage's estimated cap is at most this many times what keeps the pipeline busy."""


@dataclass(frozen=True)
class Policy:
    """The list scheduler's settings, which the search varies along with the cut and the placement."""

    split: bool = True
    """Whether each backward is split into I and W."""
    stretch: float = 1.0
    """How many times longer a micro-batch is expected to take through the pipeline than if it never waited."""
    patience: float = 0.0
    """A rank waits for a more urgent op whose input will arrive within this share of the ready op's duration."""
    extra_in_flight: tuple[int, ...] = ()
    """What to add to each stage's estimated cap on micro-batches in flight. It may be negative."""


@dataclass(frozen=True)
class Ordering:
    """The order that the list scheduler found, and when it ends.

    It is kept as the lanes that each rank chose in turn. The search discards most orderings, so only `schedule` builds
    ops.
    """

    last_ends: list[float]
    """When each rank ends its last op."""
    _lanes: list[list[int]]
    _actions: tuple[Action, ...]

    def schedule(self) -> Schedule:
        next_microbatch: dict[int, int] = defaultdict(int)
        ranks: list[list[Op]] = [[] for _ in self._lanes]
        for ops, lanes in zip(ranks, self._lanes, strict=True):
            for lane in lanes:
                ops.append(Op(lane // 3, self._actions[lane % 3], next_microbatch[lane]))
                next_microbatch[lane] += 1
        return Schedule(ranks)


class ListScheduler:
    """Finds a compute order for one cut, placement and policy.

    A lane, numbered `3 * stage + kind`, is one kind of op of one stage: its forwards, backwards or weight gradients. A
    lane takes its micro-batches in turn, so a rank has only to choose which lane goes next.
    """

    def __init__(self, rank_of: Sequence[int], costs: StageCosts, limit: float, policy: Policy) -> None:
        self._rank_of = rank_of
        self._memory = costs.memory
        self._policy = policy
        self._actions: tuple[Action, ...] = ("F", "I", "W") if policy.split else ("F", "B")
        stages = range(len(rank_of))
        self._stages_on: list[list[int]] = [[] for _ in range(max(rank_of) + 1)]
        for stage in stages:
            self._stages_on[rank_of[stage]].append(stage)
        self._activation_limits = costs.activation_limits(rank_of, limit)
        self._one_in_each = [sum(self._memory[stage] for stage in stages) for stages in self._stages_on]
        """For each rank, the memory of one micro-batch in each of its stages."""
        self._durations = [0.0] * (3 * len(rank_of))
        for kind, action in enumerate(self._actions):
            self._durations[kind::3] = costs.times[action]
        self._path = [3 * stage for stage in stages] + [3 * stage + _BACKWARD for stage in reversed(stages)]
        """The lanes that a micro-batch passes: down the forward lanes, and back up the backward ones."""
        self._delays = [0.0] * len(self._durations)
        self._next = [-1] * len(self._durations)
        for lane, following in pairwise(self._path):
            self._next[lane] = following
            if rank_of[lane // 3] != rank_of[following // 3]:
                self._delays[lane] = costs.transfer
        stage_loads = [sum(self._durations[3 * stage : 3 * stage + 3]) for stage in stages]
        self._loads = [sum(stage_loads[stage] for stage in stages) for stages in self._stages_on]
        self._period = max(self._loads) or 1.0
        self._chosen: list[list[int]] = []
        self._set_urgencies_and_caps()

    def fits(self) -> bool:
        """Whether every rank can hold one micro-batch in each of its stages."""
        return all(need <= limit for need, limit in zip(self._one_in_each, self._activation_limits, strict=True))

    def _set_urgencies_and_caps(self) -> None:
        """Set when each lane is due for the first micro-batch, and each stage's cap on micro-batches in flight.

        A stage that holds each micro-batch for a time `stay` needs `stay / period` of them in flight to keep the
        pipeline busy. So a rank's memory is shared out to give its stages caps in proportion to their stays.
        """
        policy = self._policy
        period = self._period
        steps = ((self._durations[lane] + self._delays[lane]) * policy.stretch for lane in self._path)
        self._due = [0.0] * len(self._durations)
        for lane, due in zip(self._path, accumulate(steps, initial=0.0), strict=False):
            self._due[lane] = due
        self._caps = [1] * len(self._rank_of)
        for stages, limit in zip(self._stages_on, self._activation_limits, strict=True):
            stays = {stage: self._stay(stage) for stage in stages}
            share = limit / (sum(stay * self._memory[stage] for stage, stay in stays.items()) or 1e-30)
            share = min(share, _MOST_TIMES_NEED / period)
            for stage, stay in stays.items():
                extra = policy.extra_in_flight[stage] if policy.extra_in_flight else 0
                self._caps[stage] = max(1, round(stay * share + 0.25) + extra)
                # A weight gradient is due just in time to free its memory for the forward that will need it.
                needed_at = self._due[3 * stage] + self._caps[stage] * period - self._durations[3 * stage + _WEIGHTS]
                self._due[3 * stage + _WEIGHTS] = max(needed_at, self._due[3 * stage + _BACKWARD])

    def _stay(self, stage: int) -> float:
        """Estimate how long a stage holds a micro-batch: from its forward until its backward has ended, with a wait."""
        until_backward = self._due[3 * stage + _BACKWARD] - self._due[3 * stage + _FORWARD]
        backward = self._durations[3 * stage + _BACKWARD] + self._durations[3 * stage + _WEIGHTS]
        return until_backward + backward + self._period / 2

    def _due_times(self, microbatches: int) -> list[list[float]]:
        """Return when each lane's op is due for each micro-batch."""
        period = self._period
        dues = [[due + index * period for index in range(microbatches)] for due in self._due]
        for stage, cap in enumerate(self._caps):  # No forward waits for the memory of the last few, so they go last.
            lane = 3 * stage + _WEIGHTS
            dues[lane][-cap:] = [due + _NEVER * period for due in dues[lane][-cap:]]
        return dues

    def order(self, microbatches: int, latest_end: float = inf, skipped: int = 0) -> Ordering | None:
        """Simulate one step. A rank wakes to choose an op when it ends one, and when an input reaches it.

        Give up, and return None, once a rank has idled for too long to finish by `latest_end`. For `skipped` more
        micro-batches, only their work is added to each rank's end.
        """
        # The search spends most of its time in the loop below. For speed, it is one piece and reads only local names.
        durations = self._durations
        delays = self._delays
        patience = self._policy.patience
        memory = self._memory
        one_in_each = self._one_in_each
        caps = self._caps
        following_of = self._next
        last_kind = len(self._actions) - 1
        rank_of = [self._rank_of[lane // 3] for lane in range(len(durations))]
        dues = self._due_times(microbatches)

        # For each lane, the time at which each micro-batch's input arrives, and how many of its ops have started.
        arrivals: list[list[float]] = [[] for _ in durations]
        arrivals[0] = [0.0] * microbatches
        started = [0] * len(durations)
        # For each rank, the lanes whose next input has arrived or is on its way, as sorted (due, lane, arrival).
        offers: list[list[tuple[float, int, float]]] = [[] for _ in self._stages_on]
        offers[rank_of[0]].append((0.0, 0, 0.0))
        in_flight = [0] * len(caps)
        free_memory = self._activation_limits.copy()
        free_at = [0.0] * len(offers)
        idle_left = [latest_end - (microbatches + skipped) * load for load in self._loads]
        chosen: list[list[int]] = [[] for _ in offers]
        self._chosen = chosen
        wake_ups = [(0.0, rank_of[0])]

        while wake_ups:
            now, rank = heappop(wake_ups)
            if now < free_at[rank]:
                continue
            # Find the most urgent op that can start now, and the first arrival among those that are more urgent.
            more_urgent_at = inf
            offered = offers[rank]
            for offer in offered:
                _, lane, arrival = offer
                if lane % 3 == _FORWARD:
                    stage = lane // 3
                    if in_flight[stage] >= caps[stage]:
                        continue
                    if free_memory[rank] < one_in_each[rank] and not self._has_room(
                        stage, in_flight, free_memory[rank]
                    ):
                        continue
                if arrival <= now:
                    break
                if arrival < more_urgent_at:
                    more_urgent_at = arrival
            else:
                continue
            if more_urgent_at < now + patience * durations[lane]:
                continue  # The arrival of the more urgent op's input will wake this rank.
            if now > free_at[rank]:
                idle_left[rank] -= now - free_at[rank]
                if idle_left[rank] < 0:
                    return None

            end = now + durations[lane]
            free_at[rank] = end
            offered.remove(offer)
            index = started[lane] + 1  # That of the lane's next micro-batch.
            started[lane] = index
            if index < len(arrivals[lane]):
                insort(offered, (dues[lane][index], lane, arrivals[lane][index]))
            chosen[rank].append(lane)
            heappush(wake_ups, (end, rank))
            # A forward takes memory, and a B or a W frees it. An I does neither, but makes its W ready.
            kind = lane % 3
            if kind == _FORWARD:
                in_flight[lane // 3] += 1
                free_memory[rank] -= memory[lane // 3]
            elif kind == last_kind:
                in_flight[lane // 3] -= 1
                free_memory[rank] += memory[lane // 3]
            else:
                if started[lane + 1] == index - 1:
                    insort(offered, (dues[lane + 1][index - 1], lane + 1, end))
                arrivals[lane + 1].append(end)
            following = following_of[lane]
            if following >= 0:
                arrival = end + delays[lane]
                receiver = rank_of[following]
                if started[following] == index - 1:
                    insort(offers[receiver], (dues[following][index - 1], following, arrival))
                arrivals[following].append(arrival)
                if receiver != rank and arrival >= free_at[receiver]:
                    heappush(wake_ups, (arrival, receiver))
        assert self.ops_simulated == microbatches * len(caps) * (last_kind + 1)
        last_ends = [end + skipped * load for end, load in zip(free_at, self._loads, strict=True)]
        return Ordering(last_ends, chosen, self._actions)

    @property
    def ops_simulated(self) -> int:
        return sum(map(len, self._chosen))

    def _has_room(self, stage: int, in_flight: list[int], free_memory: float) -> bool:
        """Whether `stage` may start another forward, given the memory that is free on its rank.

        The forward must leave room for one micro-batch in each later stage of the rank that holds none. Otherwise early
        stages could take all the memory, so that no micro-batch reaches the loss and every rank is stuck.
        """
        for later in self._stages_on[self._rank_of[stage]]:
            if later > stage and not in_flight[later]:
                free_memory -= self._memory[later]
        return free_memory >= self._memory[stage] * (1 - 1e-10) - 1e-12
