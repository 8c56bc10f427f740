"""Every deadline that the watchdog holds anything to, in one table.

All but those of the last two groups are measured in time during which the observer was itself running (see
`AwakeClock`), so a paused coordinator, agent or machine blames nobody when it wakes.
"""

from typing import Literal, NamedTuple, Protocol

from stageward_proto import control_pb2 as pb
from stageward_proto.advances import BRIEF_WAIT_S, BRIEF_WORK_S
from stageward_proto.phases import Phase

WorkLimit = Literal["startup_s", "compute_s", "eval_s", "checkpoint_s"]


class TimeLimits(Protocol):
    """The limits that a job sets under `timeouts`, in seconds. One that does not hold is infinite."""

    # One piece of a rank's own work that takes longer is `stuck_compute`. `WORK_LIMITS` says which of these holds.

    @property
    def startup_s(self) -> float: ...

    @property
    def compute_s(self) -> float: ...

    @property
    def eval_s(self) -> float: ...

    @property
    def checkpoint_s(self) -> float: ...

    @property
    def node_s(self) -> float:
        """How long a silent node whose job stands still has until it is `node_lost`."""

    @property
    def transfer_s(self) -> float:
        """From when all its ranks have started a transfer, or its bytes last moved, until it is `stuck_transfer`.

        The transfer's size adds to that.
        """

    @property
    def frozen_s(self) -> float:
        """How long the system may have a rank suspended until it is `rank_frozen`."""


WORK_LIMITS: dict[Phase, WorkLimit] = {
    Phase.IDLE: "startup_s",
    Phase.STARTING: "startup_s",
    Phase.TOKENISING: "startup_s",  # It counts from the last progress.
    Phase.DOWNLOADING: "startup_s",  # And so does this.
    Phase.COMPILING: "startup_s",
    Phase.PROBING: "startup_s",
    Phase.CONNECTING: "startup_s",
    Phase.TRAINING: "compute_s",
    Phase.COMMITTING: "compute_s",
    Phase.UPDATING: "compute_s",
    Phase.EVALUATING: "eval_s",
    Phase.SNAPSHOTTING: "checkpoint_s",
    Phase.SAVING: "checkpoint_s",
    Phase.EXPORTING: "checkpoint_s",
}

# How long silence may last. What a large cluster adds to the interval of heartbeats is added to the first three.
FRESH_REPORT_S = 0.8  # An older report is no evidence of a hang.
SILENT_NODE_S = 1.5  # The node then gets no new ranks, and no transfer of its jobs is blamed.
SILENT_RANK_S = 2.0  # The dashboard then shows the rank as silent.
GONE_S = 1.0  # A standstill with a detached agent is then `node_lost`, if the agent's port is closed.
CLOSED_S = 2.0  # The same, if its ranks' connections have closed.

# How long anything else may take.
PREDECESSOR_S = 60.0  # For a killed rank to end, before its node is given up.
FORK_SERVER_S = 400.0  # For a node to start a process at all.
STALL_S = 15.0  # Past every other limit, until a standstill is an `unexplained_stall`.
STOP_S = 10.0  # For a job that is to stop to finish its step, before that step is given up.
BREAK_OFF_S = 12.0  # For ranks to abort and keep what they hold, before an earlier snapshot has to do.
DECISION_S = 900.0  # For the coordinator to make a plan or find a remedy.
SPARE_S = 1.0  # For a spare node, before the job shrinks or raises an alert.
GROW_S = 3.0  # For how long there must have been room, before a job grows back.
RESIZE_S = 10.0  # For a job that shrinks or grows to take slots again, before other jobs may.
STRIKES_S = 900.0  # For how long a rank's failure counts against its node.

# How long communication may take.
UNSTEADY_FACTOR = 4  # How many times `transfer_s` a rank gets whose reports have gaps, as when a thread holds the GIL.
OUTAGE_FACTOR = 3  # How many times `transfer_s` a link between two nodes may be down.
SUSPICIOUS_S = 0.4  # After such a standstill, agents begin to try the links between them.
PROBE_S = 0.5  # How late they may notice that one is down.
PER_MEMBER_S = 0.002  # What each member of a collective adds.
REST_S = 0.5  # Neither end may have computed for this long, since compute can starve a transfer of the GIL or the GPU.
LINK_ERROR_S = 2.5  # A link's error usually means that a peer has died. This is the time to find that out.
DEADLOCK_S = BRIEF_WAIT_S  # Reports arrive at different times, so a cycle's standstills must overlap by this much.
SIDE_STREAM_S = 0.5  # In place of the default `transfer_s`, for a receive that a reroute can mend at no loss.
IN_DRIVER_S = 5.0  # A host that issues one op for this long is taken to wait in the driver for an earlier transfer.
MOVING_S = 1.5  # Bytes that have moved this lately are still moving. A port's are counted twice a second.
FLAP_S = 30.0  # For a port or an NVLink to come up again. InfiniBand's own retries under NCCL last about as long.
RESEND_S = 5.0  # For InfiniBand to send again once it has.
SCRIPT_WAIT_S = 1.2  # For how long a script's rank must have waited, so that all fresh reports of waits overlap.
SCRIPT_CAUSE_S = 3.5  # For a script's other ranks to say where they are, when one has met an error in communication.
SCRIPT_NODE_S = 10.0  # In place of an unset `node_s`, once the agent's port is closed or a script's rank has failed.
SCRIPT_TIME_OUT_S = 15.0  # For torch to raise by itself, once the time-out of a process group has passed.
INNER_GROUP_S = 10.0  # For all inner ranks of a process group to be heard of, once one is.
INNER_FAILURE_S = 45.0  # For a launcher to deal with an inner rank's failure. torchrun gives the others 30 s to end.
SCRIPT_GROUP_S = 1800.0  # In place of that time-out, for a script that has no process group. It is torch's default.

