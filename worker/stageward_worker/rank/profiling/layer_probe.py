"""Runs one layer as a stage of its own, through the code that training uses, to time it or to check it."""

import statistics
import time
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.private_torch import data_of, own_buffers, own_children, own_parameters, tree_leaves
from stageward_worker.rank.comm.messages import Buffer, Message
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model import gradients
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.link_probe import meet
from stageward_worker.rank.profiling.meter import Meter
from stageward_worker.rank.profiling.timing import RUNS, Timings, are_alike, timed_runs, typical_times
from stageward_worker.rank.speed.layers import shares_casts, with_shared_casts
from stageward_worker.rank.speed.model import FastStage
from stageward_worker.rank.state.objects import Saved, SavedHooks, save_layer
from stageward_worker.workloads.whole.chain import ModelLayer

_LARGEST_CACHE_BYTES = 64 << 20

KnownTimings = dict[tuple[Hashable, ...], Timings]
"""The timings of earlier layers, by the ops of torch that their forward and backward consist of."""


class Pass(NamedTuple):
    """The outputs and the gradients from one forward and one backward through a layer."""

    outputs: list[torch.Tensor]
    input_gradients: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]


class _Metered(NamedTuple):
    """The bytes that a forward keeps, the most that it and its backward take at once, and the ops of both."""

    activation_bytes: int
    peak_bytes: int
    ops: tuple[Hashable, ...]


