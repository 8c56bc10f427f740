"""Writes any change to the outside state as bytes. Reading them runs code, so they have to come with a signature."""

import io
from contextlib import suppress
from typing import Any

import torch

from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.packing import key_and_value, pack
from stageward_worker.rank.state.objects.saved import Saved, SearchLimits, is_opaque


def as_pickle(change: Change, common: Saved, device: torch.device) -> bytes | None:
    """Return None if it cannot be pickled. The `common` objects, which every rank has, are written as their paths."""
    packed = None
    with suppress(Exception):  # The value's own class may raise anything.
        packed = pack(change, common, (), device)
    if packed is None:
        return None
    path, pickled, tensors = packed
    file = io.BytesIO()
    torch.save((path, pickled, [tensor.to("cpu", copy=True) for tensor in tensors]), file, pickle_protocol=5)
    return file.getvalue()


def from_pickle(data: bytes, common: Saved, device: torch.device) -> tuple[Any, Any] | None:
    """Return the change's key and its new value, or None if this process cannot make them."""
    packed = torch.load(io.BytesIO(data), weights_only=False)
    try:
        return key_and_value(packed, common, device)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None


def has_librarys_object(value: object, common: Saved) -> bool:
    """Whether something that no search looks into, such as a file or a GPU's event, is among the value's own parts."""
    parts = Saved({"value": value}, common.path_by_id, SearchLimits(copied_bytes=-1))
    return any(is_opaque(part) for part in parts.objects() if part not in common.reach)
