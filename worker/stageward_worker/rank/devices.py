"""Chooses a rank's device, and the back end that goes with it."""

import torch

from stageward.errors import BadInput
from stageward_worker.rank.backends.base import Backend
from stageward_worker.rank.backends.cpu import CpuBackend
from stageward_worker.rank.backends.hosts import Hosts


def choose_device(kind: str, slot: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise BadInput("device: torch finds no GPU on this node. Use 'device: cpu', or a CUDA build of torch.")
    device = torch.device("cuda", slot % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def open_backend(hosts: Hosts, device: torch.device, *, lockstep: bool) -> Backend:
    """`lockstep` is for a plan that may not be `safe`: on the CPU it then hangs exactly where it could on a GPU."""
    if device.type == "cpu":
        return CpuBackend(hosts, lockstep=lockstep)
    from stageward_worker.rank.backends.cuda import CudaBackend  # nccl4py needs CUDA's bindings to import.

    return CudaBackend(hosts, device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
