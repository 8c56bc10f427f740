"""Undoes the replacement of a buffer in the outer modules that a stage does not hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from stageward_worker.private_torch import own_buffers
from stageward_worker.workloads.whole.chain import ModelChain

_Buffers = dict[str, dict[str, Any]]
"""By the name of their module, and then by their key."""


class OuterBuffers:
    """The buffers of those modules, for one stage."""

    def __init__(self, chain: ModelChain, first_layer: int, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._first_name = chain.tensors.first_name
        names = [name for layer in chain.empty_layers[first_layer:] for name, _ in layer.named_buffers()]
        self._held_from_here_on = {self._first_name.get(name, name) for name in names}
        self._after_tape: _Buffers = {}
        self.lost: list[str] = []
        """Those that the last walk has replaced when no stage that holds them was left to do the same."""

    @contextmanager
    def undoing(self) -> Iterator[None]:
        before = self._now()
        try:
            yield
            self.lost = [name for name in self._replaced() if name not in self._held_from_here_on]
        finally:
            self._after_tape = {}
            for name, buffers in before.items():
                registry = own_buffers(self._modules[name])
                registry.clear()
                registry.update(buffers)

    def end_tape(self) -> None:
        self._after_tape = self._now()

    def _now(self) -> _Buffers:
        return {name: dict(own_buffers(module)) for name, module in self._modules.items() if own_buffers(module)}

    def _replaced(self) -> Iterator[str]:
        for module, before in self._after_tape.items():
            now = own_buffers(self._modules[module])
            for key in before | now:
                if before.get(key) is not now.get(key):
                    name = f"{module}.{key}".removeprefix(".")
                    yield self._first_name.get(name, name)
