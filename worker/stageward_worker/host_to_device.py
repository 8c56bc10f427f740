"""Copies a tensor to a GPU without making the host wait."""

import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, which torch reuses, because a copy from pageable memory would block the host."""
    if tensor.layout == torch.strided:
        # `pin_memory()` would keep the strides of an expanded tensor, and then fail to copy into it.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)
