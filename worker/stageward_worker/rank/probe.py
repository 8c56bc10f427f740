"""Before a job is planned: check the workload, and measure its layers, one at a time, and the link."""

import statistics
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from stageward.costs import Costs, LayerCost
from stageward.errors import BadInput
from stageward.plan import DEFAULT_STREAM
from stageward_worker.rank import gradients
from stageward_worker.rank.backends.base import Backend
from stageward_worker.rank.devices import synchronize
from stageward_worker.rank.messages import Buffer, Parcel
from stageward_worker.rank.model import tied_parameter
from stageward_worker.rank.stage import Batch, Setting, Stage
from stageward_worker.rank.workloads.contract import layer_of

PROBING_RANKS = 2
"""Two measure the link. They measure the layers at the same time too, and so feel each other as in training."""
_RUNS = range(2, 8)
_ENOUGH_S = 0.02
_LARGEST_SAMPLE_BYTES = 32 << 20


def measure_costs(setting: Setting, backend: Backend, *, split: bool) -> Costs:
    """In seconds and MiB."""
    batch = Batch(step=1, training=True, upload=backend.upload)
    sharing = _SharingCheck(setting)
    layers, overheads, sizes = [], [], []
    source = None
    for index in range(setting.workload.num_layers):
        backend.hosts.cancellation.check()
        setting.seeds.all_for("layer", index)
        layer = setting.workload.probe_layer(index)
        sharing.add(index, layer)
        with _left_as_found(layer.to(setting.device)):
            probe = _LayerProbe(index, layer, source, setting, batch)
            layers.append(probe.measure(split))
        if source := probe.output:
            sizes.append(source.layout.nbytes)
            overheads.append(_op_overhead(index, source, setting, batch))
    if not sharing.trainable:
        raise BadInput("workload: no layer has a parameter that requires a gradient, so there is nothing to train.")
    overhead = min(overheads, default=0.0)
    transfer, commit = _measure_link(backend, int(statistics.median(sizes or [0])), sharing.tied_bytes)
    net = [LayerCost(**{k: max(0, v - overhead) if k in _OP_TIMES else v for k, v in raw.items()}) for raw in layers]
    return Costs(layers=tuple(net), transfer=transfer, commit=commit, op_overhead=overhead)


_OP_TIMES = ("forward", "backward", "backward_input", "backward_weight")


