"""Notes which parameters some code uses."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stageward_worker.private_torch import tree_leaves


class UsedParameters(TorchFunctionMode):
    """Notes each parameter whose values are used. Reading its shape, its dtype or its device does not count."""

    def __init__(self) -> None:
        super().__init__()
        self.by_id: dict[int, nn.Parameter] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():  # The compiler traces this method too, and could not follow the rest of it.
            return result
        returns_values = torch.is_tensor(result) or isinstance(result, float) or type(result) is tuple
        if returns_values or "_foreach_" in str(func):
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, nn.Parameter):
                    self.by_id[id(argument)] = argument
        return result
