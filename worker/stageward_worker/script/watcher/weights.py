"""A cheap fingerprint of a model's weights, which tells whether two attempts have been at the same point."""

import sys
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

_TENSORS = 8
_ELEMENTS = 256


def fingerprint(parameters: Sequence[Any]) -> str:
    """Read some elements of some parameters. If they are on a GPU, this waits for it."""
    tensors = [tensor for tensor in map(local_part, parameters) if tensor.numel() and tensor.is_floating_point()]
    checksum = 0
    for tensor in _spread(tensors, _TENSORS):
        sample = _spread(tensor.reshape(-1), _ELEMENTS)
        checksum = zlib.crc32(array("d", sample.tolist()), checksum)
    return f"{checksum:08x}" if tensors else ""


def local_part(parameter: Any) -> Any:
    """Return what this rank holds of a parameter, which ZeRO-3 or a DTensor may have sharded."""
    tensor = getattr(parameter, "ds_tensor", parameter).detach()
    dtensors = sys.modules.get("torch.distributed.tensor")
    return tensor.to_local() if dtensors and isinstance(tensor, dtensors.DTensor) else tensor


def _spread(items: Any, count: int) -> Any:
    """Return at least `count` of the items if there are that many, from all over the sequence."""
    return items[:: max(1, len(items) // count)]
