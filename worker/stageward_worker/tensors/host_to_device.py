"""Copies a tensor to a GPU without making the host wait."""

import torch


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy in pinned memory, which torch reuses. A copy from pageable memory would block the host."""
    if tensor.layout != torch.strided:
        return tensor
    # `pin_memory()` would keep the strides of an expanded tensor, and then fail to copy into it.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return pinned(tensor).to(device, non_blocking=True)
