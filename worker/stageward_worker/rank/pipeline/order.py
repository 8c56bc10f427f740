"""Checks a rank's op list against the layers whose results depend on the order of ops."""

from collections.abc import Sequence
from itertools import pairwise

from stageward.plans.ops import COMPUTE, Op
from stageward.plans.plan import Entry
from stageward.spec.checks import Check
from stageward_worker.rank.pipeline.model.model import Model


def check_order(model: Model, training: Sequence[Entry]) -> None:
    """Refuse the job if the list runs a layer's ops in an order that would change that layer's results."""
    job = model.context.job
    findings = model.context.findings
    for number, stage in model.stages.items():
        ops = _compute_ops(training, number)
        forwards = [op.microbatch for op in ops if op.action == "F"]
        for index in stage.layers:
            layer = model.context.workload.describe_layer(index)
            if index in findings.order_dependent and forwards != sorted(forwards):
                job.refuse(
                    Check.ORDER,
                    f"pipeline.schedule: it runs the forwards of stage {number} out of order, but {layer} "
                    f"carries {findings.order_dependent[index]} over from one micro-batch to the next. Reorder them.",
                )
            if index in findings.one_at_a_time and _runs_ahead(ops):
                job.refuse(
                    Check.ORDER,
                    f"workload: {layer} changes {findings.one_at_a_time[index]} as it runs, and gives other "
                    "gradients if a forward comes before the last backward, as it does in this schedule. Keep what a "
                    "backward needs in its own graph, or put the layer in the last stage of a 1f1b schedule.",
                )


def _compute_ops(training: Sequence[Entry], stage: int) -> list[Op]:
    return [entry.op for entry in training if entry.op.stage == stage and entry.op.action in COMPUTE]


def _runs_ahead(ops: Sequence[Op]) -> bool:
    """Whether any other op of the stage comes between a micro-batch's forward and the end of its backward."""
    return any(op.action != "F" and op.microbatch != earlier.microbatch for earlier, op in pairwise(ops))
