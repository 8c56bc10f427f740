"""Runs one layer as a stage of its own, through the code that training uses, to time it or to check it."""

import statistics
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from stageward_worker.private_torch import data_of, own_buffers, own_children, tree_leaves
from stageward_worker.rank.comm.messages import Buffer, Message
from stageward_worker.rank.pipeline import gradients
from stageward_worker.rank.pipeline.batch import Batch
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.profiling.meter import Meter
from stageward_worker.rank.profiling.split_checks import Pass
from stageward_worker.rank.profiling.timing import RUNS, timed_runs, typical_times
from stageward_worker.rank.speed.model import FastStage

_LARGEST_CACHE_BYTES = 64 << 20


class LayerProbe:
    """Runs one layer on the previous layer's output, `source`. After a pass, `output` is the next layer's source."""

    def __init__(self, index: int, layer: nn.Module, source: Buffer | None, context: RankContext, batch: Batch) -> None:
        self._index, self._layer, self._context, self._batch = index, layer, context, batch
        self._stage = FastStage({index: layer}, context)
        self._source = copied(source) if source else None
        self._pristine = source
        self.output: Buffer | None = None
        self._gradient: Buffer | None = None
        self.timings: list[tuple[float, ...]] = []
        """For each of the layer's ops, all the times that `measure` has taken."""

    def one_pass(self) -> Pass:
        """Run a forward and a backward. The output's gradient is random, but the same on every rank."""
        if message := self._forward():
            self._context.seeds.torch_for("probe")
            noise = tuple(torch.randn_like(tensor) for tensor in message.tensors if tensor.requires_grad)
            self.output, self._gradient = (
                packed(message, self._context.device),
                packed(Message.of(noise, self._context.device), self._context.device),
            )
        input_gradients = self._stage.backward(0, self._gradient, split=False).tensors
        outputs = self.output.views if self.output else [self._stage.loss_sum]
        graded = {name: p.grad for name, p in self._layer.named_parameters(str(self._index)) if p.grad is not None}
        return Pass(outputs, input_gradients, graded)

    def measure(self, *, split: bool) -> dict[str, float]:
        """Return the layer's costs in seconds and MiB, leaving out the update and the state of its tied parameters."""
        self.one_pass()
        stage, context = self._stage, self._context
        kept, peak = self._memory()
        backward = partial(stage.backward, 0, self._gradient)
        calls: list[Callable[[], object]] = [self._forward, partial(backward, split=False)]
        if split:
            calls += [self._forward, partial(backward, split=True), partial(stage.backward_weights, 0)]
        # Ranks that take part in each other's passes have to make the same number of them.
        runs = range(RUNS.start, RUNS.start + 1) if context.tensor_group.size > 1 else RUNS
        self.timings = timed_runs(context.device, *calls, runs=runs, before=self._cache_sweep())
        forward, whole, *halves = map(statistics.median, self.timings)
        again, inputs, weights = halves or (forward, whole, 0.0)
        upkeep = self.upkeep(self._parameters().keys() - context.workload.tied.keys())
        buffers = sum(buffer.nbytes for buffer in self._layer.buffers() if buffer.layout == torch.strided)
        return {
            "forward": (forward + again) / 2,
            "backward": whole,
            "backward_input": inputs,
            "backward_weight": weights,
            "memory": kept / 2**20,
            "transient": (peak - kept) / 2**20,
            "update": upkeep["update"],
            "state": upkeep["state"] + buffers / 2**20,
        }

    def trained_bytes(self) -> int:
        """Return the size of its gradients, without the tied ones."""
        tied = self._context.workload.tied
        return sum(p.nbytes for name, p in self._parameters().items() if p.requires_grad and name not in tied)

    def _memory(self) -> tuple[int, int]:
        """Return the bytes that a forward keeps, and the most that it and its backward take at once.

        A pass has to come first, so that there are gradients to add to. Compiled code cannot be followed, so it is run
        uncompiled. Some cannot be, such as `torch.cond`, and of that only the results are counted.
        """
        with suppress(Exception), torch.compiler.set_stance("force_eager"):
            return self._metered_pass()
        return self._metered_pass()

    def _metered_pass(self) -> tuple[int, int]:
        with Meter() as meter:
            self._forward()
            kept = meter.live
            self._stage.backward(0, self._gradient, split=False)
        return kept, meter.peak

    def upkeep(self, names: Container[str]) -> dict[str, float]:
        """Return the time of these parameters' update, and their memory with gradients and optimizer state.

        A pass has to come first, to give them gradients.
        """
        parameters = {name: parameter for name, parameter in self._parameters().items() if name in names}
        graded = {name: parameter for name, parameter in parameters.items() if parameter.grad is not None}
        seconds, optimizer_bytes = _try_update(graded, self._context) if graded else (0.0, 0)
        data = self._context.job.data_parallel
        sharers = data.ranks if data.sharding != "none" else 1
        held = sum(parameter.nbytes for parameter in (*parameters.values(), *graded.values()))
        if data.ranks > 1:  # The flat buckets hold one more copy.
            held += sum(parameter.nbytes for parameter in parameters.values() if parameter.requires_grad)
        if (
            self._context.job.precision == "bf16" and self._context.job.recompute
        ):  # Else each forward's memory has them.
            held += sum(p.nbytes // 2 for p in parameters.values() if p.dtype == torch.float32)  # A step's casts.
        return {"update": seconds / sharers, "state": (held + optimizer_bytes / sharers) / 2**20}

    def _cache_sweep(self) -> Callable[[], object]:
        """Return a call that pushes this layer's weights out of the cache, as the other layers do in training."""
        others = sum(parameter.nbytes for parameter in self._layer.parameters()) * self._context.workload.num_layers
        return torch.zeros(min(others, _LARGEST_CACHE_BYTES) // 4, device=self._context.device).neg_

    def _forward(self) -> Message | None:
        if self._source and self._pristine:
            self._source.frame.copy_(self._pristine.frame)  # The layer may have changed it in place.
        return self._stage.forward(self._batch, 0, self._source)

    def _parameters(self) -> dict[str, nn.Parameter]:
        """Return each of the layer's parameters under one name, which is a tied one if it has any."""
        tied, named = (
            self._context.workload.tied,
            self._layer.named_parameters(str(self._index), remove_duplicate=False),
        )
        names: dict[int, tuple[str, nn.Parameter]] = {}
        for name, parameter in sorted(named, key=lambda pair: (tied.get(pair[0]) != pair[0], pair[0] not in tied)):
            names.setdefault(id(parameter), (name, parameter))
        return dict(names.values())


def _try_update(parameters: Mapping[str, nn.Parameter], context: RankContext) -> tuple[float, int]:
    """Update copies of the parameters. Return the time that takes, and the bytes that the optimizer keeps.

    The time includes that of getting memory for the gradients, which each step does anew.
    """
    (allocating,) = typical_times(
        context.device, lambda: [torch.zeros_like(p) for p in parameters.values()], runs=range(1, 2)
    )
    copies = {name: nn.Parameter(parameter.detach().clone()) for name, parameter in parameters.items()}
    held: dict[str, Any] = {name: parameter.grad for name, parameter in parameters.items()}
    for name, copy in copies.items():
        copy.grad = held[name]
    try:
        optimizer = context.workload.optimizer(copies)
    except Exception as error:  # It wants parameters of other layers too, which the rehearsal has looked into.
        raise_if_internal(error)
        return 0.0, 0

    def update() -> None:
        gradients.Norms(held)
        gradients.scale(list(held.values()), 1.0)
        optimizer.step()

    update()  # The first step allocates the optimizer's state.
    kept = [value for value in tree_leaves(list(getattr(optimizer, "state", {}).values())) if torch.is_tensor(value)]
    (updating,) = typical_times(context.device, update, runs=range(1, 2))
    return allocating + updating, sum(value.numel() * value.itemsize for value in kept)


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
    weights = [(data_of(p), data_of(p).clone()) for name, p in layer.named_parameters(str(index)) if name in changing]
    try:
        yield
    finally:
        for weight, value in weights:
            weight.copy_(value)
        for module, children, buffers in saved:
            current = own_children(module)
            for name, child in children.items():
                if name not in current or current[name] is not child:
                    current[name] = child
            for name, buffer in buffers.items():
                own_buffers(module)[name] = buffer
        layer.zero_grad()


def _cloned_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in own_buffers(module).items()}
