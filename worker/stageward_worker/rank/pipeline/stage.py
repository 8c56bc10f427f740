"""A stage: consecutive layers, and the micro-batches that are on their way through them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stageward_worker.private_torch import own_buffers, tree_leaves, tree_map_only, version_of
from stageward_worker.rank.comm.messages import Buffer, Message, Uncrossable, put_together, shares_memory
from stageward_worker.rank.pipeline.backward import Backward
from stageward_worker.rank.pipeline.chunks import in_chunks
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.tensors.fingerprints import Fingerprint, fingerprints


@dataclass(frozen=True)
class Batch:
    """What one run of an op list works on: the step whose data it reads, and the hooks that the stages call."""

    step: int
    training: bool
    upload: Callable[[Any], Any]
    first_index: int = 0
    """The workload's index for this replica's micro-batch 0."""
    watch: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Entered around the workload's layers and its loss."""
    before_layer: Callable[[int], None] = lambda index: None
    """Called before a layer's forward, to wait for the snapshot's copy of that layer and for its parameter sync."""
    last_backward: Callable[[int], AbstractContextManager[object]] = nullcontext
    """Given a stage's index, returns what is entered around the op that completes that stage's gradients."""
    after_layer: Callable[[int, int, Any, Any], None] = lambda microbatch, index, inputs, output: None
    """Called after a layer's forward. The loss counts as the layer after the last."""
    padding: int = 0
    """How many of the first micro-batches only fill up the op list. They get a forward, and count for nothing."""
    without_trace: Callable[[], AbstractContextManager[object]] = nullcontext
    """Gives what is entered around such a forward."""
    audited: bool = False
    """Whether the stages keep a fingerprint of their first micro-batch, for the audit."""
    read: Callable[[int], tuple[Any, Any]] | None = None
    """Gives the micro-batches by their index, in place of the workload. The probe uses it."""
    loss_scale: float = 1.0
    """What the loss's gradient is multiplied by. The rehearsal uses it."""


@dataclass
class _InFlight:
    """What a stage keeps of a micro-batch from its forward to the end of its backward."""

    backward: Backward
    input_gradients: list[torch.Tensor | None]
    """Filled in by `_Arrival` during the backward."""
    buffers: list[Buffer]
    """The buffers that its input and its output's gradient arrived in."""
    before_backward: Callable[[], object]


