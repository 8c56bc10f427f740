"""Ends the ranks of a job that the coordinator has lost track of, after they have had the time to save."""

from collections.abc import Callable

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_worker.agent.processes.rank_process import Process

_PATIENCE_S = 600.0


class Orphans:
    """The ranks of such jobs. No recovery would come, so one that fails ends at once, and any after ten minutes."""

    def __init__(self, clock: AwakeClock, end: Callable[[Process], None]) -> None:
        self._clock = clock
        self._end = end
        self.deadlines: dict[Process, float] = {}

    def add(self, process: Process) -> None:
        stopping = pb.Assignment(stop=True)
        stopping.MergeFrom(process.assignment)
        process.update(stopping)
        self.deadlines[process] = self._clock.now() + _PATIENCE_S

    def look(self) -> None:
        for process, deadline in list(self.deadlines.items()):
            report = process.report
            is_training = process.assignment.order.kind == pb.Order.TRAIN and process.exit_code is None
            has_finished = report.done and report.kind == pb.Order.TRAIN
            has_failed = report.HasField("failure") or report.link_error
            if has_finished or has_failed or not is_training or self._clock.now() > deadline:
                del self.deadlines[process]
                self._end(process)
