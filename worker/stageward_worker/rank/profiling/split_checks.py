"""Numerical checks, before training, that cutting tensors up will not change the result."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.streams import CollectiveKind
from stageward_worker.rank.parallel.buckets import run_of
from stageward_worker.rank.parallel.tensor import Splits, TensorGroup
from stageward_worker.rank.pipeline.context import RankContext


class Pass(NamedTuple):
    """What a forward and a backward through one layer gave."""

    outputs: list[torch.Tensor]
    input_gradients: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]


def check_split(index: int, whole: Pass, split: Pass, splits: Splits, group: TensorGroup) -> None:
    """Refuse a layer whose pass under tensor parallelism differs from its unsplit one by more than rounding."""
    peers = group.peers
    for name in sorted(splits.partial & split.gradients.keys()):
        peers.run(
            CollectiveKind.OUTSIDE_STEP, "the check of a split", peers.communicator.all_reduce, split.gradients[name]
        )
    peers.settle()
    if _differ(whole.outputs, split.outputs) or _differ(whole.input_gradients, split.input_gradients):
        raise split_refusal(index, "its output or its input's gradient differs")
    # Some gradients are zero but for rounding, so each is judged against the largest too.
    floor = 1e-2 * max((float(gradient.norm()) for gradient in whole.gradients.values()), default=0)
    for name, expected in whole.gradients.items():
        if name in splits.dimensions:
            expected = expected.chunk(group.size, splits.dimensions[name])[group.index]
        if name not in split.gradients or _differ([expected], [split.gradients[name]], floor):
            raise split_refusal(index, f"the gradient of {name} differs")


def split_refusal(index: int, symptom: str) -> BadInput:
    return BadInput(
        f"workload: split by tensor_parallel, layer {index} is not the same as whole: {symptom}. A column split has "
        "to lead to a row split in the same layer, through work that treats each slice alone, takes its count of "
        "heads from the tensor and draws no random numbers. Mark a module that is used between the two as 'partial'."
    )


def _differ(expected: list[torch.Tensor], actual: list[torch.Tensor], floor: float = 0) -> bool:
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return True
    for a, b in zip(expected, actual, strict=True):
        if not (a.is_floating_point() or a.is_complex()):
            if not torch.equal(a, b):
                return True
        elif not (a - b).nan_to_num().norm() <= max(1e-3, 8 * torch.finfo(a.dtype).eps) * (
            a.nan_to_num(0, 0, 0).norm() + floor
        ):
            return True
    return False


def check_elementwise(context: RankContext, parameters: Mapping[str, nn.Parameter]) -> None:
    """Refuse an optimizer that updates a parameter differently in pieces than whole.

    This trains small stand-ins with the workload's own optimizer, once whole and once as two runs of elements.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = {name: (1,) * (p.ndim - 5) + (4,) * min(p.ndim, 5) for name, p in parameters.items() if p.ndim}
    if not shapes or Check.OPTIMIZER in context.job.waive:
        return
    draws = {name: torch.randn(4, *shape, generator=generator).to(context.device) for name, shape in shapes.items()}

    def trained(start: float, stop: float) -> list[torch.Tensor]:
        def run(tensor: torch.Tensor) -> nn.Parameter:
            return run_of(nn.Parameter(tensor.clone()), range(int(start * tensor.numel()), int(stop * tensor.numel())))

        stand_ins = {name: run(values[0] * 1e-3) for name, values in draws.items()}
        context.seeds.all_for("optimizer")
        optimizer = context.workload.optimizer(stand_ins)
        for step in (1, 2, 3):
            for name, stand_in in stand_ins.items():
                gradient, dimensions = run(draws[name][step]).data, context.findings.sparse.get(name)
                stand_in.grad = gradient.to_sparse(dimensions) if dimensions else gradient
            context.seeds.all_for("update", step)
            optimizer.step()
        return [stand_in.detach().flatten() for stand_in in stand_ins.values()]

    for name, whole, *runs in zip(shapes, trained(0, 1), trained(0, 0.4), trained(0.4, 1), strict=True):
        moved = (whole - draws[name][0].flatten() * 1e-3).norm()
        if not (torch.cat(runs) - whole).norm() <= 1e-3 * moved + 1e-9:
            sharded = context.job.tensor_parallel.ranks == 1
            raise Check.OPTIMIZER.refusal(
                f"workload: the optimizer is not element-wise (it updates {name} differently in pieces than whole), "
                "but this job gives it pieces. Use an element-wise one such as AdamW, or set "
                + (
                    "'data_parallel.sharding: broadcast', which keeps parameters whole."
                    if sharded
                    else "tensor_parallel.ranks to 1."
                )
            )