class Stage:
    """Runs the forwards and backwards of consecutive layers, reading from buffers and returning messages."""

    def __init__(
        self, layers: Mapping[int, nn.Module], context: RankContext, before_forward: Callable[[], None] = lambda: None
    ) -> None:
        self.layers = layers
        self._context, self._before_forward = context, before_forward
        self._first, self._last = min(layers), max(layers)
        self.has_loss = self._last == context.workload.num_layers - 1
        self._anchor = torch.zeros((), device=context.device, requires_grad=True)
        """A dummy input that requires a gradient, which makes autograd track the outputs of `_Arrival`."""
        self._stateful = [m for layer in layers.values() for m in layer.modules() if own_buffers(m)]
        self._parameters = [p for layer in layers.values() for p in layer.parameters()]
        findings = context.findings
        self._seeders = {index: context.seeds.for_layer(layer) for index, layer in layers.items()}
        self._keeps_inputs = any(index in findings.stateful for index in layers)
        self._can_split = not (context.job.compile or any(index in findings.not_split for index in layers))
        self._chunk_tokens = findings.loss_chunk_tokens if self.has_loss else 0
        self.data_read: tuple[int, int, list[Fingerprint]] | None = None
        """The step, the index and the fingerprints of the last micro-batch that was read for an audit."""
        self.reset()

    def reset(self) -> None:
        """Forget all micro-batches."""
        self.loss_sum: Any = 0
        self.loss_terms: Any = 0
        self.metrics: dict[str, tuple[Any, Any]] = {}
        """The sum and the count of each of the workload's own metrics."""
        self._in_flight: dict[int, _InFlight] = {}
        self._ungraded = [parameter for parameter in self._parameters if parameter.requires_grad]
        """The trainable parameters that have no gradient yet in this step."""

    def forward(self, batch: Batch, index: int, source: Buffer | None) -> Message | None:
        """Run micro-batch `index` and return its output. The last stage adds to its loss instead, and returns None.

        `source` holds the input. The first stage has none, and asks the workload for its data.
        """
        input_gradients: list[torch.Tensor | None] = []
        number, is_padding = batch.first_index + max(0, index - batch.padding), index < batch.padding
        always_asks = self._context.findings.every_stage_asks
        inputs, target = self._data(batch, number) if source is None or self.has_loss or always_asks else (None, None)
        if batch.audited and index == 0 and (source is None or self.has_loss):
            self.data_read = batch.step, number, fingerprints((inputs, target))
        self._before_forward()
        with batch.without_trace() if is_padding else nullcontext(), self._precision():
            if source is None:
                output = self._through_layers(batch, number, batch.upload(inputs))
            else:
                output = self._through_layers_from(source, batch, number, input_gradients)
            if is_padding:  # With nothing that requires a gradient, no stage has anything to do in its backward.
                output = tree_map_only(torch.Tensor, torch.Tensor.detach, output)
            if self.has_loss:
                message = None
                outputs = [] if is_padding else self._losses(batch, number, output, batch.upload(target))
            else:
                message = self._message(output)
                outputs = message.tensors
        if batch.training:
            backward = Backward([output for output in outputs if output.requires_grad])
            # A recomputed layer has to find what `microbatch` left for it, and not for a later micro-batch.
            ask_again = partial(self._data, batch, number) if always_asks and self._context.job.recompute else tuple
            self._in_flight[index] = _InFlight(backward, input_gradients, [source] if source else [], ask_again)
        return message

    def backward(self, index: int, source: Buffer | None, *, split: bool) -> Message:
        """Return the gradients of the stage's inputs. With `split`, `backward_weights` has to follow.

        `source` holds the gradients of the outputs. The last stage has none, and starts from its loss.
        """
        flight = self._in_flight[index]
        gradients = None
        if source:
            flight.buffers.append(source)
            gradients = put_together(source.layout.structure, (view.detach() for view in source.views))
        flight.before_backward()
        (flight.backward.inputs if split and self._can_split else flight.backward.whole)(gradients)
        self._own_gradients(flight.buffers, always=split)
        if not split:
            del self._in_flight[index]
        dense = tuple(g.to_dense() if g is not None and g.is_sparse else g for g in flight.input_gradients)
        flight.input_gradients.clear()
        return Message.of(dense, self._context.device)

    def awaiting_gradients(self, index: int) -> Sequence[torch.Tensor]:
        """Return the outputs, or the loss, that the backward of this micro-batch starts from."""
        return self._in_flight[index].backward.outputs

    def backward_weights(self, index: int) -> None:
        flight = self._in_flight.pop(index)
        flight.backward.weights()
        self._own_gradients(flight.buffers)

    def _data(self, batch: Batch, index: int) -> tuple[Any, Any]:
        workload, seeds = self._context.workload, self._context.seeds
        seeds.all_for("data", batch.step if batch.training else 0, index)
        if batch.read:
            return batch.read(index)
        return workload.microbatch(batch.step, index) if batch.training else workload.eval_microbatch(index)

    def _precision(self) -> AbstractContextManager[object]:
        if self._context.job.precision == "bf16":
            return torch.autocast(self._context.device.type, torch.bfloat16)
        return nullcontext()

    def _through_layers_from(
        self, source: Buffer, batch: Batch, index: int, input_gradients: list[torch.Tensor | None]
    ) -> Any:
        slots, tensors = source.layout.slots, [view.detach() for view in source.views]
        if self._keeps_inputs:  # A layer may keep its input in an attribute, which outlives the buffer.
            tensors = [tensor.clone() for tensor in tensors]
        if tracked := [tensor for tensor, slot in zip(tensors, slots, strict=True) if slot.requires_grad]:
            input_gradients.extend([None] * len(tracked))
            attached = iter(_Arrival.apply(self._anchor, tracked, input_gradients))  # type: ignore[no-untyped-call]
            tensors = [next(attached) if slot.requires_grad else t for t, slot in zip(tensors, slots, strict=True)]
        aliased = [(tensor, version_of(tensor)) for tensor, slot in zip(tensors, slots, strict=True) if slot.aliased]
        output = self._through_layers(batch, index, put_together(source.layout.structure, iter(tensors)))
        if any(version_of(tensor) != version for tensor, version in aliased):
            raise Uncrossable(
                f"workload: layer {self._first - 1} returns tensors that share memory, and a later layer changes "
                "one in place. Across a cut they are copies. Clone it, or avoid the in-place operation."
            )
        for module in self._stateful:  # A module may keep its input as state, which outlives the buffer.
            for name, state in own_buffers(module).items():
                if state is not None and any(shares_memory(state, view) for view in source.views):
                    own_buffers(module)[name] = state.clone()
        return output

    def _through_layers(self, batch: Batch, index: int, value: Any) -> Any:
        """Run the layers, but for a last one that works in chunks, which `_losses` runs."""
        for number in self.layers:
            batch.before_layer(number)
            if not (self._chunk_tokens and number == self._last):
                value = self._layer(batch, index, number, value)
        return value

    def _layer(self, batch: Batch, index: int, number: int, value: Any) -> Any:
        context, layer, arguments = self._context, self.layers[number], value if isinstance(value, tuple) else (value,)
        seed = partial(self._seeders[number], "forward", batch.step, index, number)
        recompute = batch.training and context.job.recompute and number < context.workload.num_layers - 1
        if recompute and number not in context.findings.not_recomputed:
            with batch.watch:
                value = _recomputed(layer, arguments, seed)
        else:
            seed()
            with batch.watch:
                value = layer(*arguments)
        batch.after_layer(index, number, arguments, value)
        if number in context.findings.random_in_backward:
            _before_backward(value, partial(context.seeds.all_for, "backward", batch.step, index, number))
        return value

    def _losses(self, batch: Batch, index: int, value: Any, target: Any) -> list[torch.Tensor]:
        """Add to the loss, and return what the backward starts from."""
        if not self._chunk_tokens:
            return [self._loss(batch, index, value, target)]

        def run(arguments: tuple[Any, ...], target: Any) -> None:
            total = self._loss(batch, index, self._layer(batch, index, self._last, arguments), target)
            if total.requires_grad:
                with torch.autocast(self._context.device.type, enabled=False):
                    total.backward()
                self._own_gradients(())

        return in_chunks(run, value if isinstance(value, tuple) else (value,), target, self._chunk_tokens)

    def _loss(self, batch: Batch, index: int, output: Any, target: Any) -> torch.Tensor:
        self._context.seeds.all_for("loss", batch.step, index)
        with batch.watch:
            total, count, metrics = self._context.workload.loss(output, target)
        batch.after_layer(index, self._last + 1, (), total)
        self.loss_sum, self.loss_terms = _plus(total, self.loss_sum), _plus(count, self.loss_terms)
        for name, (part, terms) in metrics.items():
            so_far = self.metrics.get(name, (0, 0))
            self.metrics[name] = _plus(part, so_far[0]), _plus(terms, so_far[1])
        return total if batch.loss_scale == 1 else total * batch.loss_scale

    def _message(self, output: Any) -> Message:
        try:
            return Message.of(tuple(output) if isinstance(output, tuple) else (output,), self._context.device)
        except Uncrossable as error:
            raise Uncrossable(
                f"workload: layer {self._last} returns {error}, which cannot cross between stages. Return dense "
                "tensors, numbers, text or None, in tuples, lists or dicts."
            ) from None

    def _own_gradients(self, buffers: Sequence[Buffer], *, always: bool = False) -> None:
        """Copy each parameter's first gradient of the step if it may share memory with something else.

        Autograd may adopt a view of any gradient as a parameter's first, and later add to it in place. So it must share
        memory with no buffer, with no other parameter's gradient, and with nothing that a split backward keeps. That
        last case is not checked: the first half of a split backward passes `always`.
        """
        if not self._ungraded:
            return
        taken = {buffer.frame.untyped_storage().data_ptr() for buffer in buffers}
        for parameter in self._ungraded:
            if (gradient := parameter.grad) is not None:
                memory = None if gradient.is_sparse else gradient.untyped_storage().data_ptr()
                if always or memory is None or memory in taken:
                    parameter.grad = gradient.clone()
                else:
                    taken.add(memory)
        self._ungraded = [parameter for parameter in self._ungraded if parameter.grad is None]


class _Arrival(torch.autograd.Function):
    """Starts a stage's graph at the tensors that it received, and writes their gradients into a list.

    Unlike leaves, its outputs may be changed in place, and may get no gradient.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], gradients: list[Any]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        ctx.gradients[:] = gradients
        return None, None, None


def _plus(value: Any, so_far: Any) -> Any:
    """Add a tensor on its device, so that nothing is read before the commit."""
    return (value.detach().double() if torch.is_tensor(value) else value) + so_far


def _before_backward(output: Any, call: Callable[[], None]) -> None:
    for tensor in tree_leaves(output):
        if isinstance(tensor, torch.Tensor) and tensor.grad_fn:
            tensor.register_hook(lambda _: call())


def _recomputed(layer: nn.Module, arguments: tuple[Any, ...], seed: Callable[[], object]) -> Any:
    """Run a layer without keeping its activations. The second run sees the buffers as the first found them."""
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    again = False

    def run(*inputs: Any) -> Any:
        nonlocal again
        seed()
        inputs = tree_map_only(torch.Tensor, torch.clone, inputs)  # The layer may change them in place.
        if again:
            return torch.func.functional_call(layer, buffers, inputs)
        again = True
        return layer(*inputs)

    return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
