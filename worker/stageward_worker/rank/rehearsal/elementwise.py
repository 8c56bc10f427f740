"""Checks that the optimizer treats each element alone, for jobs that give it pieces of parameters."""

from collections.abc import Mapping

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward_worker.rank.parallel.buckets import run_of
from stageward_worker.rank.pipeline.context import RankContext

_STEPS = 3
_CUT = 0.4
"""The share of the elements that is in the first piece."""
_WEIGHT_SCALE = 1e-3


def check_elementwise(context: RankContext, parameters: Mapping[str, nn.Parameter]) -> None:
    """Refuse an optimizer that updates a parameter differently in pieces than whole.

    This trains small dummy parameters with the workload's own optimizer, once whole and once as two runs of elements.
    """
    shapes = {name: _small_shape(parameter.ndim) for name, parameter in parameters.items() if parameter.ndim}
    if not shapes or Check.OPTIMIZER in context.job.waive:
        return
    generator = torch.Generator().manual_seed(0)
    noise = {
        name: torch.randn(1 + _STEPS, *shape, generator=generator).to(context.device) for name, shape in shapes.items()
    }
    whole = _train_piece(context, parameters, noise, 0, 1)
    first_piece = _train_piece(context, parameters, noise, 0, _CUT)
    second_piece = _train_piece(context, parameters, noise, _CUT, 1)
    for name in shapes:
        initial = noise[name][0].flatten() * _WEIGHT_SCALE
        moved = (whole[name] - initial).norm()
        error = (torch.cat([first_piece[name], second_piece[name]]) - whole[name]).norm()
        if not error <= 1e-3 * moved + 1e-9:  # A NaN fails too.
            raise _refusal(context, name)


def _small_shape(dimensions: int) -> tuple[int, ...]:
    """Return a shape with a size of 4 in the last five dimensions, and of 1 in any others."""
    return (1,) * (dimensions - 5) + (4,) * min(dimensions, 5)


def _train_piece(
    context: RankContext,
    parameters: Mapping[str, nn.Parameter],
    noise: Mapping[str, torch.Tensor],
    start: float,
    stop: float,
) -> dict[str, torch.Tensor]:
    """Train the elements between two shares of each parameter, and return them flat.

    Each parameter's `noise` has its initial values, and then its gradient for each step.
    """

    def piece_of(tensor: torch.Tensor) -> nn.Parameter:
        elements = range(int(start * tensor.numel()), int(stop * tensor.numel()))
        return run_of(nn.Parameter(tensor.clone()), elements)

    pieces = {name: piece_of(values[0] * _WEIGHT_SCALE) for name, values in noise.items()}
    for name, piece in pieces.items():
        vars(piece).update(vars(parameters[name]))  # A mark such as `use_muon` may decide which optimizer gets it.
    context.seeds.all_for("optimizer")
    optimizer = context.workload.optimizer(pieces)
    for step in range(1, _STEPS + 1):
        for name, piece in pieces.items():
            gradient = piece_of(noise[name][step]).data
            sparse_dimensions = context.findings.sparse.get(name)
            piece.grad = gradient.to_sparse(sparse_dimensions) if sparse_dimensions else gradient
        context.seeds.all_for("update", step)
        optimizer.step()
    return {name: piece.detach().flatten() for name, piece in pieces.items()}


def _refusal(context: RankContext, name: str) -> BadInput:
    if context.job.tensor_parallel.ranks == 1:
        setting = "'data_parallel.sharding: broadcast', which keeps parameters whole"
    else:
        setting = "tensor_parallel.ranks to 1"
    return Check.OPTIMIZER.refusal(
        f"workload: the optimizer is not element-wise (it updates {name} differently in pieces than whole), "
        f"but this job gives it pieces. Use an element-wise one such as AdamW, or set {setting}."
    )
