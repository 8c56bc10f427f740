"""A linear function and an embedding, whose backwards add the weight's gradient straight to `weight.grad`.

They do so only where autograd is about to do the same, and nothing is watching. For a weight with a hook, for one that
is computed from others, and in `torch.autograd.grad`, they return the gradient as any function does.
"""

from typing import Any

import torch
from torch.autograd.graph import Node
from torch.nn import functional

from stageward_worker.private_torch import has_gradient_hooks, will_run
from stageward_worker.rank.speed.in_place_gradients.kernels import add_matmul, matmul, matmul_as


class InPlaceLinear(torch.autograd.Function):
    """`input @ weight + bias`. If `transposed`, the weight has the shape of an `nn.Linear`'s.

    The backward computes only the gradients that are asked for, so it can be split like that of torch's own `addmm`.
    """

    computes_gradients_separately = True

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, transposed: bool) -> Any:
        input_needs_gradient, weight_needs_gradient, *_ = ctx.needs_input_grad
        ctx.save_for_backward(input if weight_needs_gradient else None, weight if input_needs_gradient else None)
        ctx.transposed = transposed
        ctx.shape = input.shape
        output = matmul(rows_of(input), weight.T if transposed else weight, bias)
        return output.view(*input.shape[:-1], output.shape[1]).detach()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        return *_linear_gradients(ctx, input, weight, gradient), None


class MixedLinear(InPlaceLinear):
    """The same under autocast. It multiplies by the weight's `cast`, and adds the gradient to the float32 weight's."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor, bias: Any, transposed: bool, cast: Any) -> Any:  # type: ignore[override]
        ctx.weight = weight
        return InPlaceLinear.forward(ctx, input, cast, bias, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_linear_gradients(ctx, *saved_factors(ctx), gradient), None, None


def saved_factors(ctx: Any) -> tuple[Any, torch.Tensor]:
    """Return the input and the cast that `MixedLinear.forward` has saved."""
    input, cast = ctx.saved_tensors
    # The input's gradient may be differentiated in turn, and depends on the weight.
    if torch.is_grad_enabled() and cast is not None:
        cast = cast + (ctx.weight - ctx.weight.detach()).to(cast.dtype)
    return input, cast


def _linear_gradients(ctx: Any, input: Any, weight: torch.Tensor, gradient: torch.Tensor) -> tuple[Any, ...]:
    """Return the gradients of the input, the weight and the bias."""
    rows = rows_of(gradient)
    input_gradient = None
    if is_wanted(ctx, 0):
        input_gradient = matmul(rows, weight if ctx.transposed else weight.T).view(ctx.shape)
    return input_gradient, *parameter_gradients(ctx, input, rows)


def parameter_gradients(ctx: Any, input: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Return what `InPlaceLinear.backward` returns for the weight and the bias. `rows` is the output's gradient."""
    weight_gradient = None
    if is_wanted(ctx, 1):
        factors = (rows.T, rows_of(input)) if ctx.transposed else (rows_of(input).T, rows)
        weight_gradient = product_gradient(ctx.next_functions[1][0], *factors)
    bias_gradient = rows.sum(0) if is_wanted(ctx, 2) else None
    return weight_gradient, bias_gradient


def product_gradient(node: Node, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    """Return `left @ right` as the gradient for `node`, or None if it has been added in place."""
    weight = _weight_to_add_to(node)
    if weight is None:
        return matmul(left, right)
    add_weight_gradient(weight, left, right)
    return None


def add_weight_gradient(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left @ right` to the weight's gradient, which may be None so far."""
    total = weight.grad
    if total is None:
        weight.grad = matmul_as(weight.dtype, left, right)
    else:
        add_matmul(total, left, right)


class InPlaceEmbedding(torch.autograd.Function):
    """An embedding whose backward touches only the rows that were looked up."""

    @staticmethod
    def forward(ctx: Any, indices: torch.Tensor, weight: torch.Tensor, padding_index: int | None) -> Any:
        ctx.save_for_backward(indices)
        ctx.shape = weight.shape
        ctx.padding_index = padding_index
        return functional.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor | None, None]:
        indices = ctx.saved_tensors[0].reshape(-1)
        node = ctx.next_functions[1][0]
        return None, lookup_gradient(node, ctx.shape, indices, rows_of(gradient), ctx.padding_index), None


def lookup_gradient(
    node: Node, shape: torch.Size, indices: torch.Tensor, rows: torch.Tensor, padding_index: int | None
) -> torch.Tensor | None:
    """Return the gradient for the `node` of an embedding's weight, or None if it has been added in place."""
    if padding_index is not None:
        rows = rows.masked_fill((indices == padding_index)[:, None], 0)
    weight = _weight_to_add_to(node)
    total = rows.new_zeros(shape) if weight is None or weight.grad is None else weight.grad
    # `index_add_` is deterministic only on the CPU, and `index_put_` only on a GPU.
    if rows.is_cpu:
        total.index_add_(0, indices, rows)
    else:
        total.index_put_((indices,), rows, accumulate=True)
    if weight is None:
        return total
    weight.grad = total
    return None


def rows_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def is_wanted(ctx: Any, position: int) -> bool:
    """Whether the backward under way needs this input's gradient. A partial one leaves some out."""
    return ctx.needs_input_grad[position] and will_run(ctx.next_functions[position][0]) is not False


def _weight_to_add_to(node: Node) -> Any:
    """Return the parameter whose gradient the node accumulates, if that may be added to without autograd."""
    weight = getattr(node, "variable", None)
    if weight is None or torch.is_grad_enabled() or not will_run(node):
        return None
    if has_gradient_hooks(weight) or not weight.is_contiguous():
        return None
    total = weight.grad
    is_like_weight = total is None or (total.layout == torch.strided and total.is_contiguous())
    return weight if is_like_weight and getattr(weight, "grad_dtype", weight.dtype) == weight.dtype else None
