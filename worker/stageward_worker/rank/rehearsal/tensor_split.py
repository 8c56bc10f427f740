"""Checks that a layer gives the same result under tensor parallelism as it does whole."""

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.streams import CollectiveKind
from stageward_worker.rank.comm.messages import Buffer
from stageward_worker.rank.parallel.tensor import Splits, TensorGroup, split_layer
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.layer_probe import LayerProbe, Pass, left_as_found, plain_context


def check_split(index: int, layer: nn.Module, source: Buffer | None, context: RankContext, batch: Batch) -> None:
    """Refuse a layer whose split pass differs from its whole one by more than rounding. `source` is its input."""
    with left_as_found(layer, context.findings.changed_in_forward, index):
        whole = LayerProbe(index, layer, source, plain_context(context), batch).one_pass()
    with left_as_found(layer, context.findings.changed_in_forward, index):
        splits = split_layer(index, layer, context.workload.tensor_parallel, context.tensor_group)
        tied = splits.dimensions.keys() & context.workload.tied.keys()
        if tied:
            raise BadInput(f"workload: {min(tied)} is tied, so tensor_parallel cannot split it. Narrow the pattern.")
        try:
            split = LayerProbe(index, layer, source, plain_context(context), batch).one_pass()
        except (RuntimeError, IndexError, ValueError) as error:
            raise_if_internal(error)
            raise _refusal(index, f"it raises {type(error).__name__} ({error})") from None
        _sum_partial_gradients(split, splits, context.tensor_group)
        _compare(index, whole, split, splits, context.tensor_group)


def _sum_partial_gradients(split: Pass, splits: Splits, group: TensorGroup) -> None:
    peers = group.peers
    for name in sorted(splits.partial & split.gradients.keys()):
        gradient = split.gradients[name]
        peers.run(CollectiveKind.OUTSIDE_STEP, "the check of a split", peers.communicator.all_reduce, gradient)
    peers.settle()


def _compare(index: int, whole: Pass, split: Pass, splits: Splits, group: TensorGroup) -> None:
    if _differ(whole.outputs, split.outputs) or _differ(whole.input_gradients, split.input_gradients):
        raise _refusal(index, "its output or its input's gradient differs")
    # Some gradients are zero but for rounding, so each is judged against the largest too.
    floor = 1e-2 * max((float(gradient.norm()) for gradient in whole.gradients.values()), default=0)
    for name, expected in whole.gradients.items():
        if name in splits.dimensions:
            expected = expected.chunk(group.size, splits.dimensions[name])[group.index]
        if name not in split.gradients or _differ([expected], [split.gradients[name]], floor):
            raise _refusal(index, f"the gradient of {name} differs")


def _refusal(index: int, symptom: str) -> BadInput:
    return BadInput(
        f"workload: split by tensor_parallel, layer {index} is not the same as whole: {symptom}. A column split has "
        "to lead to a row split in the same layer, through work that treats each slice alone, takes its count of "
        "heads from the tensor and draws no random numbers. Mark a module that is used between the two as 'partial'."
    )


def _differ(expected: list[torch.Tensor], actual: list[torch.Tensor], floor: float = 0) -> bool:
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return True
    return not all(_is_close(one, other, floor) for one, other in zip(expected, actual, strict=True))


def _is_close(expected: torch.Tensor, actual: torch.Tensor, floor: float) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, actual)
    tolerance = max(1e-3, 8 * torch.finfo(expected.dtype).eps)
    error = (expected - actual).nan_to_num().norm()
    finite_norm = expected.nan_to_num(0, 0, 0).norm()
    return bool(error <= tolerance * (finite_norm + floor))
