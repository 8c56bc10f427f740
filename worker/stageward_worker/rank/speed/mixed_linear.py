"""A large linear module under bf16 autocast, whose gradients reach float32 without a cast or a temporary.

Autocast's own backward takes five kernels: two products, a cast of each, and the addition to the weight's gradient. On
a GPU this one takes two. It runs for most modules of a model, so its Python has to cost less than those three launches.
That is why it makes few calls, and imports torch's names: each look-up in that module takes Python's slow path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, get_autocast_dtype, is_autocast_enabled, is_grad_enabled, mm, strided
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn.functional import linear
from torch.overrides import has_torch_function

from stageward_worker.private_torch import function_modes, in_place_gradients, is_fake, is_within_transform, will_run
from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck
from stageward_worker.rank.speed.in_place_gradients.functions import is_wanted, product_gradient
from stageward_worker.rank.speed.in_place_gradients.kernels import widens_products


class _AutocastLinear(torch.autograd.Function):
    """`input @ weight + bias`, computed from the `casts` of the first two. If `transposed`, it is an `nn.Linear`'s.

    The casts come in a tuple, so that autograd sends no gradient through them. They keep their own history, which
    serves a backward that is differentiated in turn.
    """

    computes_gradients_separately = True

    @staticmethod
    def forward(ctx: Any, input: Any, weight: Any, bias: Any, transposed: bool, casts: tuple[Any, Any]) -> Any:
        input_cast, weight_cast = casts
        ctx.save_for_backward(input_cast, weight_cast)
        ctx.transposed = transposed
        ctx.is_input_wider = input_cast is not input
        output = linear(input_cast, weight_cast if transposed else weight_cast.t(), bias)
        return output.detach()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        (input_node, _), (weight_node, _), *bias_edge = ctx.next_functions
        rows = gradient.flatten(0, -2)
        input_gradient = None
        if input_node is not None and will_run(input_node) is not False:
            factor = weight if ctx.transposed else weight.t()
            # Not every torch has a derivative of the wider product.
            widens = ctx.is_input_wider and not is_grad_enabled() and widens_products(rows.device)
            product = mm(rows, factor, float32) if widens else mm(rows, factor)
            input_gradient = product.view_as(input)
        weight_gradient = None
        if will_run(weight_node) is not False:
            input_rows = input.flatten(0, -2)
            left, right = (rows, input_rows) if ctx.transposed else (input_rows, rows)
            weight_gradient = product_gradient(weight_node, left.t(), right)
        bias_gradient = rows.sum(0) if bias_edge and is_wanted(ctx, 2) else None
        return input_gradient, weight_gradient, bias_gradient, None, None


def mixed_linear(module: Any, input: Any, transposed: bool, cast: Callable[[Any], Any] = Tensor.bfloat16) -> Any:
    """Return a linear module's output, or None unless autocast would compute it plainly from a trained float32 weight.

    `cast` gives a parameter in bf16.
    """
    if is_dynamo_compiling() or not in_place_gradients.holds or is_within_transform() or not is_grad_enabled():
        return None
    weight = module.weight
    bias = module.bias
    are_plain = type(input) is Tensor and type(weight) is Parameter and (bias is None or type(bias) is Parameter)
    if not (are_plain or is_fake(input)):  # Estimates run on fake tensors.
        return None
    if input.layout is not strided or input.is_nested or input.ndim < 2 or input.dtype not in (float32, bfloat16):
        return None
    if weight.layout is not strided or weight.dtype is not float32 or not weight.requires_grad:
        return None
    device_type = "cuda" if input.is_cuda else input.device.type
    if not is_autocast_enabled(device_type) or get_autocast_dtype(device_type) is not bfloat16:
        return None
    if has_torch_function((input,)) and not all(isinstance(mode, HostSyncCheck) for mode in function_modes()):
        return None
    if bias is not None:
        if bias.dtype is not float32 or bias.ndim != 1:
            return None
        bias = cast(bias).bfloat16()
    casts = input.bfloat16(), cast(weight).bfloat16()
    return _AutocastLinear.apply(input, weight, bias, transposed, casts)  # type: ignore[no-untyped-call]
