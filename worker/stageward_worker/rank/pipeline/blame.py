"""Tells an exception of Stageward's own code from one of the workload's, or of the machine's.

The traceback is read from the place that raised, outwards. The first frame that belongs to one of the two sides
decides. Other libraries belong to neither, and work for whoever has called them.
"""

import traceback
from types import FrameType

import torch

from stageward.errors import BadInput
from stageward_worker.rank.monitoring.shortages import shortage_of
from stageward_worker.rank.state.objects import is_user_module

_NEVER_INTERNAL = (BadInput, OSError, MemoryError, FloatingPointError, torch.OutOfMemoryError, torch.AcceleratorError)
_MACHINE_FAULTS = ("can't allocate memory", "std::bad_alloc", "CUDA error")
"""Torch raises these as a plain `RuntimeError`. A kernel's failure shows wherever the host next waits for the GPU."""

_STAGEWARD = ("stageward", "stageward_proto", "stageward_worker")
_RUN_THE_WORKLOAD = (
    "torch.nn",
    "torch.autograd",
    "torch.optim",
    "stageward_worker.workloads.contract",
    "stageward_worker.workloads.dataset",
    "stageward_worker.workloads.loading",
)
"""The modules through which the workload's layers, backwards, optimizers and members are called."""
_PASS_CALLS_ON = (
    "stageward_worker.private_torch",
    "stageward_worker.rank.monitoring.host_syncs",
    "stageward_worker.rank.own_forward",
    "stageward_worker.rank.parallel.tensor",
    "stageward_worker.rank.rehearsal.whole_model.recording",
    "stageward_worker.rank.speed.casts",
    "stageward_worker.rank.speed.in_place_gradients",
    "stageward_worker.rank.speed.mixed_linear",
    "stageward_worker.rank.profiling.meter",
    "stageward_worker.rank.rehearsal.used_parameters",
    "stageward_worker.workloads",
)
"""The modules between the workload and torch's operators, which raise `_OPERATOR_ERRORS` for bad arguments."""
_OPERATOR_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)


def is_internal(error: BaseException) -> bool:
    """Whether the exception is a fault of Stageward's own code. One that is raised from another is judged by both."""
    if isinstance(error, _NEVER_INTERNAL) or any(text in str(error) for text in _MACHINE_FAULTS):
        return False
    if error.__cause__ and error.__cause__.__traceback__ and not is_internal(error.__cause__):
        return False
    modules = [_module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    for depth, module in reversed(list(enumerate(modules))):
        if _is_workload_code(module):
            return False
        if not _is_within(module, _STAGEWARD):
            continue
        is_passed_on = _is_within(module, _PASS_CALLS_ON) and any(map(_is_workload_code, modules[:depth]))
        if not (is_passed_on and isinstance(error, _OPERATOR_ERRORS)):
            return True
    return False


def raise_if_internal(error: Exception) -> None:
    """Raise Stageward's own fault or a lack of memory again, so that a check does not blame the workload for it."""
    if is_internal(error) or shortage_of(error):
        raise error


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_workload_code(module: str) -> bool:
    return is_user_module(module) or _is_within(module, _RUN_THE_WORKLOAD)


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)