class LayerProbe:
    """Runs one layer on the previous layer's output, `source`. After a pass, `output` is the next layer's source."""

    def __init__(self, index: int, layer: nn.Module, source: Buffer | None, context: RankContext, batch: Batch) -> None:
        self._index = index
        self._layer = layer
        self._context = context
        self._batch = batch
        self._stage = FastStage({index: layer}, context)
        self._source = copied(source) if source else None
        self._original_source = source
        self.output: Buffer | None = None
        self._gradient: Buffer | None = None
        self._reading_times_s: list[float] = []
        """What a whole model's forwards took to reach this layer. A stage pays that once, and not for each layer."""
        self.timings: Timings = []
        """For each of the layer's ops, all the times that `measure` has taken."""

    def one_pass(self) -> Pass:
        """Run a forward and a backward. The output's gradient is random, but the same on every rank."""
        device = self._context.device
        message = self._forward()
        if message:
            self._context.seeds.torch_for("probe")
            noise = tuple(torch.randn_like(tensor) for tensor in message.tensors if tensor.requires_grad)
            self.output = packed(message, device)
            self._gradient = packed(Message.of(noise, device), device)
        input_gradients = self._stage.backward(0, self._gradient, split=False).tensors
        outputs = self.output.views if self.output else [self._stage.loss_sum]
        named = self._layer.named_parameters(str(self._index))
        parameter_gradients = {name: parameter.grad for name, parameter in named if parameter.grad is not None}
        return Pass(outputs, input_gradients, parameter_gradients)

    def measure(self, known: KnownTimings, *, split: bool) -> dict[str, float]:
        """Return the layer's costs in seconds and MiB, leaving out the update and the state of its tied parameters.

        The times of its ops go into `timings` instead, and are added to the `known` ones.
        """
        self.one_pass()
        activation_bytes, peak_bytes, ops = self._memory()
        with self._as_within_a_step():
            self.timings = self._time_ops(known.get(ops), split=split)
        known[ops] = self.timings
        untied = self.parameter_costs(self._parameters().keys() - self._context.workload.tied.keys())
        buffer_bytes = sum(buffer.nbytes for buffer in self._layer.buffers() if buffer.layout == torch.strided)
        return {
            "memory": activation_bytes / 2**20,
            "transient": (peak_bytes - activation_bytes) / 2**20,
            "update": untied["update"],
            "state": untied["state"] + buffer_bytes / 2**20,
            "optimizer": untied["optimizer"],
            **self._costs_of_recomputation(activation_bytes),
        }

    def trained_bytes(self) -> int:
        """Return the size of the layer's gradients, without the tied ones."""
        tied = self._context.workload.tied
        untied = [parameter for name, parameter in self._parameters().items() if name not in tied]
        return sum(parameter.nbytes for parameter in untied if parameter.requires_grad)

    def parameter_costs(self, names: Container[str]) -> dict[str, float]:
        """Return the seconds of these parameters' update, and their MiB with gradients and optimizer state.

        A pass has to come first, to give them gradients.
        """
        job = self._context.job
        parameters = {name: parameter for name, parameter in self._parameters().items() if name in names}
        with_gradient = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
        update_s, optimizer_bytes = _try_update(with_gradient, self._context)
        shards = job.data_parallel.ranks if job.data_parallel.sharding != "none" else 1

        state_bytes = sum(parameter.nbytes for parameter in parameters.values())
        state_bytes += sum(parameter.nbytes for parameter in with_gradient.values())
        if job.data_parallel.ranks > 1:  # The flat buckets hold one more copy.
            state_bytes += sum(parameter.nbytes for parameter in parameters.values() if parameter.requires_grad)
        if job.precision == "bf16" and job.recompute:
            # A step keeps its casts of the weights. Without recomputation, they count in each forward's memory.
            state_bytes += _cast_bytes(parameters.values())
        optimizer_mib = optimizer_bytes / shards / 2**20
        return {"update": update_s / shards, "state": state_bytes / 2**20 + optimizer_mib, "optimizer": optimizer_mib}

    def _costs_of_recomputation(self, activation_bytes: int) -> dict[str, float]:
        """Return what the layer would hold if a plan recomputed it, unless it may not be, or is already."""
        context = self._context
        would_be = replace(context, recomputed_layers=frozenset({self._index})).recomputes(self._index)
        if context.recomputes(self._index) or not (would_be and self.output):
            return {}
        held_bytes = self.output.layout.nbytes
        if context.job.precision == "bf16":
            held_bytes += _cast_bytes(self._layer.parameters())
        return {"recomputed_memory": min(held_bytes, activation_bytes) / 2**20}

    @contextmanager
    def _as_within_a_step(self) -> Iterator[None]:
        """Make the casts of the weights beforehand, if a step makes them only for its first micro-batch."""
        if not shares_casts(self._layer, self._context):
            yield
            return
        with with_shared_casts(self._layer, self._context):
            self.one_pass()
            yield

    def _time_ops(self, of_same_ops: Timings | None, *, split: bool) -> Timings:
        """Time the layer. If an earlier one ran the same ops, one run that takes as long is added to that one's.

        The run is needed, as a layer may also spend time outside of torch's ops.
        """
        time_runs = partial(self._time_runs, before=self._preparation(), split=split)
        if self._context.tensor_group.size > 1:  # Ranks that take part in each other's passes have to make as many.
            return time_runs(range(RUNS.start, RUNS.start + 1))
        if of_same_ops:
            own = time_runs(range(1, 2))
            if are_alike(own, of_same_ops):
                return [earlier + times for earlier, times in zip(of_same_ops, own, strict=True)]
        return time_runs(RUNS)

    def _time_runs(self, runs: range, before: Callable[[], object], *, split: bool) -> Timings:
        """Time a forward and a backward, and with `split` also a second forward and the halves of its backward."""
        forward = self._forward
        backward = partial(self._stage.backward, 0, self._gradient)
        calls: list[Callable[[], object]] = [forward, partial(backward, split=False)]
        if split:
            calls += [forward, partial(backward, split=True), partial(self._stage.backward_weights, 0)]
        self._reading_times_s.clear()
        timings = timed_runs(self._context.device, *calls, runs=runs, before=before)
        reading_s = statistics.median(self._reading_times_s or [0])
        return [
            tuple(duration.less_on_host(reading_s) for duration in durations) if call is forward else durations
            for call, durations in zip(calls, timings, strict=True)
        ]

    def _memory(self) -> _Metered:
        """Follow the tensors of a forward and a backward.

        A pass has to come first, so that there are gradients to add to. Compiled code cannot be followed, so it is run
        uncompiled. Some cannot be, such as `torch.cond`, and of that only the results are counted.
        """
        with suppress(Exception), torch.compiler.set_stance("force_eager"):
            return self._metered_pass()
        return self._metered_pass()

    def _metered_pass(self) -> _Metered:
        with Meter() as meter:
            self._forward()
            activation_bytes = meter.live
            self._stage.backward(0, self._gradient, split=False)
        return _Metered(activation_bytes, meter.peak, tuple(meter.ops))

    def _preparation(self) -> Callable[[], object]:
        """Return a call that pushes this layer's weights out of the cache, as the other layers do in training.

        It also lets the ranks of a tensor group meet.
        """
        layer_bytes = sum(parameter.nbytes for parameter in self._layer.parameters())
        model_bytes = layer_bytes * self._context.workload.num_layers
        ballast = torch.zeros(min(model_bytes, _LARGEST_CACHE_BYTES) // 4, device=self._context.device)
        group = self._context.tensor_group

        def prepare() -> None:
            ballast.neg_()
            if group.size > 1:
                meet(group.peers, ballast.device)

        return prepare

    def _forward(self) -> Message | None:
        if self._source and self._original_source:
            self._source.frame.copy_(self._original_source.frame)  # The layer may have changed it in place.
        began_at = time.perf_counter()
        message = self._stage.forward(self._batch, 0, self._source)
        if self._stage.own_forward:
            self._reading_times_s.append(self._stage.own_forward.read_tape_at - began_at)
        return message

    def _parameters(self) -> dict[str, nn.Parameter]:
        """Return each of the layer's parameters under one name, which is a tied one if it has any."""
        tied = self._context.workload.tied

        def preference(name: str) -> int:
            if tied.get(name) == name:
                return 0
            return 1 if name in tied else 2

        parameters = dict(self._layer.named_parameters(str(self._index), remove_duplicate=False))
        name_by_id: dict[int, str] = {}
        for name in sorted(parameters, key=preference):
            name_by_id.setdefault(id(parameters[name]), name)
        return {name: parameters[name] for name in name_by_id.values()}


def _cast_bytes(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.nbytes // 2 for parameter in parameters if parameter.dtype == torch.float32)


def _try_update(parameters: Mapping[str, nn.Parameter], context: RankContext) -> tuple[float, int]:
    """Update copies of the parameters. Return the time that takes, and the bytes that the optimizer keeps.

    The time includes that of getting memory for the gradients, which each step does anew.
    """
    if not parameters:
        return 0.0, 0

    def allocate_gradients() -> list[torch.Tensor]:
        return [torch.zeros_like(parameter) for parameter in parameters.values()]

    (allocation_s,) = typical_times(context.device, allocate_gradients, runs=range(1, 2))
    copies = {name: marked_copy(parameter) for name, parameter in parameters.items()}
    gradient_of: dict[str, Any] = {name: parameter.grad for name, parameter in parameters.items()}
    for name, copy in copies.items():
        copy.grad = gradient_of[name]
    try:
        optimizer = context.workload.optimizer(copies)
    except Exception as error:  # It wants parameters of other layers too, which the rehearsal has looked into.
        raise_if_internal(error)
        return 0.0, 0

    def update() -> None:
        gradients.Norms(gradient_of)
        gradients.scale(list(gradient_of.values()), 1.0)
        optimizer.step()

    update()  # The first step allocates the optimizer's state.
    states = list(getattr(optimizer, "state", {}).values())
    state_bytes = sum(leaf.numel() * leaf.itemsize for leaf in tree_leaves(states) if torch.is_tensor(leaf))
    (update_s,) = typical_times(context.device, update, runs=range(1, 2))
    return allocation_s + update_s, state_bytes


def marked_copy(parameter: nn.Parameter) -> nn.Parameter:
    """Copy a parameter with the marks, such as `use_muon`, by which a workload may choose its optimizer."""
    copy = nn.Parameter(parameter.detach().clone())
    vars(copy).update(vars(parameter))
    return copy


def plain_context(context: RankContext) -> RankContext:
    """Return the context with recomputation off and at full precision."""
    return replace(context, job=context.job.model_copy(update={"recompute": False, "precision": "full"}))


def packed(message: Message, device: torch.device) -> Buffer:
    buffer = Buffer(device, [])
    buffer.pack(message)
    return buffer


def copied(buffer: Buffer) -> Buffer:
    return packed(Message(buffer.layout, buffer.views), buffer.frame.device)


@contextmanager
def left_as_found(layer: nn.Module, changing: Container[str] = (), index: int = 0) -> Iterator[None]:
    """Put the layer's submodules and buffers back afterwards, and clear its gradients.

    A workload may hand out the same module again for training. So those of its parameters are put back too that
    `changing` names, for the layer of this `index`.
    """
    saved = [(module, dict(own_children(module)), _cloned_buffers(module)) for module in layer.modules()]
    weights = [data_of(parameter) for name, parameter in layer.named_parameters(str(index)) if name in changing]
    originals = [weight.clone() for weight in weights]
    plain_state = _plain_state_of(index, layer) if isinstance(layer, ModelLayer) else None
    hooks = SavedHooks(layer)
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
        for module, children, buffers in saved:
            current = own_children(module)
            for name, child in children.items():
                if name not in current or current[name] is not child:
                    current[name] = child
            for name, buffer in buffers.items():
                own_buffers(module)[name] = buffer
        if plain_state:
            plain_state.put_back(compare=True)
            hooks.put_back()
        layer.zero_grad()


def _plain_state_of(index: int, layer: ModelLayer) -> Saved:
    """A whole model is built only once, so a block would begin its training with what these runs have counted."""
    registries = [registry(module) for module in layer.modules() for registry in (own_buffers, own_parameters)]
    return save_layer(index, layer, [layer.stageward_chain.source, *registries, *layer.parameters(), *layer.buffers()])


def _cloned_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in own_buffers(module).items()}
