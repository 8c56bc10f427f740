"""Every deadline that the coordinator holds anything to, in one table.

All but the last three are measured in time during which the observer was itself running (see `AwakeClock`), so a
paused coordinator, agent or machine blames nobody when it wakes.
"""

from typing import Literal

from stageward.job import Timeouts
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase

WorkLimit = Literal["startup_s", "compute_s", "eval_s", "checkpoint_s"]

# Set by the job, under `timeouts`. One piece of a rank's own work that takes longer is `stuck_compute`. The fifth key,
# `node_s`, is how long a silent node whose job stands still has until it is `node_lost`.
WORK_LIMITS: dict[Phase, WorkLimit] = {
    Phase.IDLE: "startup_s",
    Phase.STARTING: "startup_s",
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

# How long silence may last.
FRESH_REPORT_S = 0.8  # An older report is no evidence of a hang.
SILENT_NODE_S = 1.5  # The node then gets no new ranks, and no transfer of its jobs is blamed.
SILENT_RANK_S = 2.0  # The dashboard then shows the rank as silent.
FROZEN_S = 1.5  # A rank that the system has suspended for this long is `rank_frozen`.

# How long communication may take.
TRANSFER_S = 1.25  # From when all its ranks have started it, until it is `stuck_transfer`. Its size adds to this.
PER_MEMBER_S = 0.002  # What each member of a collective adds.
REST_S = 0.5  # Neither end may have computed for this long, since compute can starve a transfer of the GIL or the GPU.
LINK_ERROR_S = 2 * TRANSFER_S  # A link's error usually means that a peer has died. This is the time to find that out.
DEADLOCK_S = 0.35  # Reports arrive at different times, so the standstills of a cycle's ranks must overlap by this much.
IN_DRIVER_S = 5.0  # A host that issues one op for this long is taken to wait in the driver for an earlier transfer.

# How long work may be slow before anyone is told.
LEAST_WORK_S = 1.0  # Work that has lasted less is never slow or overdue.
SLOW_COMPUTE_S = 3.0  # The least time before a `slow_compute` alert, unless half the limit is less.
STRAGGLER_S = 2.0  # For how long a rank must have been slow to be a `straggler`.

# How long the coordinator itself waits.
STACK_S = 3.5  # For an agent to send a rank's stack.
STORAGE_S = 0.375  # For the size of a file in the job's output folder.
LEASE_S = 5.0  # For a leader that no longer renews its lease, before a standby takes over.

_SLOWEST_BYTES_PER_S = 1e6
_SLOW_BYTES_PER_S = 25e6


def size_allowance_s(size: int, report: pb.Report) -> float:
    """The extra time for a large message. Once a step has been timed, that bounds how slow the link can be."""
    slowest = size / _SLOWEST_BYTES_PER_S
    if not report.HasField("result"):
        return slowest
    return min(slowest, max(2 * report.result.seconds, size / _SLOW_BYTES_PER_S))


def work_limit(phase: Phase, report: pb.Report, timeouts: Timeouts) -> tuple[WorkLimit, float]:
    """The name and value of the limit on a rank's own work. A process's first step counts as start-up."""
    name = WORK_LIMITS[phase]
    if name == "compute_s" and not report.HasField("result"):
        name = "startup_s"
    return name, getattr(timeouts, name)


def slow_alert_s(phase: Phase, report: pb.Report, timeouts: Timeouts) -> float:
    """When that work raises an alert: at half its limit, or sooner if the last step shows that it is unusual."""
    name, limit = work_limit(phase, report, timeouts)
    unusual = max(SLOW_COMPUTE_S, 5 * report.result.longest_op_s)
    return min(limit / 2, unusual) if name == "compute_s" else limit / 2
