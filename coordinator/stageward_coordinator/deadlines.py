"""How long each kind of work may take."""

from stageward.job import Timeouts
from stageward_coordinator.diagnosis.job_view import RankView
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase

FROZEN_S = 1.5
TRANSFER_S = 1.25
"""For a message of no size, from when both ends have started."""
REST_S = 0.5
"""For which neither end must have computed. Compute can starve a transfer of the GIL, or of the GPU."""

_SLOWEST_BYTES_PER_S = 1e6
_SLOW_BYTES_PER_S = 25e6
_EARLY_ALERT_S = 3.0
_OWN_LIMITS = {
    Phase.IDLE: "startup_s",
    Phase.STARTING: "startup_s",
    Phase.PROBING: "startup_s",
    Phase.CONNECTING: "startup_s",
    Phase.EVALUATING: "eval_s",
    Phase.SNAPSHOTTING: "checkpoint_s",
    Phase.SAVING: "checkpoint_s",
    Phase.EXPORTING: "checkpoint_s",
}


def size_allowance_s(size: int, report: pb.Report) -> float:
    """More time for a large message. Once a step has been timed, that bounds how slow the link can be."""
    slowest = size / _SLOWEST_BYTES_PER_S
    if not report.HasField("result"):
        return slowest
    return min(slowest, max(2 * report.result.seconds, size / _SLOW_BYTES_PER_S))


def work_limit(view: RankView, timeouts: Timeouts) -> tuple[str, float]:
    """The name and value of the timeout for a rank's own work. A process's first step counts as start-up."""
    name = _OWN_LIMITS.get(Phase(view.phase), "compute_s" if view.report.HasField("result") else "startup_s")
    return name, getattr(timeouts, name)


def early_alert_s(view: RankView, timeouts: Timeouts) -> float:
    name, limit = work_limit(view, timeouts)
    usual = max(_EARLY_ALERT_S, 5 * view.report.result.longest_op_s)
    return min(limit / 2, usual) if name == "compute_s" else limit / 2
