"""A whole model's parameters and buffers, which have values only while some layer holds them."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from stageward.errors import BadInput
from stageward_worker.private_torch import data_of, own_buffers, own_parameters
from stageward_worker.tensors.placeholders import Placeholder
from stageward_worker.workloads.whole.building import lacks_values, parameter_like

Reader = Callable[[list[str], torch.Tensor], torch.Tensor]
"""Returns the first value of a parameter that was built without memory, from its names and that parameter."""


class ModelTensors:
    """Puts a placeholder in the place of each tensor, so that no rank computes with one that it does not train.

    A tensor goes by the first of its names, as in `named_parameters`.
    """

    def __init__(self, model: nn.Module, device: torch.device, read: Reader | None) -> None:
        self._model = model
        self.read = read
        self.device = device
        self.originals: dict[str, torch.Tensor] = {}
        """The tensors as the model was built with them. They stay on the host while no layer holds them."""
        self.aliases: dict[str, list[str]] = {}
        """All names of each tensor."""
        self.first_name: dict[str, str] = {}
        first_by_id: dict[int, str] = {}
        named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
        for name, tensor in named:
            first = first_by_id.setdefault(id(tensor), name)
            self.first_name[name] = first
            self.originals[first] = tensor
            self.aliases.setdefault(first, []).append(name)
        self.placeholders = {name: self._placeholder_for(name, tensor) for name, tensor in self.originals.items()}
        self._holders: Counter[str] = Counter()
        self._in_memory: WeakValueDictionary[str, nn.Parameter] = WeakValueDictionary()
        """The parameters that have been read. A tied one outlives its first layer, and must not become two."""
        for name, placeholder in self.placeholders.items():
            self.put(name, placeholder)

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.originals[name], nn.Parameter)

    def current(self, name: str) -> Any:
        """Return what the model has under this name now."""
        registry, key = self._slot(name)
        return registry[key]

    def put(self, name: str, value: torch.Tensor | None) -> None:
        """Give the model a value under all the names of a tensor."""
        for alias in self.aliases[name]:
            registry, key = self._slot(alias)
            registry[key] = value

    def first_value(self, name: str) -> torch.Tensor:
        """Return a copy of what a tensor starts as, on the device."""
        original = self.originals[name]
        if lacks_values(original) and self.read:
            return self.read(self.aliases[name], original).to(self.device)
        return original.detach().to(self.device, copy=True)

    def hold(self, names: Iterable[str]) -> None:
        """Give these tensors their values, on the host, until they are released as often."""
        for name in names:
            self._holders[name] += 1
            if not isinstance(self.current(name), Placeholder):
                continue
            value = self.originals[name]
            if lacks_values(value) and self.read:
                value = self._read_parameter(name, self.read)
            elif not self.is_parameter(name):
                value = value.clone()
            self.put(name, value)

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._holders[name] -= 1
            if self._holders[name]:
                continue
            original = self.originals[name]
            if isinstance(original, nn.Parameter) and not lacks_values(original):
                original.grad = None
                original.data = data_of(original).cpu()
            self.put(name, self.placeholders[name])

    def _read_parameter(self, name: str, read: Reader) -> nn.Parameter:
        parameter = self._in_memory.get(name)
        if parameter is None:
            original = self.originals[name]
            parameter = parameter_like(original, read(self.aliases[name], original))
            self._in_memory[name] = parameter
        return parameter

    def _slot(self, name: str) -> tuple[dict[str, Any], str]:
        path, _, key = name.rpartition(".")
        module = self._model.get_submodule(path)
        parameters = own_parameters(module)
        return (parameters if key in parameters else own_buffers(module)), key

    def _placeholder_for(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            raise BadInput(f"workload: {name} belongs to a lazy module. Give that its sizes when you build it.")
        is_parameter = isinstance(tensor, nn.Parameter)
        if lacks_values(tensor) and not self.read:
            raise BadInput(f"workload: model() leaves {name} on the meta device. Build the model on the CPU.")
        if lacks_values(tensor) and not is_parameter:
            raise BadInput(
                f"workload: the buffer {name} has no values, as it is made from a parameter or on the meta device. "
                "Make it by itself, or remove 'weights' and load them in model()."
            )
        placeholder = Placeholder(tensor.shape, tensor.dtype, self.device, name)
        return nn.Parameter(placeholder, tensor.requires_grad) if is_parameter else placeholder
