"""Finds the rank and the layer in which a step's first value that is not finite arose, from the step's checksums."""

import cmath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stageward.topology import Topology
from stageward.wording import describe_layer
from stageward_worker.rank.pipeline.checksums import Checksum, Site, Work
from stageward_worker.workloads.contract import layer_of


class Origin(NamedTuple):
    """The rank to blame, and the sentence that says why."""

    rank: int
    cause: str
    layer: int | None = None
    microbatch: int | None = None


class _NonFinite(NamedTuple):
    """What a layer's forward or backward has given, which is not finite. Sorts by layer, so `min` gives the first."""

    layer: int
    microbatch: int
    is_nan: bool
    rank: int


class RankEvidence(NamedTuple):
    """What one rank knows of a step that is not finite."""

    layers: list[int]
    """The layers that the rank holds."""
    outputs: list[_NonFinite]
    output_gradients: list[_NonFinite]
    parameter_gradients: list[str]
    """The parameters whose gradients are not finite, after the replicas have summed them."""
    before_sum: list[str]
    """The parameters whose gradients may not have been finite on this rank before that sum."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "RankEvidence":
        layers, outputs, output_gradients, parameter_gradients, before_sum = fields
        outputs = [_NonFinite(*output) for output in outputs]
        output_gradients = [_NonFinite(*gradient) for gradient in output_gradients]
        return cls(layers, outputs, output_gradients, parameter_gradients, before_sum)


def non_finite_in(checksums: Mapping[Site, Checksum], work: Work, rank: int) -> list[_NonFinite]:
    return [
        _NonFinite(site.layer, site.microbatch or 0, cmath.isnan(checksum.total), rank)
        for site, checksum in checksums.items()
        if site.work is work and not cmath.isfinite(checksum.total)
    ]


def find_origin(ranks: Sequence[RankEvidence], topology: Topology, step: int, names: Sequence[str] = ()) -> Origin:
    """Say where a step's first value that is not finite arose, from what all ranks know. `names` are the layers'."""
    loss_layer = max(max(rank.layers) for rank in ranks) + 1
    outputs = [output for rank in ranks for output in rank.outputs]
    in_forward = _origin_in_forward(outputs, step, loss_layer, names)
    return in_forward or _origin_in_backward(ranks, topology, step, loss_layer, names)


def _origin_in_forward(outputs: list[_NonFinite], step: int, loss_layer: int, names: Sequence[str]) -> Origin | None:
    """Go back from the first NaN over the layers with infinities. Other infinities may be meant, like a mask's."""
    losses = [output for output in outputs if output.layer == loss_layer]
    if not losses:
        return None
    microbatch = min(losses).microbatch
    outputs = [output for output in outputs if output.microbatch == microbatch]
    by_layer = {output.layer: output for output in reversed(outputs)}
    layer = min((output.layer for output in outputs if output.is_nan), default=loss_layer)
    while layer - 1 in by_layer:
        layer -= 1
    if layer == loss_layer:
        place = "loss() itself"
    elif layer == 0:
        place = f"the output of {describe_layer(0, names)}, or in its data"
    else:
        place = f"the output of {describe_layer(layer, names)}"
    cause = f"The loss of step {step} is not finite. It first arose in {place}, for micro-batch {microbatch}."
    return Origin(by_layer[layer].rank, cause, None if layer == loss_layer else layer, microbatch)


def _origin_in_backward(
    ranks: Sequence[RankEvidence], topology: Topology, step: int, loss_layer: int, names: Sequence[str]
) -> Origin:
    """A backward passes the damage from later layers to earlier ones, so the last layer affected has made it."""
    parameters = [
        (layer_of(name), name, rank) for rank, evidence in enumerate(ranks) for name in evidence.parameter_gradients
    ]
    layer, name, rank = max(parameters, default=(-1, "", 0))
    for replica in topology.data_group(rank):
        if name in ranks[replica].before_sum:
            rank = replica
            break

    last = max((gradient for evidence in ranks for gradient in evidence.output_gradients), default=None)
    if last and last.layer >= layer:
        if last.layer > layer:
            name = ""
        layer = last.layer
        same_replica = [other for other in range(len(ranks)) if topology.data(other) == topology.data(last.rank)]
        rank = next(other for other in same_replica if min(layer, loss_layer - 1) in ranks[other].layers)

    if layer < 0:
        return Origin(len(ranks) - 1, f"The loss, its count or the gradients' norm is not finite in step {step}.")
    place = "the loss" if layer >= loss_layer else describe_layer(layer, names)
    gradient = f"The gradient of {name}" if name else "A gradient"
    cause = f"{gradient} is not finite in step {step}. It first arose in the backward of {place}."
    return Origin(rank, cause, layer if layer < loss_layer else None)