class _LayerProbe:
    """Runs one layer as a stage of its own, through the code that training uses."""

    def __init__(self, index: int, layer: nn.Module, source: Buffer | None, setting: Setting, batch: Batch) -> None:
        self._index, self._layer, self._setting, self._batch = index, layer, setting, batch
        self._stage = Stage({index: layer}, setting)
        self._source = source
        self._pristine = source.frame.clone() if source else None
        self.output: Buffer | None = None
        self._gradient: Buffer | None = None

    def measure(self, split: bool) -> dict[str, float]:
        memory = self._warm_up()
        stage, device = self._stage, self._setting.device
        backward = partial(stage.backward, 0, self._gradient)
        forward, whole = _times(device, self._forward, partial(backward, split=False))
        inputs, weights = whole, 0.0
        if split:
            halves = partial(backward, split=True), partial(stage.backward_weights, 0)
            _, inputs, weights = _times(device, self._forward, *halves)
        return {
            "forward": forward,
            "backward": whole,
            "backward_input": inputs,
            "backward_weight": weights,
            "memory": memory / 2**20,
            "update": self._update_time(),
        }

    def _forward(self) -> Parcel | None:
        if self._source and self._pristine is not None:
            self._source.frame.copy_(self._pristine)  # The layer may have changed it in place.
        return self._stage.forward(self._batch, 0, self._source)

    def _warm_up(self) -> int:
        """One forward and backward. Returns the bytes that the forward keeps for the backward."""
        kept: dict[int, int] = {}

        def count(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout == torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            parcel = self._forward()
        if parcel:
            device = self._setting.device
            self.output = _packed(parcel, device)
            self._gradient = _packed(
                Parcel.of(tuple(torch.ones_like(t) for t in parcel.tensors if t.requires_grad), device),
                device,
            )
        self._stage.backward(0, self._gradient, split=False)
        for tensor in (*self._layer.parameters(), *self._layer.buffers()):
            if tensor.layout == torch.strided:
                kept.pop(tensor.untyped_storage().data_ptr(), None)
        return sum(kept.values())

    def _update_time(self) -> float:
        copies = {}
        for name, parameter in self._layer.named_parameters(prefix=str(self._index)):
            if parameter.grad is not None:
                copies[name] = nn.Parameter(parameter.detach().clone())
                copies[name].grad = parameter.grad
        if not copies:
            return 0.0
        try:
            optimizer = self._setting.workload.optimizer(copies)
        except BadInput:
            raise
        except (
            KeyError,
            ValueError,
        ):  # It wants parameters of other layers too, which its rank may well have.
            return 0.0
        held: dict[str, Any] = {name: parameter.grad for name, parameter in copies.items()}

        def update() -> None:
            gradients.squared_norms(held)
            gradients.scale(list(held.values()), 1.0)
            optimizer.step()

        update()  # The first step allocates the optimizer's state.
        return _times(self._setting.device, update, runs=range(1, 2))[0]


def _packed(parcel: Parcel, device: torch.device) -> Buffer:
    buffer = Buffer(device, [])
    buffer.pack(parcel)
    return buffer


class _PassOn(nn.Module):
    def forward(self, *values: Any) -> tuple[Any, ...]:
        return values


def _op_overhead(index: int, source: Buffer, setting: Setting, batch: Batch) -> float:
    """The mean of a forward and a backward of a stage that computes nothing."""
    plain = replace(setting, job=setting.job.model_copy(update={"recompute": False}))
    stage, target = Stage({index: _PassOn()}, plain), Buffer(setting.device, [])
    tracked = tuple(view for view, slot in zip(source.views, source.layout.slots, strict=True) if slot.requires_grad)
    gradient = _packed(Parcel.of(tracked, setting.device), setting.device)

    def both() -> None:
        parcel = stage.forward(batch, 0, source)
        assert parcel
        target.pack(parcel)
        target.pack(stage.backward(0, gradient, split=False))

    return _times(setting.device, both)[0] / 2


def _times(device: torch.device, *calls: Callable[[], object], runs: range = _RUNS) -> list[float]:
    """The typical time of each call, when they are made in turn: few runs if they are long, more if short."""
    samples: list[list[float]] = []
    while len(samples) < runs.start or (len(samples) < runs.stop - 1 and sum(map(sum, samples)) < _ENOUGH_S):
        samples.append([])
        for call in calls:
            began = time.perf_counter()
            call()
            synchronize(device)
            samples[-1].append(time.perf_counter() - began)
    return [statistics.median_low(column) for column in zip(*samples, strict=True)]


def _measure_link(backend: Backend, message_bytes: int, tied_bytes: int) -> tuple[float, float]:
    """The time of a transfer, and that of summing tied gradients and agreeing."""
    hosts, device = backend.hosts, backend.device
    if hosts.size == 1:
        return 0.0, 0.0
    # Both ranks have to use the same sizes, even if a workload's shapes are random.
    message_bytes, tied_bytes = hosts.gather("the probe", torch.tensor([message_bytes, tied_bytes]))[0].tolist()
    wires = [backend.wire(f"the link from rank {a} to rank {b}", a, b) for a, b in ((0, 1), (1, 0))]
    group = backend.group("ranks 0 and 1", (0, 1))
    message = torch.zeros(max(1, message_bytes), dtype=torch.uint8, device=device)
    sample = torch.zeros(max(1, min(tied_bytes, _LARGEST_SAMPLE_BYTES) // 4), device=device)

    def there_and_back() -> None:
        for sender, wire in enumerate(wires):
            (wire.send if hosts.rank == sender else wire.receive)(message)

    def run(work: Callable[[], None]) -> None:
        with hosts.progress.meet("all", "measuring the link", size=message.nbytes + sample.nbytes):
            backend.launch(DEFAULT_STREAM, work)
            backend.drain()

    calls = partial(run, there_and_back), partial(run, partial(group.all_reduce, sample))
    round_trip, summing = _times(device, *calls, runs=range(3, 4))
    return round_trip / 2, summing * max(1, tied_bytes / sample.nbytes)


@contextmanager
def _left_as_found(layer: nn.Module) -> Iterator[None]:
    """A workload may hand out the same module again for training."""
    saved = [(m, {k: None if b is None else b.clone() for k, b in m._buffers.items()}) for m in layer.modules()]
    try:
        yield
    finally:
        for module, buffers in saved:
            module._buffers.update(buffers)
        layer.zero_grad()


class _SharingCheck:
    """A parameter that two layers share would silently become two across a cut, unless `tied` says so."""

    def __init__(self, setting: Setting) -> None:
        self._tied = setting.workload.tied
        self._seen: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}
        self._forms: dict[str, tuple[str, object]] = {}
        self.trainable = False
        self.tied_bytes = 0

    def add(self, index: int, layer: nn.Module) -> None:
        for name, parameter in layer.named_parameters(prefix=str(index)):
            self.trainable |= parameter.requires_grad
            reference, earlier = self._seen.get(id(parameter), (None, ""))
            if (
                reference
                and reference() is parameter
                and self._tied.get(name, name) != self._tied.get(earlier, earlier)
            ):
                raise BadInput(
                    f"workload: {earlier} and {name} are one parameter, but 'tied' does not say so. "
                    f'Add ["{earlier}", "{name}"] to it.'
                )
            self._seen[id(parameter)] = weakref.ref(parameter), name
        for name, first in self._tied.items():
            if layer_of(name) == index:
                parameter = tied_parameter(layer, name)
                form = (list(parameter.shape), parameter.dtype)
                other, expected = self._forms.setdefault(first, (name, form))
                if form != expected:
                    raise BadInput(f"workload: {other} and {name} are tied, but differ: {expected} and {form}.")
                self.tied_bytes += parameter.nbytes * (name == first and parameter.requires_grad)
