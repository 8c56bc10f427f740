"""A back end for `torch.compile`: it puts taps on the uses of large weights, and then calls torch's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from stageward_worker.private_torch import (
    add_graph_input,
    compile_with_inductor,
    compilers_fake_mode,
    copy_of_captured,
    is_fake,
)
from stageward_worker.rank.speed.in_place_gradients import modules
from stageward_worker.rank.speed.in_place_gradients.taps import (
    WeightLayout,
    WeightTaps,
    WeightUse,
    tapped,
    without_gradient,
)

_FUNCTIONS: dict[Any, tuple[int, WeightLayout]] = {
    functional.linear: (1, WeightLayout.OUTPUTS),
    torch.addmm: (2, WeightLayout.INPUTS),
    functional.embedding: (1, WeightLayout.INDICES),
}
"""Each with the position of the weight among its arguments, which follows the input, and with the weight's layout."""


def compile_with_taps(captured: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    """Compile a graph that `torch.compile` has captured. The result takes the same inputs."""
    graph = copy_of_captured(captured)
    inputs = graph.graph.find_nodes(op="placeholder")
    large_weights = [node for node, example in zip(inputs, examples, strict=True) if _is_large_weight(example)]
    uses: list[tuple[int, WeightUse]] = []
    for weight in large_weights:
        for call in list(weight.users):
            use = _use_of(weight, call)
            if use:
                _put_taps_on(call)
                uses.append((inputs.index(weight), use))
    if not (uses and torch.is_grad_enabled()):  # A graph may enable gradients itself, but the taps are made before it.
        return compile_with_inductor(captured, examples)
    graph.recompile()
    with compilers_fake_mode():
        example_taps = [tap.requires_grad_() for _, use in uses for tap in use.new_taps()]
    compiled = compile_with_inductor(graph, [*examples, *example_taps])

    def run(*values: Any) -> Any:
        taps = [tap for position, use in uses for tap in WeightTaps.apply(values[position], use)]  # type: ignore[no-untyped-call]
        return compiled(*values, *taps)

    return run


def _is_large_weight(value: Any) -> bool:
    if type(value) is not nn.Parameter or value.layout != torch.strided or not value.is_floating_point():
        return False
    return value.requires_grad and value.ndim == 2 and value.numel() >= modules.SMALLEST_WEIGHT


def _use_of(weight: fx.Node, call: fx.Node) -> WeightUse | None:
    """Describe the call, if it is an ordinary product with the weight or lookup in it, and gives it a gradient."""
    if call.target not in _FUNCTIONS or call.kwargs.keys() - {"bias"}:
        return None
    position, layout = _FUNCTIONS[call.target]
    if call.args[position : position + 1] != (weight,):
        return None
    input: Any = call.args[position - 1]
    output = call.meta["example_value"]
    if not (_is_plain(input.meta.get("example_value")) and _is_plain(output) and output.requires_grad):
        return None
    use = WeightUse(layout, weight.meta["example_value"].shape, output.numel(), output.dtype, output.device)
    return _with_options(use, *call.args[2:]) if layout is WeightLayout.INDICES else use


def _is_plain(example: Any) -> bool:
    """Whether it stands for a dense tensor of torch's own class, whose size does not depend on the data."""
    return is_fake(example) and example.layout == torch.strided and isinstance(example.numel(), int)


def _with_options(
    use: WeightUse,
    padding_index: Any = None,
    max_norm: Any = None,
    _norm_type: Any = None,
    scale_by_frequency: Any = False,
    sparse: Any = False,
) -> WeightUse | None:
    """Add the further arguments of `functional.embedding` to its use. Return None if it has unusual ones."""
    if max_norm is not None or scale_by_frequency or sparse:
        return None
    return use if padding_index is None else use._replace(padding_index=padding_index % use.weight_shape[0])


def _put_taps_on(call: fx.Node) -> None:
    graph = call.graph
    position, _ = _FUNCTIONS[call.target]
    input, weight = call.args[position - 1 : position + 1]
    taps = [add_graph_input(graph, f"{call.name}_{name}_tap") for name in ("input", "gradient")]
    with graph.inserting_before(call):
        call.update_arg(position, graph.call_function(without_gradient, (weight, input)))
    with graph.inserting_after(call):
        output = graph.call_function(tapped, (call, input, *taps))
    output.meta["example_value"] = call.meta["example_value"]
    call.replace_all_uses_with(output, lambda user: user is not output)
