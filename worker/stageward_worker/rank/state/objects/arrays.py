"""Copies and compares arrays, which here means both torch's tensors and NumPy's arrays."""

import math
from typing import Any

import numpy
import torch

from stageward_worker.private_torch import version_of
from stageward_worker.tensors.placeholders import Placeholder

ARRAYS = (torch.Tensor, numpy.ndarray)


def copy_of(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()


def copy_on_host(array: Any) -> Any:
    return array.detach().to("cpu", copy=True) if isinstance(array, torch.Tensor) else array.copy()


def are_equal(array: Any, copy: Any) -> bool:
    """Whether an array still equals its copy. A NaN equals a NaN."""
    if isinstance(array, numpy.ndarray):
        return bool(array.tobytes() == copy.tobytes())
    if (array.shape, array.dtype, array.device) != (copy.shape, copy.dtype, copy.device):
        return False
    if torch.equal(array, copy):
        return True
    both_nan = array.isnan() & copy.isnan()
    return bool(((array == copy) | both_nan).all())


def bytes_to_copy(array: Any) -> float:
    """Return the size of a copy. It is infinite for an array that cannot change, or cannot be copied back into."""
    if isinstance(array, numpy.ndarray):
        is_writable_memory = array.flags.writeable and not isinstance(array, numpy.memmap)
        return array.nbytes if is_writable_memory else math.inf
    is_special = array.is_meta or array.is_nested or array.is_quantized or array.layout != torch.strided
    if is_special or isinstance(array, Placeholder) or array.grad_fn or array.is_inference():
        return math.inf
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(array.stride(), array.shape, strict=True))
    return math.inf if is_expanded else int(array.nbytes)


def array_version(array: Any) -> int:
    """Return torch's count of in-place changes, or 0 for an array that has none."""
    if isinstance(array, torch.Tensor) and not array.is_inference():
        return version_of(array)
    return 0
