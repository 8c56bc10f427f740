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
    node_detached: bool = False
    """Whether the agent's connection has closed."""


class RankView:
    """Answers questions about one rank's last report. To it, an op is only a name."""

    def __init__(self, rank: int, observation: Observation, order: tuple[int, int]) -> None:
        """`order` is the attempt and the kind of the order that is in force."""
        self.rank, self.order = rank, order
        self.node, self.state, self.node_silent_s, self.node_detached = observation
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
        if self.report.done or self.waiting_in or self.state.obstacle:
            return None
        if self.computing and not self.issuing:  # A broken link on another stream does not stop compute.
            return min(self.computing.age_s, self.report.phase_s)
        return None if self.report.link_error or (self.running and not self.issuing) else self.still_s

    @property
    def is_busy(self) -> bool:
        """Whether it surely does work of its own, which others may be right to wait for."""
        return self.working_s is not None and not self.may_wait_in_driver

    @property
    def steady_s(self) -> float:
        """How long it has been reporting without a gap. A long standstill counts in part, whatever its gaps."""
        return max(self.report.steady_s, self.still_s / deadlines.UNSTEADY_FACTOR)

    @property
    def quiet_s(self) -> float:
        """The time since bytes were last seen to move to it or from it, in a transfer that lasts."""
        return self.report.quiet_s if self.report.HasField("quiet_s") else float("inf")

    @property
    def node_may_be_gone(self) -> bool:
        return self.node_detached or self.node_silent_s > deadlines.FRESH_REPORT_S

    @property
    def troubles(self) -> dict["pb.Trouble.Kind", str]:
        return {trouble.kind: trouble.text for trouble in self.report.troubles if not trouble.mended}

    @property
    def cannot_write(self) -> bool:
        return not self.troubles.keys().isdisjoint((pb.Trouble.CHECKPOINT, pb.Trouble.OUTPUT))

    @property
    def resting_s(self) -> float:
        """How long it has done no work that could starve a transfer, and has been reporting without a gap."""
        if self.working_s is not None and not self.issuing:
            return 0.0
        default = [position.age_s for position in self.report.streams if position.stream == DEFAULT_STREAM]
        return min([self.report.phase_s, self.steady_s, *default])

    def activity(self) -> str:
        """The collective, op or phase that it is in."""
        if self.waiting_in:
            return self.waiting_in.purpose
        return self.main_op.started if self.main_op else self.phase
