"""Follows a whole model's own forward from layer to layer."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from stageward.errors import BadInput
from stageward_worker.private_torch import function_modes, without_function_modes
from stageward_worker.rank.own_forward.calls import intercepting, tensors_in, uses_values
from stageward_worker.tensors.placeholders import users_line
from stageward_worker.workloads.whole.chain import ModelChain
from stageward_worker.workloads.whole.outline import layer_for

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Arguments and keyword arguments."""


def watched_modules(chain: ModelChain) -> dict[str, nn.Module]:
    """Return the modules whose calls a walk has to see: the parts, and the blocks that belong to the outer code."""
    outline = chain.outline
    blocks = [name for name in outline.holders if name not in chain.tensors.originals]
    return {name: chain.model.get_submodule(name) for name in [*outline.parts, *blocks]}


class LayerWalk(TorchFunctionMode):
    """Runs the forward once, and computes all of it. As a function mode, it sees the outer code's calls of torch."""

    def __init__(self, chain: ModelChain, modules: Mapping[str, nn.Module], seed: Callable[[int], object]) -> None:
        """`modules` are the `watched_modules`, and `seed` is called with each layer's index as that layer begins."""
        super().__init__()
        self._chain = chain
        self._outline = chain.outline
        self._modules = modules
        self._parts = set(chain.outline.parts)
        self._seed = seed
        self._layer = 0
        self._is_in_outer_code = True
        tensors = chain.tensors
        self._used_by_outer_code = {}
        """The names of the model's tensors that the outer code may use. A tensor's hash is its identity."""
        for name in self._outline.holders.keys() & tensors.originals.keys():
            self._used_by_outer_code[tensors.current(name)] = name
            self._used_by_outer_code[tensors.placeholders[name]] = name

    def run(self, call: Call) -> Any:
        args, kwargs = call
        with without_function_modes():
            self._begin_layer()
        with intercepting(self._modules, self._on_module), self:
            output = self._chain.model(*args, **kwargs)
        self._go_to(len(self._outline.layers) - 1, output)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_in_outer_code:
            return func(*args, **kwargs)
        if self._used_by_outer_code:
            for tensor in tensors_in((args, kwargs)):
                name = self._used_by_outer_code.get(tensor)
                if name and uses_values(func, args, kwargs):
                    self._reach(name, (args, kwargs))
        return self._call_torch(func, (args, kwargs))

    def _call_torch(self, function: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call
        return function(*args, **kwargs)

    def _call_part(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call
        return forward(*args, **kwargs)

    def _begin_layer(self) -> None:
        self._seed(self._layer)

    def _end_layer(self, in_use: Any) -> None:
        """`in_use` is what the next layer is about to get."""

    def _on_module(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_outer_code:
            return forward(*args, **kwargs)
        if name in self._outline.holders:
            self._reach(name, (args, kwargs))
        result = self._as_part(name, forward, (args, kwargs)) if name in self._parts else forward(*args, **kwargs)
        if self._outline.layers[self._layer].ends_after == name:
            self._go_to(self._layer + 1, result)
        return result

    def _as_part(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        """Call a part with this mode switched off, which would slow it down and keep it from being compiled."""
        can_leave = function_modes()[-1:] == [self]
        self._is_in_outer_code = False
        if can_leave:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            return self._call_part(name, forward, call)
        finally:
            if can_leave:
                self.__enter__()  # type: ignore[no-untyped-call]
            self._is_in_outer_code = True

    def _reach(self, name: str, call: Call) -> None:
        """Go on to the layer that holds a module or a tensor, unless the current one does."""
        layer = layer_for(self._outline.holders[name], self._layer)
        if layer is None:
            raise BadInput(
                f"workload: {users_line()} uses {name} after {self._outline.layers[self._layer].name}, which the "
                "model's forward did not do before training. Move the code that decides this into a module with what "
                "it calls, so that they stay in one layer."
            )
        self._go_to(layer, call)

    def _go_to(self, layer: int, in_use: Any) -> None:
        while self._layer < layer:
            with without_function_modes():
                self._end_layer(in_use)
                self._layer += 1
                self._begin_layer()
