"""Tensors that stand for values which another rank has, and the line of the user's code that is running."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any, Self

import torch

from stageward.errors import BadInput
from stageward_worker.private_torch import tensor_without_memory, tree_leaves

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_ALIASES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


class Placeholder(torch.Tensor):
    """Has a shape, a dtype and a device, and raises as soon as anything needs its values."""

    description: str
    """What it stands for, as a message would name it."""

    def __new__(cls, shape: Any, dtype: torch.dtype, device: torch.device, description: str) -> Self:
        placeholder: Self = tensor_without_memory(cls, shape, dtype, device)
        placeholder.description = description
        return placeholder

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.description}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        absent = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if func in _ALIASES or (func is torch.ops.aten.view.default and tuple(args[1]) == absent.shape):
            return cls(absent.shape, absent.dtype, absent.device, absent.description)
        raise BadInput(
            f"workload: {users_line()} uses {absent.description}, which this stage does not have. Before training, it "
            "was not used there. Move that code into a module of the model with what it uses, so that both stay in one "
            "layer."
        )


def users_frame() -> FrameType:
    """Return the innermost frame of this thread that belongs neither to torch nor to Stageward."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
