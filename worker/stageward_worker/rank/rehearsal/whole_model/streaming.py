"""Lets a whole model run, forwards and backwards, with only a few of its weights in memory at a time.

A weight is read when the model asks its module for it, and is an ordinary tensor, which any kernel can take. Where
autograd would keep a weight for the backward, it keeps the name. All else that it keeps goes to the host.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stageward_worker.private_torch import (
    BUFFERS,
    PARAMETERS,
    gradient_hooks,
    outside_of_transforms,
    version_of,
    without_function_modes,
)
from stageward_worker.tensors.fingerprints import Fingerprint, fingerprint
from stageward_worker.workloads.whole.tensors import ModelTensors

_KEPT_BYTES = 64 << 20
"""How much of the weights that were last read stays in memory, with whatever the model has written to them."""
FREEZING = torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__  # type: ignore[attr-defined]


class _WeightView(NamedTuple):
    """A view of a weight that autograd needs for the backward."""

    name: str
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _OnHost(NamedTuple):
    """Any other tensor that it needs."""

    value: torch.Tensor
    device: torch.device


class StreamedModel:
    """One run of the model, from its first values."""

    def __init__(self, model: nn.Module, tensors: ModelTensors) -> None:
        self._model = model
        self._tensors = tensors
        self._anchor = torch.zeros((), requires_grad=True)
        self._weights: WeakValueDictionary[str, torch.Tensor] = WeakValueDictionary()
        self._newest: OrderedDict[str, torch.Tensor] = OrderedDict()
        self._name_by_address: dict[int, str] = {}
        self.names = WeakIdKeyDictionary()
        """The name of each parameter and buffer that is in memory."""
        self.gradients: dict[str, list[Fingerprint]] = {}
        """For each parameter, a fingerprint of each term of its gradient."""
        self._requires_grad: dict[str, bool] = {}
        """For the parameters that the forward has frozen or thawed."""
        self.written_buffers: set[str] = set()
        self.on_new_buffer: Callable[[str, Any], None] = lambda name, value: None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Run the model within this."""
        tensors = self._tensors
        buffers = {name: tensors.first_value(name) for name in tensors.originals if not tensors.is_parameter(name)}
        for name, buffer in buffers.items():
            self.names[buffer] = name
        usual = []
        for path, module in self._model.named_modules():
            prefix = f"{path}." if path else ""
            attributes = vars(module)
            if not isinstance(module, torch.jit.ScriptModule):
                usual.append((attributes, {key: attributes[key] for key in (PARAMETERS, BUFFERS)}))
                attributes[PARAMETERS] = _Parameters(attributes[PARAMETERS], prefix, self._weight)
                attributes[BUFFERS] = _Buffers(attributes[BUFFERS], prefix, self._note_new_buffer)
        for name, buffer in buffers.items():
            tensors.put(name, buffer)
        self.written_buffers.clear()
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack), _Freezing(self._before_freezing):
                yield
            self.written_buffers |= {name for name, buffer in buffers.items() if self._has_changed(name, buffer)}
        finally:
            for attributes, registries in usual:
                attributes.update(registries)
            self._newest.clear()

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return tensor in self.names and self._tensors.is_parameter(self.names[tensor])

    def _has_changed(self, name: str, buffer: torch.Tensor) -> bool:
        """Batch norm changes its statistics without raising their version."""
        if version_of(buffer):
            return True
        is_dense = type(buffer) is torch.Tensor and buffer.layout == torch.strided
        return is_dense and not torch.equal(buffer.nan_to_num(), self._tensors.first_value(name).nan_to_num())

    def _note_new_buffer(self, alias: str, value: Any) -> None:
        name = self._tensors.first_name.get(alias)
        if name and self.names.get(value) != name:
            self.written_buffers.add(name)
            self.on_new_buffer(name, value)

    def _weight(self, alias: str) -> torch.Tensor:
        name = self._tensors.first_name[alias]
        weight = self._weights.get(name)
        with without_function_modes(), outside_of_transforms():
            if weight is None:
                weight = self._weights[name] = self._read(name)
            self._newest[name] = weight
            self._newest.move_to_end(name)
            while len(self._newest) > 1 and sum(kept.nbytes for kept in self._newest.values()) > _KEPT_BYTES:
                self._newest.popitem(last=False)
        return weight

    def _read(self, name: str) -> torch.Tensor:
        original = self._tensors.originals[name]
        weight = self._tensors.first_value(name)
        if self._requires_grad.get(name, original.requires_grad):
            terms = self.gradients.setdefault(name, [])
            with torch.enable_grad():
                weight = _Weight.apply(self._anchor, [weight], terms)  # type: ignore[no-untyped-call]
            for hook in gradient_hooks(original).values():
                weight.register_hook(hook)
        vars(weight).update(vars(original))
        self.names[weight] = name
        self._name_by_address[_address_of(weight)] = name
        return weight

    def _before_freezing(self, weight: torch.Tensor, requires_grad: bool = True) -> None:
        """Only a leaf can be frozen or thawed. So the weight becomes one, which has to report its own gradient."""
        if not self.is_parameter(weight) or weight.requires_grad == requires_grad:
            return
        name = self.names[weight]
        self._requires_grad[name] = requires_grad
        weight.detach_()
        if requires_grad and not gradient_hooks(weight):
            terms = self.gradients.setdefault(name, [])
            weight.requires_grad_()
            for hook in gradient_hooks(self._tensors.originals[name]).values():
                weight.register_hook(hook)
            weight.register_hook(lambda gradient: terms.append(fingerprint(gradient)))

    def _pack(self, tensor: torch.Tensor) -> _WeightView | _OnHost:
        with without_function_modes():
            address = _address_of(tensor)
            name = self._name_by_address.get(address, "")
            weight = self._weights.get(name)
            if address and weight is not None and _address_of(weight) == address and weight.dtype == tensor.dtype:
                return _WeightView(name, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            return _OnHost(tensor.detach().cpu(), tensor.device)

    def _unpack(self, packed: _WeightView | _OnHost) -> torch.Tensor:
        with without_function_modes():
            if isinstance(packed, _OnHost):
                return packed.value.to(packed.device)
            return self._weight(packed.name).detach().as_strided(packed.shape, packed.strides, packed.offset)


def _address_of(tensor: torch.Tensor) -> int:
    """Return where a tensor's storage begins, or 0 if it has none of the usual kind."""
    is_usual = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if is_usual else 0


class _Weight(torch.autograd.Function):
    """Makes a weight that needs a gradient. The graph would keep a leaf alive, and its gradient too."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, value: list[torch.Tensor], terms: list[Fingerprint]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.terms = terms
        return value[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            ctx.terms.append(fingerprint(gradient))
        return None, None, None


class _Freezing(TorchFunctionMode):
    """Tells of each tensor whose `requires_grad` is about to be set."""

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FREEZING:
            self._note(*args, **kwargs)
        return func(*args, **kwargs)


class _Parameters(dict[str, Any]):
    """A module's parameters, each of which is read when it is asked for."""

    def __init__(self, usual: dict[str, Any], prefix: str, weight: Callable[[str], torch.Tensor]) -> None:
        super().__init__(usual)
        self._prefix = prefix
        self._weight = weight
        self._substituted: set[str] = set()
        """The keys that the forward has set, as `functional_call` does."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value if value is None or key in self._substituted else self._weight(self._prefix + key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._substituted.add(key)
        super().__setitem__(key, value)

    def items(self) -> Any:
        return ((key, self[key]) for key in self)

    def values(self) -> Any:
        return (self[key] for key in self)


class _Buffers(dict[str, Any]):
    """A module's buffers, which tell when one is replaced."""

    def __init__(self, usual: dict[str, Any], prefix: str, note: Callable[[str, Any], None]) -> None:
        super().__init__(usual)
        self._prefix = prefix
        self._note = note

    def __setitem__(self, key: str, value: Any) -> None:
        if value is not None:
            self._note(self._prefix + key, value)
        super().__setitem__(key, value)