# How long work may be slow before anyone is told.
LEAST_WORK_S = BRIEF_WORK_S  # Work that has lasted less is never slow or overdue.
SLOW_COMPUTE_S = 3.0  # The least time before a `slow_compute` alert, unless half the limit is less.
SLOW_SCRIPT_S = 10.0  # The same for a script's rank, whose work is a whole step and not one op.
SLOWEST_SCRIPT_S = 60.0  # However long its steps are, a script's alert comes no later.
SUSPENDED_SCRIPT_S = 1.5  # For a script's rank that is suspended.
STRAGGLER_S = 2.0  # For how long a rank must have been slow to be a `straggler`.
SLIGHT_STRAGGLER_S = 5.0  # The same, if it costs the step less than a third.
SLOW_SLOT_S = 3600.0  # For how long other slots are preferred to one that a straggler has been moved away from.

# How a node's evidence is matched with a fault.
NEAR_S = 30.0  # What a node has seen up to this long before a fault began is told with it.
OWN_ERROR_S = 1.0  # For a rank to fail by itself once its GPU has, before it is moved anyway.
LATE_EVIDENCE_S = 0.5  # For a node to report on its GPUs, after a rank has failed on one.
LATE_XID_S = 3.0  # The same, if the error was CUDA's or NCCL's.
HUNG_NVML_S = 10.0  # For NVML to answer, before that is told.

# How long a quarantine lasts.
HEALED_S = 5.0  # For how long a node must have reached the others again.
SELF_CHECK_S = 120.0  # Until any other node checks itself. This doubles with each quarantine within a day.
SITE_CHECK_S = 10.0  # Until a node that has failed the site's check runs it again. This doubles in the same way.
LONGEST_QUARANTINE_S = 6 * 3600.0

# How long the coordinator itself waits.
RECONNECT_S = 10.0  # For agents to find a coordinator that has just started, before their nodes show as silent.
STACK_S = 3.5  # For an agent to send a rank's stack.
ALL_STACKS_S = 8.0  # For it to send those of all its ranks.
ADMISSION_S = 30.0  # For reading and checking the files that a submitted job names.
STORAGE_S = 0.375  # For a look into a job's output folder.
STANDBY_S = 0.7  # For how long a standby lets an agent wait, as it may be about to lead.
DOUBTFUL_LEADER_S = 2.5  # With a lapsed lease, for how long it keeps an agent from trying the other coordinators.

_SLOWEST_BYTES_PER_S = 1e6
_SLOW_BYTES_PER_S = 25e6


def size_allowance_s(size: int, report: pb.Report) -> float:
    """The extra time for a large message. Once a step has been timed, that bounds how slow the link can be."""
    slowest = size / _SLOWEST_BYTES_PER_S
    if not report.HasField("result"):
        return slowest
    return min(slowest, max(2 * report.result.seconds, size / _SLOW_BYTES_PER_S))


def back_off_s(earlier: int) -> float:
    """The pause before a restart that follows this many recoveries without progress: 0, 1, 3, 9, 27 and then 60 s."""
    if not earlier:
        return 0.0
    return min(60.0, 3.0 ** min(earlier - 1, 4))


class Limit(NamedTuple):
    """A limit on a rank's own work, and the words for where it comes from."""

    seconds: float
    source: str


def work_limit(phase: Phase, report: pb.Report, timeouts: TimeLimits, warm_up_s: float | None) -> Limit:
    """Return the limit on one piece of a rank's work in this phase.

    A process's first step may compile, so it counts as start-up, but only for about as long as the job's first took.
    """
    name = WORK_LIMITS[phase]
    if name == "compute_s" and not report.HasField("result"):
        if warm_up_s is not None:
            first_step_s = timeouts.compute_s + 1.5 * warm_up_s
            if first_step_s < timeouts.startup_s:
                return Limit(first_step_s, "timeouts.compute_s and the time for a first step")
        name = "startup_s"
    return Limit(getattr(timeouts, name), f"timeouts.{name}")


def slow_alert_s(phase: Phase, report: pb.Report, limit: Limit) -> float:
    """When that work raises an alert: at half its limit, or sooner if the last step shows that it is unusual."""
    if WORK_LIMITS[phase] == "compute_s" and report.HasField("result"):
        return min(limit.seconds / 2, max(SLOW_COMPUTE_S, 5 * report.result.longest_op_s))
    return limit.seconds / 2
