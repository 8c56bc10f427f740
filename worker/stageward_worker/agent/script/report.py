"""Makes the report about a script's rank, from facts that other modules have gathered. It is pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from stageward_proto import control_pb2 as pb
from stageward_proto.comm_ops import describe_op
from stageward_proto.stacks import add_threads

_UNWATCHED_S = 30.0
"""A rank that has run for this long without a word from a watcher is taken to have none."""
_CHANGES_UNTIL_RUNNING = 8
"""A script with no optimizer counts as running once its watcher has seen it communicate more often than this."""
_UNWATCHED_WARNING = "The script is not watched for hangs, as none of its Python processes has loaded the watcher."
_SECOND_GROUP_WARNING = (
    "A rank of the script has started processes with a process group of their own. Those are not watched for hangs."
)


@dataclass(frozen=True)
class OutsideLook:
    """Where the rank's main thread stands, as read from outside after its watcher had fallen silent."""

    place: pb.Place
    stack: pb.RankStack
    phase: str
    sure_phase: str
    """The phase as far as it is certain, without any hint from a function's name."""


@dataclass(frozen=True)
class ChildrenLook:
    """Where the processes stand that the rank waits for."""

    threads: Sequence[pb.ThreadStack]
    loader_worker: int | None
    """Set if that is a `DataLoader`'s worker."""
    place: pb.Place
    runs_users_code: bool


@dataclass(frozen=True)
class WatcherFacts:
    """The watcher's last report, and what has been learned since that bears on it."""

    report: pb.Report
    """The report as the watcher has sent it. It is never changed."""
    place: pb.Place | None = None
    """The file and line of the user's code in that report, or else the last that was known before."""
    is_last: bool = False
    """Whether the watcher has said that no more will follow."""
    is_cut_off: bool = False
    """Whether the process or its connection has ended without a last report."""
    is_aborted_for_time_out: bool = False
    """Whether torch's watchdog has aborted the process, at its process group's time-out."""
    outside: OutsideLook | None = None

    @property
    def newest_place(self) -> pb.Place | None:
        return self.outside.place if self.outside else self.place

    @property
    def phase(self) -> str:
        return self.outside.phase if self.outside else self.report.phase

    @property
    def has_moved_on(self) -> bool:
        """Whether the rank has been seen on another line since the report."""
        return self.outside is not None and self.outside.place != self.place

    @property
    def motionless_s(self) -> float:
        return 0.0 if self.has_moved_on else self.report.script.motionless_s


@dataclass(frozen=True)
class ProcessFacts:
    """What the agent itself knows about the rank's process."""

    started_attempt: int = 0
    """The attempt in which the script has been started, or 0 if it has not been."""
    running_s: float = 0.0
    """The time since the agent asked for its process, or 0 while it has none."""
    is_stopping: bool = False
    ended_s: float | None = None
    """The time since it failed or exited. This is None until its last report and output have had time to arrive."""
    has_reporting_watcher: bool = False
    blocked_s: float = 0.0
    """For how long it has held the GIL without using processor time."""
    idle_s: float = 0.0
    """For how long it has been on one line, with none of its processes at work."""
    children: ChildrenLook | None = None
    finished_step: int = 0
    """The last step to have finished. This comes through shared memory, so it may be newer than the last report."""
    inner_ranks: Sequence[pb.InnerRank] = ()
    """The ranks that it has started itself."""
    is_launcher: bool = True
    """Whether those speak for it, as it neither trains nor is in the job's process group itself."""
    rendezvous: str = ""
    """For rank 0 between two attempts: where the next attempt's store is to listen."""


def is_ordered_to_run(order: pb.Order, started_attempt: int) -> bool:
    """Whether the order is to train, in the only attempt that this process can be part of."""
    return order.kind == pb.Order.TRAIN and started_attempt in (0, order.attempt)


def script_state(
    order: pb.Order, observed: pb.ProcessState, watcher: WatcherFacts, process: ProcessFacts
) -> pb.ProcessState:
    """Return a rank's part of a heartbeat. `observed` is what the agent sees of a process of any kind."""
    state = pb.ProcessState()
    state.CopyFrom(observed)
    has_exited = observed.HasField("exit_code")

    # With no watcher, no report can be late. So the time since the last one counts as time in the same phase.
    unwatched_s = 0.0
    if not process.has_reporting_watcher and not observed.obstacle:  # An obstacle keeps the process from starting.
        unwatched_s = observed.silent_s
        state.silent_s = 0

    if is_ordered_to_run(order, process.started_attempt):
        exit_code = observed.exit_code if has_exited and process.ended_s is not None else None
        report = _running_report(watcher, process, exit_code, unwatched_s)
        if process.inner_ranks and process.is_launcher:
            state.inner_ranks.extend(process.inner_ranks)
            _as_launcher(report, process.inner_ranks)
    else:
        exit_code = None
        report = pb.Report(done=has_exited or not process.started_attempt, rendezvous=process.rendezvous)
        state.stopped_s = 0  # A suspended process holds nothing up if it is not meant to run.

    if exit_code is None or report.done:  # The coordinator takes any exit code for a failure.
        state.ClearField("exit_code")
    report.attempt = order.attempt
    report.kind = order.kind
    state.report.CopyFrom(report)
    return state


