"""Recognises the forwards of torch's own modules, and gives a single module a faster one.

The new forward is set on the instance, so the module keeps its class, and a copy of the module uses its own weights.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

LINEAR = "torch.nn.modules.linear.Linear.forward"
GPT2_LINEAR = "transformers.pytorch_utils.Conv1D.forward"
EMBEDDING = "torch.nn.modules.sparse.Embedding.forward"


class FastForward(partial[Any]):
    """A forward that a speed-up has set on a module, as opposed to one that the workload has set."""


def replace_forward(module: nn.Module, forward: Callable[..., Any], *arguments: object) -> None:
    """From now on, call `forward` with the module, the `arguments` and then the module's inputs."""
    module.forward = FastForward(forward, module, *arguments)


def has_users_forward(module: nn.Module) -> bool:
    """Whether the workload has set a forward on this one module."""
    return "forward" in vars(module) and not isinstance(module.forward, FastForward)


def forward_origin(kind: type) -> str | None:
    """Return the full name under which the code of the class's forward was defined.

    A forward that is overridden or patched has another origin, even if it has copied the original's name.
    """
    forward = inspect.getattr_static(kind, "forward", None)
    if not isinstance(forward, FunctionType):
        return None
    return f"{forward.__globals__.get('__name__')}.{forward.__code__.co_qualname}"
