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
            if index in findings.order_dependent and forwards != sorted(forwards):
                job.refuse(
                    Check.ORDER,
                    f"pipeline.schedule: it runs the forwards of stage {number} out of order, but layer {index} "
                    f"carries {findings.order_dependent[index]} over from one micro-batch to the next. Reorder them.",
                )
            if index in findings.one_at_a_time and _runs_ahead(ops):
                job.refuse(
                    Check.ORDER,
                    f"workload: layer {index} changes {findings.one_at_a_time[index]} as it runs, and gives other "
                    "gradients if a forward comes before the last backward, as it does in this schedule. Keep what a "
                    "backward needs in its own graph, or put the layer in the last stage of a 1f1b schedule.",
                )


class LateWeightChanges:
    """Notices a layer that uses a weight's `.data` only after the rehearsal, in a stage where a write would matter.

    It cannot tell a write from a read, or a harmful write from a harmless one, so it ends no job.
    """

    def __init__(self, model: Model, training: Sequence[Entry]) -> None:
        self._data_uses = model.data_uses
        self._names: dict[int, str] = {}
        """By their id, the parameters that the rehearsal saw no layer change, in the stages that run ahead."""
        for number, stage in model.stages.items():
            if _runs_ahead(_compute_ops(training, number)):
                for index, layer in stage.layers.items():
                    self._names |= {id(parameter): name for name, parameter in layer.named_parameters(str(index))}
        for name in model.context.findings.changed_in_forward:
            self._names.pop(id(model.sharding.parameters.get(name)), None)

    def warning(self, step: int) -> str | None:
        """Return a warning the first time that a step has used the `.data` of one of these parameters."""
        names = sorted(self._names[key] for key in self._data_uses.parameter_ids if key in self._names)
        if not names:
            return None
        self._names.clear()
        return (
            f"In step {step}, a layer has begun to use the .data of {names[0]}, which it did not do before training. "
            "If it writes to that, the result may differ from a plain loop's, since this schedule runs a forward "
            "before the last backward. Make such a change in the optimizer's step."
        )


def _compute_ops(training: Sequence[Entry], stage: int) -> list[Op]:
    return [entry.op for entry in training if entry.op.stage == stage and entry.op.action in COMPUTE]


def _runs_ahead(ops: Sequence[Op]) -> bool:
    """Whether any other op of the stage comes between a micro-batch's forward and the end of its backward."""
    return any(op.action != "F" and op.microbatch != earlier.microbatch for earlier, op in pairwise(ops))
