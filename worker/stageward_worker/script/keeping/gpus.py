"""The GPUs that this rank trains on. Touching any other would open a context there, and take another rank's memory."""

import torch


def in_use() -> list[int]:
    """Return those on which the process has memory. The current device need not be among them."""
    if not torch.cuda.is_initialized():
        return []
    return [device for device in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(device)]


def finish_queued_work() -> None:
    for device in in_use():
        torch.cuda.current_stream(device).synchronize()
