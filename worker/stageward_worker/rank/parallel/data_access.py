"""Notices when a parameter's `.data` is used, which is how layers change weights without raising their version.

Two shortcuts hold only while weights stay as they are within a step: sharing their casts, and running a step again.
Importing this module puts a property on `nn.Parameter` that does what torch's does, and adds to `touched`.
"""

import inspect
from typing import Any

import torch
from torch import nn

touched: set[int] = set()
"""The ids of the parameters whose `.data` has been read or set since this was last cleared."""

_TORCHS: Any = inspect.getattr_static(torch.Tensor, "data")


def data_of(parameter: nn.Parameter) -> torch.Tensor:
    """Return `parameter.data` without adding the parameter to `touched`. This is for Stageward's own use."""
    return _TORCHS.__get__(parameter)  # type: ignore[no-any-return]


def _get(parameter: nn.Parameter) -> torch.Tensor:
    touched.add(id(parameter))
    return data_of(parameter)


def _set(parameter: nn.Parameter, value: torch.Tensor) -> None:
    touched.add(id(parameter))
    _TORCHS.__set__(parameter, value)


nn.Parameter.data = property(_get, _set)  # type: ignore[assignment]
