"""Writes a change to the outside state as text, for another rank to make too.

A letter has no signature, and what it sets lasts. So it holds only plain data, or an object that both ranks have.
"""

import base64
import io
import pickle
from typing import Any

import torch

from stageward_worker.private_torch import tree_leaves, tree_map_only
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.contents import ABSENT
from stageward_worker.rank.state.objects.paths import Path
from stageward_worker.rank.state.objects.untracked import UntrackedState


def as_letter(change: Change, state: UntrackedState, most_bytes: int) -> str | None:
    """Return None if the new value is too large, or is not plain data."""
    leaves = tree_leaves(change.new)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if sum(tensor.numel() * tensor.itemsize for tensor in tensors) > most_bytes:
        return None
    path_of_value = None if change.new is change.owner else state.path_of(change.new)
    values = [] if path_of_value or change.new is ABSENT else [change.new]
    if values and any(isinstance(leaf, torch.nn.Module) for leaf in leaves):  # It may be too large even to try.
        return None
    file = io.BytesIO()
    try:
        # A view would take all of its storage along.
        torch.save((change.key, path_of_value, tree_map_only(torch.Tensor, _own_copy, values)), file)
        if file.tell() > most_bytes:
            return None
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, ValueError, AttributeError, RuntimeError):
        return None
    return base64.b64encode(file.getvalue()).decode()


def from_letter(letter: str, path: Path, state: UntrackedState, device: torch.device) -> Change | None:
    """Return the change to this rank's object at that path, or None if it lacks the object that is the new value."""

    def to_own_device(storage: Any, senders_device: str) -> Any:
        return storage if senders_device == "cpu" else storage.to(device=device)

    key, path_of_value, values = torch.load(io.BytesIO(base64.b64decode(letter)), to_own_device, weights_only=True)
    value = values[0] if values else ABSENT
    if path_of_value:
        value = state.object_at(path_of_value)
        if value is ABSENT:
            return None
    return Change(path, state.object_at(path), key, ABSENT, value)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()
