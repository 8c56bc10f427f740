"""One rank at one moment: whether it works, waits or is silent, and for how long it has done so."""

from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from stageward.streams import DEFAULT_STREAM
from stageward_coordinator import deadlines
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase

_age_s = attrgetter("age_s")


class Observation(NamedTuple):
    """What a rank's agent last said about it, and how long ago that was."""

    node: str
    state: pb.ProcessState
    node_silent_s: float
    """Infinite if the agent has been replaced."""


class RankView:
    """Answers questions about one rank's last report. To it, an op is only a name."""

    def __init__(self, rank: int, observation: Observation, order: tuple[int, int]) -> None:
        """`order` is the attempt and the kind of the order that is in force."""
        self.rank = rank
        self.node, self.state, self.node_silent_s = observation
        self.report = report = self.state.report
        self.current = (report.attempt, report.kind) == order
        """Whether its report is about the order in force."""
        self.done = self.current and report.done
        self.unheard_s = self.node_silent_s + self.state.silent_s
        self.longest_age_s = max(map(_age_s, report.streams), default=report.phase_s)
        """None of its ops has run for longer. This is cheap to know, and lets the rules skip a rank that moves."""

    @property
    def phase(self) -> Phase:
        return Phase(self.report.phase or Phase.STARTING)

    @property
    def fresh(self) -> bool:
        """Whether its report is current, and recent enough to be evidence of a hang."""
        return self.current and self.unheard_s < deadlines.FRESH_REPORT_S

    @cached_property
    def running(self) -> list[pb.Position]:
        """The streams on which an op has started and not finished."""
        return [position for position in self.report.streams if position.started != position.finished]

    @cached_property
    def computing(self) -> pb.Position | None:
        return next((position for position in self.running if position.computes), None)

    @property
    def main_op(self) -> pb.Position | None:
        """The op that best tells what it is doing: its compute, or else a transfer."""
        return self.computing or next(iter(self.running), None)

    @property
    def issuing(self) -> bool:
        """Whether its host is still giving the GPU the compute op under way.

        If that lasts, it may be blocked in the driver: a kernel's first launch waits for all that is on the GPU.
        """
        return bool(self.computing and self.computing.issuing)

    @property
    def may_wait_in_driver(self) -> bool:
        """Whether what looks like compute may be a wait for a transfer or a collective of its own."""
        return self.issuing and (len(self.running) > 1 or self.report.collective_running)

    @property
    def waiting_in(self) -> pb.CollectiveWait | None:
        return self.report.waiting_in if self.report.HasField("waiting_in") else None

    @cached_property
    def still_s(self) -> float:
        """The time since anything about it changed."""
        return min([self.report.phase_s, *(position.age_s for position in self.report.streams)])

    @cached_property
    def working_s(self) -> float | None:
        """How long it has been at one piece of work of its own; None if it waits for others, or for an order."""
        if self.report.done or self.waiting_in or self.report.link_error:
            return None
        if self.computing and not self.issuing:
            return min(self.computing.age_s, self.report.phase_s)
        return None if self.running and not self.issuing else self.still_s

    @property
    def resting_s(self) -> float:
        """How long it has done no work that could starve a transfer, and has been reporting without a gap."""
        if self.working_s is not None and not self.issuing:
            return 0.0
        default = [position.age_s for position in self.report.streams if position.stream == DEFAULT_STREAM]
        return min([self.report.phase_s, self.report.steady_s, *default])

    def activity(self) -> str:
        """The collective, op or phase that it is in."""
        if self.waiting_in:
            return self.waiting_in.purpose
        return self.main_op.started if self.main_op else self.phase
