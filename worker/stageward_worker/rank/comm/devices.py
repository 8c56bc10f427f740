"""Chooses a rank's device, and the back end that goes with it."""

import os

import torch

from stageward.errors import BadInput
from stageward.streams import DEFAULT_MAX_CTAS
from stageward_worker.rank.comm.backends.base import Backend, give_up_gpu
from stageward_worker.rank.comm.backends.cpu import CpuBackend
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup, interface_of
from stageward_worker.rank.monitoring.progress import Progress


def choose_device(kind: str, slot: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise BadInput("device: torch finds no GPU on this node. Use 'device: cpu', or a CUDA build of torch.")
    device = torch.device("cuda", slot % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # Autograd's thread for the device costs a hand-over for each backward, and hides a hang from the rank's stack.
    torch.autograd.set_multithreading_enabled(False)
    return device


def configure_nccl(host: str) -> None:
    """Set NCCL's environment variables. This has to come before its first use in the process."""
    if "NCCL_SOCKET_IFNAME" not in os.environ:  # Or NCCL would listen where it likes.
        os.environ["NCCL_SOCKET_IFNAME"] = interface_of(host)
    os.environ["NCCL_COMM_BLOCKING"] = "1"  # With any other value, a call could return before its kernel is queued.


def open_backend(
    device: torch.device,
    hosts: HostGroup,
    progress: Progress,
    cancellation: Cancellation,
    *,
    lockstep: bool,
    max_ctas: int = DEFAULT_MAX_CTAS,
) -> Backend:
    """Open the device's back end for one attempt.

    `lockstep` is for a plan that may not be `safe`: on the CPU it then hangs exactly where it could on a GPU.
    """
    if device.type == "cpu":
        return CpuBackend(hosts, progress, cancellation, lockstep=lockstep)
    from stageward_worker.rank.comm.backends.cuda import CudaBackend

    return CudaBackend(device, hosts, progress, cancellation, max_ctas)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def come_to_rest(device: torch.device) -> None:
    """Wait for the device after an abort, and exit the process if its GPU is no longer usable.

    After an abort, queued kernels compute on garbage. One that fails on it, as on a bad index, ruins the CUDA context.
    """
    try:
        synchronize(device)
    except RuntimeError as error:
        give_up_gpu(f"after the abort its GPU answers '{str(error).splitlines()[0]}'")
