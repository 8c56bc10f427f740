"""The state that a layer keeps in plain Python objects."""

from collections.abc import Iterable

import torch
from torch import nn

from stageward_worker.private_torch import own_buffers
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.outside import Outside, outside_objects, roots_of
from stageward_worker.rank.state.objects.saved import Saved, SearchLimits, ids_of
from stageward_worker.rank.state.objects.trackers import MayLose, Tracker

_LAYER = "layer"
"""The root of a tracked layer's paths. Checkpoints hold it."""

# How much of a layer's plain tensors is copied for each step, if it was seen to change its attributes and if not.
_STATEFUL = SearchLimits(copied_bytes=256 << 20)
_STATELESS = SearchLimits(copied_bytes=64 << 10)


def save_layer(index: int, layer: nn.Module, skip: Iterable[object]) -> Saved:
    """Save what a layer refers to, its buffers included, without looking into the objects to `skip`."""
    return Saved({str(index): layer}, ids_of(skip), _STATEFUL)


def save_model(model: object, skip: Iterable[object], *, copies_tensors: bool) -> Saved:
    """Save what a whole model, a part or its arguments refer to, without looking into the objects to `skip`."""
    return Saved({"model": model}, ids_of(skip), _STATEFUL if copies_tensors else SearchLimits(copied_bytes=-1))


def save_shared_with_model(model: object, source: object) -> Saved:
    """Save the outside objects that a model refers to as well, under their outside names, and copy no tensor."""
    of_model = save_model(model, [source], copies_tensors=False)
    outside = outside_objects(source)
    roots: dict[str, object] = {}
    for value in filter(of_model.looks_into, outside.objects()):
        roots.setdefault(outside.name_of(value), value)  # A module's registries go by its own name.
    return Saved(roots, {id(source)}, SearchLimits(copied_bytes=-1))


def track_layer(
    layer: nn.Module,
    source: object,
    outside: Iterable[Outside],
    device: torch.device,
    *,
    is_stateful: bool,
    may_lose: MayLose = lambda attribute: False,
) -> Tracker:
    """Track a layer's state and these pieces of outside state. Parameters and buffers are saved elsewhere.

    `source` is the user's workload object, and `is_stateful` says whether the layer was seen to change any such state.
    """
    skipped = [source, *layer.parameters(), *layer.buffers(), *map(own_buffers, layer.modules())]
    roots = {_LAYER: layer} | roots_of(outside, source)
    limits = _STATEFUL if is_stateful else _STATELESS
    return Tracker(roots, ids_of(skipped), limits, device, may_lose)


def name_in_layer(change: Change, index: int) -> str:
    """Name a change that the tracker of this layer has found. It starts with the index, as a parameter's name does."""
    root, *steps = change.path
    if root != _LAYER:
        return str(change)
    return str(change._replace(path=(str(index), *steps)))
