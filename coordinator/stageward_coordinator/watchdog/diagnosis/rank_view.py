"""One rank at one moment: whether it works, waits or is silent, and for how long it has done so."""

from functools import cached_property
from typing import NamedTuple

from stageward.streams import DEFAULT_STREAM
from stageward_coordinator.watchdog import deadlines
from stageward_proto import control_pb2 as pb
from stageward_proto.advances import tells_of_trouble
from stageward_proto.phases import Phase


class Observation(NamedTuple):
    """What a rank's agent last said about it, and how long ago that was."""

    node: str
    state: pb.ProcessState
    node_silent_s: float
    """Infinite if the agent has been replaced."""
    node_detached: bool = False
    """Whether the agent's connection has closed."""
    slack_s: float = 0.0
    """What is added to every limit on its silence, because a large cluster's heartbeats are fewer."""


class RankView:
    """Answers questions about one rank's last report. To it, an op is only a name.

    What the rules ask of every rank is read here at once. With thousands of ranks, each further pass over the
    reports would hold up the coordinator.
    """

    def __init__(self, rank: int, observation: Observation, order: tuple[int, int]) -> None:
        """`order` is the attempt and the kind of the order that is in force."""
        state = observation.state
        report = state.report
        self.rank = rank
        self.order = order
        self.state = state
        self.report = report
        self.current = (report.attempt, report.kind) == order
        """Whether its report is about the order in force."""
        self.done = self.current and report.done
        self.has_resumed = self.current and report.HasField("resumed_step")
        self.silent_s = state.silent_s
        ages = [position.age_s for position in report.streams]
        phase_s = report.phase_s
        self.longest_age_s = max(ages, default=phase_s)
        """None of its ops has run for longer."""
        self.still_s = min(phase_s, *ages) if ages else phase_s
        """The time since anything about it changed."""
        self.fingerprint = hash((self.current, state.pid, report.attempt, report.changes))
        """This changes whenever the rank moves."""
        self.finished_step = report.result.commit.step
        self._has_something_to_tell = tells_of_trouble(state) or bool(report.warnings)
        self.age(observation)

    def age(self, observation: Observation) -> None:
        """Take in a later observation of the same report."""
        self.node, _, self.node_silent_s, self.node_detached, self.slack_s = observation
        self.unheard_s = self.node_silent_s + self.silent_s
        self.fresh = self.current and self.unheard_s < deadlines.FRESH_REPORT_S + self.slack_s
        """Whether its report is current, and recent enough to be evidence of a hang."""
        self.node_may_be_gone = may_be_gone(self.node_silent_s, self.node_detached, self.slack_s)
        self.is_unusual = self.node_may_be_gone or self._has_something_to_tell

    @property
    def phase(self) -> Phase:
        return Phase(self.report.phase or Phase.STARTING)

    @cached_property
    def running(self) -> list[pb.Position]:
        """The streams on which an op has started and not finished."""
        return [position for position in self.report.streams if position.started != position.finished]

    @cached_property
    def computing(self) -> pb.Position | None:
        """The stream on which its own work is running, if any is."""
        for position in self.running:
            if position.computes:
                return position
        return None

    @property
    def main_op(self) -> pb.Position | None:
        """The op that best tells what it is doing: its compute, or else a transfer."""
        if not self.running:
            return None
        return self.computing or self.running[0]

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
    def working_s(self) -> float | None:
        """How long it has been at one piece of work of its own; None if it waits for others, or for an order."""
        if self.report.done or self.waiting_in or self.state.obstacle:
            return None
        if self.computing and not self.issuing:  # A broken link on another stream does not stop compute.
            return min(self.computing.age_s, self.report.phase_s)
        if self.report.link_error or (self.running and not self.issuing):
            return None
        return self.still_s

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
    def node_is_heard(self) -> bool:
        return self.node_silent_s < deadlines.SILENT_NODE_S + self.slack_s

    @property
    def storage_problems(self) -> dict["pb.StorageProblem.Kind", str]:
        return {problem.kind: problem.text for problem in self.report.storage_problems if not problem.mended}

    @property
    def cannot_write(self) -> bool:
        problems = self.storage_problems
        return pb.StorageProblem.CHECKPOINT in problems or pb.StorageProblem.OUTPUT in problems

    @property
    def resting_s(self) -> float:
        """How long it has done no work that could starve a transfer, and has been reporting without a gap."""
        if self.working_s is not None and not self.issuing:
            return 0.0
        default = [position.age_s for position in self.report.streams if position.stream == DEFAULT_STREAM]
        return min([self.report.phase_s, self.steady_s, *default])

    @property
    def own_phase(self) -> Phase:
        """The phase to tell with its line. That of another thread bears only on the time limits."""
        return Phase.TRAINING if self.report.is_phase_of_other_thread else self.phase

    def activity(self) -> str:
        """The collective, op or phase that it is in."""
        if self.waiting_in:
            return self.waiting_in.purpose
        return self.main_op.started if self.main_op else self.own_phase


def may_be_gone(node_silent_s: float, node_detached: bool, slack_s: float) -> bool:
    return node_detached or node_silent_s > deadlines.FRESH_REPORT_S + slack_s


def overlap_s(*spans: tuple[RankView, float]) -> float:
    """For how long some states all held together. Each had lasted for the given time when its rank last reported."""
    return min(view.unheard_s + lasted_s for view, lasted_s in spans) - max(view.unheard_s for view, _ in spans)
