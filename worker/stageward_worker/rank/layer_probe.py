"""Runs one layer as a stage of its own, through the code that training uses, to time it or to check it."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from stageward_worker.rank import gradients
from stageward_worker.rank.devices import synchronize
from stageward_worker.rank.messages import Buffer, Parcel
from stageward_worker.rank.parallel.checks import Pass
from stageward_worker.rank.stage import Batch, Setting, Stage

_ENOUGH_S = 0.02
_LARGEST_CACHE_BYTES = 64 << 20


class LayerProbe:
    def __init__(self, index: int, layer: nn.Module, source: Buffer | None, setting: Setting, batch: Batch) -> None:
        self._index, self._layer, self._setting, self._batch = index, layer, setting, batch
        self._stage = Stage({index: layer}, setting)
        self._source = _copy(source) if source else None
        self._pristine = source
        self.output: Buffer | None = None
        self._gradient: Buffer | None = None
        self._memory = 0

    def one_pass(self) -> Pass:
        """With a gradient that is random, but the same on every rank."""
        kept: dict[int, int] = {}

        def count(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout == torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            parcel = self._forward()
        if parcel:
            self._setting.seeds.torch_for("probe")
            noise = tuple(torch.randn_like(tensor) for tensor in parcel.tensors if tensor.requires_grad)
            self.output, self._gradient = (
                packed(parcel, self._setting.device),
                packed(Parcel.of(noise, self._setting.device), self._setting.device),
            )
        input_gradients = self._stage.backward(0, self._gradient, split=False).tensors
        for tensor in (*self._layer.parameters(), *self._layer.buffers()):
            if tensor.layout == torch.strided:
                kept.pop(tensor.untyped_storage().data_ptr(), None)
        self._memory = sum(kept.values())
        outputs = self.output.views if self.output else [self._stage.loss_sum]
        return Pass(outputs, input_gradients, {name: parameter.grad for name, parameter in self._graded().items()})

    def measure(self, *, split: bool) -> dict[str, float]:
        """In seconds and MiB."""
        self.one_pass()
        stage, setting = self._stage, self._setting
        # Ranks that take part in each other's passes have to make the same number of them.
        times = partial(
            typical_times,
            setting.device,
            runs=range(2, 3 if setting.tensor_group.size > 1 else 8),
            before=self._cache_sweep(),
        )
        backward = partial(stage.backward, 0, self._gradient)
        forward, whole = times(self._forward, partial(backward, split=False))
        inputs, weights = whole, 0.0
        if split:
            _, inputs, weights = times(self._forward, partial(backward, split=True), partial(stage.backward_weights, 0))
        return {
            "forward": forward,
            "backward": whole,
            "backward_input": inputs,
            "backward_weight": weights,
            "memory": self._memory / 2**20,
            "update": self._update_time(),
        }

    def _cache_sweep(self) -> Callable[[], object]:
        """In training, the other layers push this one's weights out of the cache between its runs."""
        others = sum(parameter.nbytes for parameter in self._layer.parameters()) * self._setting.workload.num_layers
        return torch.zeros(min(others, _LARGEST_CACHE_BYTES) // 4, device=self._setting.device).neg_

    def _forward(self) -> Parcel | None:
        if self._source and self._pristine:
            self._source.frame.copy_(self._pristine.frame)  # The layer may have changed it in place.
        return self._stage.forward(self._batch, 0, self._source)

    def _graded(self) -> dict[str, Any]:
        return {name: p for name, p in self._layer.named_parameters(prefix=str(self._index)) if p.grad is not None}

    def _update_time(self) -> float:
        copies = {}
        for name, parameter in self._graded().items():
            copies[name] = nn.Parameter(parameter.detach().clone())
            copies[name].grad = parameter.grad
        if not copies:
            return 0.0
        try:
            optimizer = self._setting.workload.optimizer(copies)
        except KeyError:  # It wants parameters of other layers too, which its rank may well have.
            return 0.0
        held: dict[str, Any] = {name: parameter.grad for name, parameter in copies.items()}

        def update() -> None:
            gradients.squared_norms(held)
            gradients.scale(list(held.values()), 1.0)
            optimizer.step()

        update()  # The first step allocates the optimizer's state.
        data = self._setting.job.data_parallel
        return typical_times(self._setting.device, update, runs=range(1, 2))[0] / (
            data.ranks if data.sharding != "none" else 1
        )


def packed(parcel: Parcel, device: torch.device) -> Buffer:
    buffer = Buffer(device, [])
    buffer.pack(parcel)
    return buffer


def _copy(buffer: Buffer) -> Buffer:
    return packed(Parcel(buffer.layout, buffer.views), buffer.frame.device)


def typical_times(
    device: torch.device, *calls: Callable[[], object], runs: range = range(2, 8), before: Callable[[], object] = tuple
) -> list[float]:
    """The time of each call, when they are made in turn: few runs if they are long, more if short."""
    samples: list[list[float]] = []
    while len(samples) < runs.start or (len(samples) < runs.stop - 1 and sum(map(sum, samples)) < _ENOUGH_S):
        samples.append([])
        for call in calls:
            before()
            synchronize(device)
            began = time.perf_counter()
            call()
            synchronize(device)
            samples[-1].append(time.perf_counter() - began)
    return [statistics.median(column) for column in zip(*samples, strict=True)]


@contextmanager
def left_as_found(layer: nn.Module) -> Iterator[None]:
    """A workload may hand out the same module again for training."""
    saved = [
        (module, dict(module._modules), {name: None if b is None else b.clone() for name, b in module._buffers.items()})
        for module in layer.modules()
    ]
    try:
        yield
    finally:
        for module, children, buffers in saved:
            module._modules.update(children)
            module._buffers.update(buffers)
        layer.zero_grad()