def _running_report(
    watcher: WatcherFacts, process: ProcessFacts, exit_code: int | None, unwatched_s: float
) -> pb.Report:
    """Return the report under the order to train: the watcher's, with what only the agent can know."""
    report = _up_to_date(watcher)
    report.phase_s += unwatched_s
    report.script.blocked_s = process.blocked_s
    report.idle_s = process.idle_s
    if process.children and report.script.detailed:
        _add_children(report, process.children)
    report.script.stopping = process.is_stopping
    if process.ended_s is not None:
        report.script.ended_s = process.ended_s
    if process.finished_step:
        report.step = process.finished_step + 1

    has_stopped = process.is_stopping and (exit_code is not None or not process.started_attempt)
    report.done = exit_code == 0 or has_stopped
    if has_stopped:  # A signal may have ended it before it could report its last steps.
        report.recorded_step = process.finished_step

    is_watcher_overdue = process.running_s > _UNWATCHED_S
    has_shown_progress = report.HasField("result") or report.changes > _CHANGES_UNTIL_RUNNING
    if report.done or has_shown_progress or is_watcher_overdue:
        # This marks the optional field as present, even if it is 0. That tells the coordinator that the script runs.
        report.resumed_step = watcher.report.resumed_step

    if process.inner_ranks and not process.is_launcher:
        report.warnings.append(_SECOND_GROUP_WARNING)
    if is_watcher_overdue and not (report.script.watched or report.warnings or process.inner_ranks):
        report.warnings.append(_UNWATCHED_WARNING)
    return report


def _as_launcher(report: pb.Report, inner_ranks: Sequence[pb.InnerRank]) -> None:
    """Give a launcher the progress of its inner ranks. That it stands still while they live means nothing."""
    reports = [inner.state.report for inner in sorted(inner_ranks, key=lambda inner: inner.rank)]
    first = reports[0]
    report.step = max(report.step, first.step)
    if first.HasField("result"):
        report.result.CopyFrom(first.result)
    if first.HasField("resumed_step"):
        report.resumed_step = first.resumed_step
    report.warnings.extend(warning for inner in reports for warning in inner.warnings)

    script = report.script
    script.has_left = True
    del script.ops[:]
    script.waiting_s = 0
    report.ClearField("waiting_in")
    living = [inner for inner in reports if not inner.script.HasField("ended_s")]
    if living:
        script.detailed = False
        script.blocked_s = 0
        report.phase_s = min(inner.phase_s for inner in living)
        report.quiet_s = min(inner.quiet_s for inner in living)
        report.resending = any(inner.resending for inner in living)


def _add_children(report: pb.Report, children: ChildrenLook) -> None:
    add_threads(report.script.stack, children.threads)
    if children.loader_worker is not None:
        report.loader_worker = children.loader_worker
        report.script.place.CopyFrom(children.place)
    elif children.runs_users_code:  # The rank is their launcher, whose talk with its rendezvous is no progress.
        report.ClearField("quiet_s")


def _up_to_date(watcher: WatcherFacts) -> pb.Report:
    """Return a copy of the watcher's report, without what is no longer true."""
    report = pb.Report()
    report.CopyFrom(watcher.report)
    script = report.script
    if watcher.newest_place is not None:
        script.place.CopyFrom(watcher.newest_place)
    if watcher.outside:
        report.phase = watcher.outside.phase
        report.is_phase_of_other_thread = False
        script.sure_phase = watcher.outside.sure_phase
        script.stack.CopyFrom(watcher.outside.stack)
    if watcher.has_moved_on:
        script.working_s = 0
        script.motionless_s = 0
    if watcher.is_aborted_for_time_out:
        script.aborted = True

    if watcher.is_cut_off or watcher.has_moved_on:
        report.ClearField("waiting_in")
        script.waiting_s = 0
        for op in script.ops:
            op.waited = False
    elif report.HasField("waiting_in"):
        awaited = [op for op in script.ops if op.waited]
        report.waiting_in.purpose = describe_op(awaited[0]) if awaited else "a collective"
    return report
