"""Puts the watcher's wrappers in the place of torch's own functions, unseen by pybind and by the compiler."""

from functools import wraps
from typing import Any


def replace(torch: Any, owner: Any, name: str, wrapper: Any) -> None:
    """pybind takes a Python method for an override, unless it is called from a function of that very name."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    hide_from_dynamo(torch, wrapper)
    setattr(owner, name, wraps(getattr(owner, name))(wrapper))


def hide_from_dynamo(torch: Any, function: Any) -> None:
    """Otherwise `torch.compile` would try to compile it, if it is called between two graphs."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
