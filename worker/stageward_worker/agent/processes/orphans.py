"""Ends the ranks of a job that the coordinator has lost track of, after they have had the time to save."""

from collections.abc import Callable

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_worker.agent.processes.rank_process import Process

_PATIENCE_S = 600.0


class Orphans:
    """Nobody would recover these ranks, so one that fails is ended at once, and one that hangs after ten minutes."""

    def __init__(self, clock: AwakeClock, end: Callable[[Process], None]) -> None:
        self._clock, self._end = clock, end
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
            is_over = (report.done and report.kind == pb.Order.TRAIN) or report.HasField("failure") or report.link_error
            if is_over or not is_training or self._clock.now() > deadline:
                del self.deadlines[process]
                self._end(process)
