"""Builds a rank's layers: on its device, split for tensor parallelism, and with their tied parameters made one."""

from collections.abc import Sequence

from torch import nn

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward_worker.private_torch import own_parameters
from stageward_worker.rank.parallel.tensor import Splits, split_layer
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.workloads.contract import layer_of


def build_layers(context: RankContext, indices: Sequence[int]) -> tuple[dict[int, nn.Module], Splits]:
    """Return the layers of these indices, and how their parameters have been split.

    Tied parameters all start as the first in their list. So the layer that has that one is built too, even if it
    belongs to another rank.
    """
    workload = context.workload
    tied = {name: first for name, first in workload.tied.items() if layer_of(name) in indices}
    needed = {*indices, *map(layer_of, tied.values())}
    to_build = range(max(needed) + 1) if context.findings.builds_in_order else sorted(needed)

    layers: dict[int, nn.Module] = {}
    splits = Splits()
    first_parameters: dict[str, nn.Parameter] = {}
    for index in to_build:
        context.seeds.all_for("layer", index)
        layer = workload.layer(index)
        if index not in needed:
            continue
        splits.update(split_layer(index, layer, workload.tensor_parallel, context.tensor_group))
        layer = layer.to(context.device)
        for first in tied.values():
            if layer_of(first) == index:
                first_parameters[first] = tied_parameter(layer, first)
        if index in indices:
            layers[index] = layer

    for name, first in tied.items():
        layer = layers[layer_of(name)]
        _replace_parameter(layer, tied_parameter(layer, name), first_parameters[first])
    return {index: layers[index] for index in indices}, splits


def tied_parameter(layer: nn.Module, name: str) -> nn.Parameter:
    """Return the layer's parameter that the workload's `tied` calls `name`, which begins with the layer's index."""
    index, _, name_in_layer = name.partition(".")
    parameters = dict(layer.named_parameters(remove_duplicate=False))
    if name_in_layer not in parameters:
        known = [f"{index}.{known}" for known in parameters]
        cure = suggest(name, known) if known else f"Layer {index} has no parameters."
        raise BadInput(f"workload: tied names '{name}', which is no parameter. {cure}")
    return parameters[name_in_layer]


def _replace_parameter(layer: nn.Module, old: nn.Parameter, new: nn.Parameter) -> None:
    for module in layer.modules():
        for name, parameter in own_parameters(module).items():
            if parameter is old:
                setattr(module, name, new)
