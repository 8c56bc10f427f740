"""Where a step's time went on one rank."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from stageward.plans.ops import COMPUTE, Op
from stageward.plans.trace import Span
from stageward.streams import CollectiveKind
from stageward_worker.rank.monitoring.progress import CollectiveTask

WAIT_KINDS = ("transfers", "tensor", "gradients", "parameters")
_REPORTED_AS = {
    CollectiveKind.TENSOR_FORWARD: "tensor",
    CollectiveKind.TENSOR_BACKWARD: "tensor",
    CollectiveKind.PARTIAL_SEND: "transfers",
    CollectiveKind.GRADIENTS: "gradients",
    CollectiveKind.PARAMETERS: "parameters",
}


class StepTimes:
    """Divides a step's time into compute and waits. It can be made only once all of the step's streams have drained."""

    def __init__(self, rank: int, began: float, ops: Sequence[Span], collectives: Sequence[CollectiveTask]) -> None:
        self._rank, self._ops, self._collectives = rank, ops, collectives
        computes = [span for span in ops if isinstance(span.op, Op) and span.op.action in COMPUTE]
        self.longest_op_s = max(span.end - span.start for span in computes)
        self.compute_s = in_ops_s = sum(span.end - span.start for span in computes)
        self.waited_s: dict[str, float] = defaultdict(float)
        """How long compute waited for communication, by kind."""
        # A collective that blocks inside a compute op is taken off the compute time. Whatever time up to the last op's
        # end was spent neither in compute ops nor in collectives before them counts as waiting for transfers.
        starts, before_ops_s = [span.start for span in computes], 0.0
        for entry in collectives:
            if entry.blocks:
                start, end = entry.task.span()
                self.waited_s[_REPORTED_AS[entry.collective.kind]] += end - start
                if (at := bisect_right(starts, start)) == 0:
                    before_ops_s += end - start
                elif start < computes[at - 1].end:
                    self.compute_s -= end - start
        self.waited_s["transfers"] += max(0.0, max(span.end for span in ops) - began - in_ops_s - before_ops_s)

    def spans(self) -> list[Span]:
        """Return the spans of the ops and the collectives.

        Collectives get tracks of their own, because one on the default stream lies within a compute op.
        """
        collectives = [
            Span(self._rank, entry.collective.purpose, f"{entry.collective.stream} (collectives)", *entry.task.span())
            for entry in self._collectives
            if entry.runs
        ]
        return [*self._ops, *collectives]
