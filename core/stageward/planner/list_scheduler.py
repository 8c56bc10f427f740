"""Orders the ops of any placement of stages, within a memory limit, by simulating ranks that never idle needlessly.

Each op gets a due time: when it would run in a steady pipeline that starts one micro-batch every period, a period being
the busiest rank's work for one micro-batch. The earlier an op is due, the more urgent it is. Whenever a rank is free,
it starts the most urgent op whose input has arrived. A forward must also fit in the rank's memory, and within its
stage's cap on micro-batches in flight, which are those whose activations the stage still holds.
"""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate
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
        taken = dict.fromkeys((lane for lanes in self._lanes for lane in lanes), 0)
        ranks: list[list[Op]] = [[] for _ in self._lanes]
        for ops, lanes in zip(ranks, self._lanes, strict=True):
            for lane in lanes:
                ops.append(Op(lane // 3, self._actions[lane % 3], taken[lane]))
                taken[lane] += 1
        return Schedule(ranks)


class ListScheduler:
    """Finds a compute order for one cut, placement and policy.

    A lane, numbered `3 * stage + kind`, is one kind of op of one stage: its forwards, backwards or weight gradients. A
    lane takes its micro-batches in turn, so a rank has only to choose which lane goes next.
    """

    def __init__(self, rank_of: Sequence[int], costs: StageCosts, limit: float, policy: Policy) -> None:
        self._rank_of, self._memory, self._policy = rank_of, costs.memory, policy
        self._actions: tuple[Action, ...] = ("F", "I", "W") if policy.split else ("F", "B")
        stages = range(len(rank_of))
        self._stages_on: list[list[int]] = [[] for _ in range(max(rank_of) + 1)]
        for stage in stages:
            self._stages_on[rank_of[stage]].append(stage)
        self._room = costs.rooms(rank_of, limit)
        self._durations = [
            costs.times[self._actions[kind]][stage] if kind < len(self._actions) else 0.0
            for stage in stages
            for kind in range(3)
        ]
        # A micro-batch goes down the forward lanes and back up the backward ones.
        self._way = [3 * stage for stage in stages] + [3 * stage + _BACKWARD for stage in reversed(stages)]
        self._delays = [0.0] * len(self._durations)
        self._next = [-1] * len(self._durations)
        for lane, following in zip(self._way, self._way[1:], strict=False):
            self._next[lane] = following
            self._delays[lane] = costs.transfer * (rank_of[lane // 3] != rank_of[following // 3])
        self._loads = [sum(sum(self._durations[3 * s : 3 * s + 3]) for s in held) for held in self._stages_on]
        self._period = max(self._loads) or 1.0
        self._chosen: list[list[int]] = []
        self._set_urgencies_and_caps()

    def fits(self) -> bool:
        """Whether every rank can hold one micro-batch in each of its stages."""
        return all(
            sum(self._memory[stage] for stage in held) <= room
            for held, room in zip(self._stages_on, self._room, strict=True)
        )

    def _set_urgencies_and_caps(self) -> None:
        """Set when each lane is due for the first micro-batch, and each stage's cap on micro-batches in flight.

        A stage that holds each micro-batch for a time `stay` needs `stay / period` of them in flight to keep the
        pipeline busy. So a rank's memory is shared out to give its stages caps in proportion to their stays.
        """
        policy, period = self._policy, self._period
        steps = ((self._durations[lane] + self._delays[lane]) * policy.stretch for lane in self._way)
        self._due = [0.0] * len(self._durations)
        for lane, due in zip(self._way, accumulate(steps, initial=0.0), strict=False):
            self._due[lane] = due
        self._caps = [1] * len(self._rank_of)
        for held, room in zip(self._stages_on, self._room, strict=True):
            stays = {
                s: self._due[3 * s + _BACKWARD]
                - self._due[3 * s]
                + sum(self._durations[3 * s + 1 : 3 * s + 3])
                + period / 2
                for s in held
            }
            share = room / (sum(stay * self._memory[stage] for stage, stay in stays.items()) or 1e-30)
            share = min(share, _MOST_TIMES_NEED / period)
            for stage, stay in stays.items():
                extra = policy.extra_in_flight[stage] if policy.extra_in_flight else 0
                self._caps[stage] = max(1, round(stay * share + 0.25) + extra)
                # A weight gradient is due just in time to free its memory for the forward that will need it.
                needed_at = self._due[3 * stage] + self._caps[stage] * period - self._durations[3 * stage + _WEIGHTS]
                self._due[3 * stage + _WEIGHTS] = max(needed_at, self._due[3 * stage + _BACKWARD])

    def order(self, microbatches: int, latest_end: float = inf, skipped: int = 0) -> Ordering | None:
        """Simulate one step. A rank wakes to choose an op when it ends one, and when an input reaches it.

        Give up, and return None, once a rank has idled for too long to finish by `latest_end`. For `skipped` more
        micro-batches, only their work is added to each rank's end.
        """
        durations, period, patience, delays = self._durations, self._period, self._policy.patience, self._delays
        memory, caps, following_of, last_kind = self._memory, self._caps, self._next, len(self._actions) - 1
        rank_of = [rank for rank in self._rank_of for _ in range(3)]
        dues = [[due + index * period for index in range(microbatches)] for due in self._due]
        for stage, cap in enumerate(caps):  # No forward waits for the memory of the last few, so they go last.
            lane = 3 * stage + _WEIGHTS
            dues[lane][-cap:] = [due + _NEVER * period for due in dues[lane][-cap:]]
        ready: list[list[float]] = [[] for _ in durations]
        """For each lane, the time at which each micro-batch's input arrives."""
        ready[0] = [0.0] * microbatches
        taken = [0] * len(durations)
        offers: list[list[tuple[float, int, float]]] = [[] for _ in self._stages_on]
        """For each rank, the lanes whose next input has arrived or is on its way, as sorted (due, lane, arrival)."""
        offers[rank_of[0]].append((0.0, 0, 0.0))
        in_flight, room, free_at = [0] * len(caps), self._room.copy(), [0.0] * len(offers)
        ample = [sum(memory[stage] for stage in held) for held in self._stages_on]
        idle_left = [latest_end - (microbatches + skipped) * load for load in self._loads]
        chosen: list[list[int]] = [[] for _ in offers]
        self._chosen = chosen
        wake_ups = [(0.0, rank_of[0])]

        while wake_ups:
            now, rank = heappop(wake_ups)
            if now < free_at[rank]:
                continue
            # Find the most urgent op that can start now, and the first arrival among those that are more urgent.
            more_urgent_at, offered = inf, offers[rank]
            for offer in offered:
                _, lane, arrival = offer
                if lane % 3 or (
                    in_flight[lane // 3] < caps[lane // 3]
                    and (room[rank] >= ample[rank] or self._has_room(lane // 3, in_flight, room[rank]))
                ):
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

            end = free_at[rank] = now + durations[lane]
            offered.remove(offer)
            index = taken[lane] = taken[lane] + 1
            if index < len(ready[lane]):
                insort(offered, (dues[lane][index], lane, ready[lane][index]))
            chosen[rank].append(lane)
            heappush(wake_ups, (end, rank))
            # A forward takes memory, and a B or a W frees it. An I does neither, but makes its W ready.
            if (kind := lane % 3) == _FORWARD:
                in_flight[lane // 3] += 1
                room[rank] -= memory[lane // 3]
            elif kind == last_kind:
                in_flight[lane // 3] -= 1
                room[rank] += memory[lane // 3]
            else:
                if taken[lane + 1] == index - 1:
                    insort(offered, (dues[lane + 1][index - 1], lane + 1, end))
                ready[lane + 1].append(end)
            if (following := following_of[lane]) >= 0:
                arrival, receiver = end + delays[lane], rank_of[following]
                if taken[following] == index - 1:
                    insort(offers[receiver], (dues[following][index - 1], following, arrival))
                ready[following].append(arrival)
                if receiver != rank and arrival >= free_at[receiver]:
                    heappush(wake_ups, (arrival, receiver))
        assert self.ops_simulated == microbatches * len(caps) * (last_kind + 1)
        last_ends = [end + skipped * load for end, load in zip(free_at, self._loads, strict=True)]
        return Ordering(last_ends, chosen, self._actions)

    @property
    def ops_simulated(self) -> int:
        return sum(map(len, self._chosen))

    def _has_room(self, stage: int, in_flight: list[int], room: float) -> bool:
        """Whether `stage` may start another forward, given the `room` that is left on its rank.

        The forward must leave room for one micro-batch in each later stage of the rank that holds none. Otherwise early
        stages could take all the memory, so that no micro-batch reaches the loss and every rank is stuck.
        """
        for later in self._stages_on[self._rank_of[stage]]:
            if later > stage and not in_flight[later]:
                room -= self._memory[later]
        return room >= self._memory[stage] * (1 - 1e-10) - 1e-12
