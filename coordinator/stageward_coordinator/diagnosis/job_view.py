"""A job's ranks at one moment, read against its plan: who works, and who waits for whom."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import NamedTuple

from stageward.job import Job
from stageward.plans.ops import COMPUTE, Op
from stageward.plans.plan import Plan
from stageward.plans.waits import plan_waits
from stageward.streams import DEFAULT_STREAM
from stageward_coordinator.records import StreamState, Wait
from stageward_proto import control_pb2 as pb
from stageward_proto.conversions import op_of
from stageward_proto.phases import Phase

FRESH_S = 0.8

_age_s = attrgetter("age_s")
_op = lru_cache(maxsize=1 << 16)(op_of)


class Observation(NamedTuple):
    node: str
    state: pb.ProcessState
    node_silent_s: float
    """Infinite if the agent has been replaced."""


class PlanIndex:
    """Finds ops in a plan."""

    def __init__(self, plan: Plan, *, safe: bool) -> None:
        self.plan, self.safe = plan, safe

    @cached_property
    def places(self) -> dict[Op, tuple[int, str]]:
        """Each op's index in its list, and its stream."""
        return {entry.op: (index, entry.stream) for ops in self.plan.ranks for index, entry in enumerate(ops)}

    @cached_property
    def waits(self) -> dict[Op, tuple[Op, ...]]:
        return plan_waits(self.plan)


class Running(NamedTuple):
    """An op that has started and not finished."""

    op: Op
    position: pb.Position


class RankView:
    def __init__(self, rank: int, observation: Observation, order: tuple[int, int]) -> None:
        self.rank = rank
        self.node, self.state, self.node_silent_s = observation
        self.report = report = self.state.report
        self.current = (report.attempt, report.kind) == order
        """Whether its report is about the order in force."""
        self.done = self.current and report.done
        self.unheard_s = self.node_silent_s + self.state.silent_s
        self.longest_age_s = max(map(_age_s, report.streams), default=report.phase_s)
        """No op of its has run for longer. It is cheap, and lets the rules pass over a rank that moves."""

    @property
    def phase(self) -> str:
        return self.report.phase or Phase.STARTING

    @property
    def fresh(self) -> bool:
        return self.current and self.unheard_s < FRESH_S

    @cached_property
    def running(self) -> list[Running]:
        return [Running(_op(at.started), at) for at in self.report.streams if at.started != at.finished]

    @cached_property
    def computing(self) -> Running | None:
        return next((running for running in self.running if running.op.action in COMPUTE), None)

    @property
    def issuing(self) -> bool:
        """Whether its host is still giving the GPU the compute op under way.

        If that lasts, it may be blocked in the driver: a kernel's first launch waits for all that is on the GPU.
        """
        return bool(self.computing and self.computing.position.issuing)

    @property
    def may_wait_in_driver(self) -> bool:
        """Whether what looks like compute may be a wait for a transfer or a collective of its own."""
        return self.issuing and (len(self.running) > 1 or self.report.collective_running)

    @property
    def meeting(self) -> pb.Meeting | None:
        return self.report.meeting if self.report.HasField("meeting") else None

    @cached_property
    def still_s(self) -> float:
        """Since anything about it changed."""
        return min([self.report.phase_s, *(position.age_s for position in self.report.streams)])

    @cached_property
    def working_s(self) -> float | None:
        """How long it has been at one piece of work of its own; None if it waits for others, or for an order."""
        if self.report.done or self.meeting or self.report.link_error:
            return None
        if self.computing and not self.issuing:
            return min(self.computing.position.age_s, self.report.phase_s)
        return None if self.running and not self.issuing else self.still_s

    @property
    def resting_s(self) -> float:
        """How long it has done no work that could starve a transfer, and has been reporting without a gap."""
        if self.working_s is not None and not self.issuing:
            return 0.0
        default = [position.age_s for position in self.report.streams if position.stream == DEFAULT_STREAM]
        return min([self.report.phase_s, self.report.steady_s, *default])

    def activity(self) -> str:
        if self.meeting:
            return self.meeting.purpose
        if self.running:
            return str((self.computing or self.running[0]).op)
        return self.phase


@dataclass
class JobView:
    job: Job
    ranks: Sequence[RankView]
    training: PlanIndex | None = None
    evaluation: PlanIndex | None = None
    output_still_s: float = float("inf")
    """Since the job's metrics file last grew: a witness that needs no agent."""

    def atlas(self, view: RankView) -> PlanIndex:
        atlas = self.evaluation if view.report.evaluating else self.training
        assert atlas
        return atlas

    def holder(self, view: RankView, op: Op) -> RankView:
        """The rank that runs `op` in the same pipeline as `view`."""
        return self.ranks[self.job.topology.peer(view.rank, self.atlas(view).plan.schedule.rank_of[op.stage])]

    def reached(self, view: RankView, op: Op) -> tuple[bool, bool]:
        """Whether `op`, of the round that `view` is in, has started and whether it has finished."""
        holder = self.holder(view, op)
        if not holder.current or holder.report.round != view.report.round:
            passed = holder.current and holder.report.round > view.report.round
            return passed, passed
        places = self.atlas(view).places
        index, stream = places[op]
        for position in holder.report.streams:
            if position.stream == stream:
                started, finished = (
                    bool(at) and places[_op(at)][0] >= index for at in (position.started, position.finished)
                )
                return started, finished
        return False, False

    @cached_property
    def still_s(self) -> float:
        """Since anything about any rank changed."""
        return min(view.still_s for view in self.ranks)

    def members(self, meeting: pb.Meeting) -> list[RankView]:
        """A rank that is done counts only if it came, as most take no part in the probe. It may only just have left."""
        views = map(self.ranks.__getitem__, meeting.members or range(len(self.ranks)))
        return [view for view in views if not view.done or view.report.joined.get(meeting.group, 0) >= meeting.number]

    def absentee(self, view: RankView, meeting: pb.Meeting) -> RankView | None:
        """A member that has not entered the meeting that `view` waits in."""
        key = meeting.group, meeting.number
        if key not in self._absentees:
            late = [m for m in self.members(meeting) if not m.current or m.report.joined.get(key[0], 0) < key[1]]
            self._absentees[key] = min(late, key=lambda member: member.working_s is None, default=None)
        return self._absentees[key]

    @cached_property
    def _absentees(self) -> dict[tuple[str, int], RankView | None]:
        return {}

    def waits(self, view: RankView) -> Iterator[Wait]:
        if not view.current or (view.computing and not view.meeting):
            return
        if meeting := view.meeting:
            if absent := self.absentee(view, meeting):
                yield Wait(
                    rank=view.rank,
                    op=meeting.purpose,
                    stream="host",
                    on_rank=absent.rank,
                    on_op=absent.activity(),
                )
            return
        for op, position in view.running:
            peer = self.holder(view, op.partner)
            yield Wait(rank=view.rank, op=str(op), stream=position.stream, on_rank=peer.rank, on_op=str(op.partner))

    def stream_states(self, ranks: Iterable[int]) -> list[StreamState]:
        return [
            StreamState(rank=rank, stream=at.stream, op=at.started, running=at.started != at.finished)
            for rank in sorted(set(ranks))
            for at in self.ranks[rank].report.streams
        ]

    def chain_to(self, culprit: int, most: int) -> list[Wait]:
        """The waits that lead to a rank, nearest first, and one for each waiting rank."""
        waiting_on: dict[int, list[Wait]] = {}
        for view in self.ranks:
            for wait in self.waits(view):
                waiting_on.setdefault(wait.on_rank, []).append(wait)
        chain: dict[int, Wait] = {}
        reached = [culprit]
        for rank in reached:
            for wait in waiting_on.get(rank, ()):
                if wait.rank != culprit and wait.rank not in chain and len(chain) < most:
                    chain[wait.rank] = wait
                    reached.append(wait.rank)
        return list(chain.values())
