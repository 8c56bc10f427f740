"""A stage: consecutive layers, and the micro-batches that are on their way through them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.private_torch import own_buffers, tree_leaves, tree_map_only
from stageward_worker.rank.comm.messages import Buffer, Message, Uncrossable, put_together, shares_memory
from stageward_worker.rank.monitoring.host_delays import timed_as_data
from stageward_worker.rank.own_forward.others_parts import Turn
from stageward_worker.rank.own_forward.stage_forward import StageForward
from stageward_worker.rank.own_forward.stage_walk import LayerHooks
from stageward_worker.rank.own_forward.walk import Call
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stages.backward import Backward
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.pipeline.stages.inputs import InputGradients, StageInputs
from stageward_worker.rank.pipeline.stages.recompute import run_part_recomputed, run_recomputed
from stageward_worker.rank.pipeline.stages.weight_stash import WeightStash
from stageward_worker.rank.state.objects import StaleState
from stageward_worker.tensors.fingerprints import Fingerprint, fingerprints
from stageward_worker.workloads.whole.chain import ModelLayer


class AuditedData(NamedTuple):
    """The fingerprints of one micro-batch as a stage has read it, which other stages have to have read alike."""

    step: int
    microbatch: int
    fingerprints: list[Fingerprint]


@dataclass
class _InFlight:
    """What a stage keeps of a micro-batch from its forward to the end of its backward."""

    batch: Batch
    microbatch: int
    backward: Backward
    input_gradients: InputGradients
    buffers: list[Buffer]
    """The buffers that its input and its output's gradient arrived in."""


class Stage:
    """Runs the forwards and backwards of consecutive layers, reading from buffers and returning messages.

    The public methods take a micro-batch's `slot`, its number in the op list. The others take the workload's own index
    for it, which differs with replicas and with padding.
    """

    layer_done_in_forward: int | None = None
    """The layer, if any, whose backward has already run when the stage's forward returns."""

    def __init__(self, layers: Mapping[int, nn.Module], context: RankContext) -> None:
        self.layers = layers
        self._context = context
        self._first = min(layers)
        self._last = max(layers)
        self.has_loss = self._last == context.workload.num_layers - 1

        self._recomputed = set(filter(context.recomputes, layers))
        self._anchor = torch.zeros((), device=context.device, requires_grad=True)
        self._modules_with_buffers = [m for layer in layers.values() for m in layer.modules() if own_buffers(m)]
        self._parameters = [parameter for layer in layers.values() for parameter in layer.parameters()]
        self._recomputed_parameters = list(self._only_recomputed_parameters())
        self._seeders = {index: context.seeds.for_layer(layer) for index, layer in layers.items()}
        of_whole_model = {index: layer for index, layer in layers.items() if isinstance(layer, ModelLayer)}
        recomputes = bool(self._recomputed)
        self.own_forward = StageForward(of_whole_model, recomputes=recomputes) if of_whole_model else None

        findings = context.findings
        self._may_keep_inputs = any(index in findings.stateful for index in layers)
        self._can_split = not context.job.compile and not any(index in findings.not_split for index in layers)
        self.stale_state = StaleState(findings.written, layers, context.workload.source)
        self.audited_data: AuditedData | None = None
        self.reset()

    def reset(self) -> None:
        """Forget all micro-batches."""
        self.loss_sum: Any = 0
        self.loss_terms: Any = 0
        self.metrics: dict[str, tuple[Any, Any]] = {}
        """The sum and the count of each of the workload's own metrics."""
        self._in_flight: dict[int, _InFlight] = {}
        self._without_gradient = [parameter for parameter in self._parameters if parameter.requires_grad]
        """The trainable parameters that have no gradient yet in this step."""
        self.weight_stash = WeightStash(self._parameters, self._recomputed_parameters)

    def forward(self, batch: Batch, slot: int, source: Buffer | None) -> Message | None:
        """Run a micro-batch and return its output. The last stage adds to its loss instead, and returns None.

        `source` holds the input. The first stage has none, and asks the workload for its data.
        """
        position = slot - batch.padding
        is_padding = position < 0
        microbatch = batch.first_index + max(0, position)
        batch.before_data(self._first, position)
        uses_data = source is None or self.has_loss
        inputs = target = None
        if uses_data or self._context.findings.every_stage_asks:
            inputs, target = self._read(batch, microbatch)
        if uses_data and batch.audited and slot == 0:
            self.audited_data = AuditedData(batch.step, microbatch, fingerprints((inputs, target)))

        message = None
        outputs: Sequence[torch.Tensor] = []
        input_gradients: InputGradients = []
        around = batch.around_padding() if is_padding else batch.around_forward(position)
        with around, autocast_for(self._context), self.stale_state:
            if source is None:
                output = self._run_layers(batch, microbatch, batch.upload(inputs))
            else:
                output, input_gradients = self._run_layers_on_message(batch, microbatch, source)
            if is_padding:  # With nothing that requires a gradient, no stage has anything to do in its backward.
                output = tree_map_only(torch.Tensor, torch.Tensor.detach, output)
            if not self.has_loss:
                message = self._message_of(output)
                outputs = message.tensors
            elif not is_padding:
                outputs = self._run_loss(batch, microbatch, output, batch.upload(target))

        if batch.training:
            self.weight_stash.end_forward(slot)
            backward = Backward([output for output in outputs if output.requires_grad])
            buffers = [source] if source else []
            self._in_flight[slot] = _InFlight(batch, microbatch, backward, input_gradients, buffers)
        return message

    def backward(self, slot: int, source: Buffer | None, *, split: bool) -> Message:
        """Return the gradients of the stage's inputs. With `split`, `backward_weights` has to follow.

        `source` holds the gradients of the outputs. The last stage has none, and starts from its loss.
        """
        flight = self._in_flight[slot]
        gradients = None
        if source:
            flight.buffers.append(source)
            gradients = put_together(source.layout.structure, (view.detach() for view in source.views))
        if self._recomputed and self._context.findings.every_stage_asks:
            # A recomputed layer has to find what `microbatch` left for it, and not for a later micro-batch.
            self._read(flight.batch, flight.microbatch)

        with self.weight_stash.backward(slot, is_last=not split), self.stale_state:
            if split and self._can_split:
                flight.backward.inputs(gradients)
            else:
                flight.backward.whole(gradients)
        self._unshare_gradients(flight.buffers, always=split)
        if not split:
            del self._in_flight[slot]

        dense = tuple(g.to_dense() if g is not None and g.is_sparse else g for g in flight.input_gradients)
        flight.input_gradients.clear()
        return Message.of(dense, self._context.device)

    def backward_weights(self, slot: int) -> None:
        """Compute the weight gradients that a split backward has put off."""
        flight = self._in_flight.pop(slot)
        with self.weight_stash.backward(slot, is_last=True), self.stale_state:
            flight.backward.weights()
        self._unshare_gradients(flight.buffers)

    def awaiting_gradients(self, slot: int) -> Sequence[torch.Tensor]:
        """Return the outputs, or the loss, that the backward of this micro-batch starts from."""
        return self._in_flight[slot].backward.outputs

    def _read(self, batch: Batch, microbatch: int) -> tuple[Any, Any]:
        """Return a micro-batch's inputs and target."""
        self._context.seeds.all_for("data", batch.step if batch.training else 0, microbatch)
        if batch.read:
            return timed_as_data(batch.read, microbatch)
        if batch.training:
            return timed_as_data(self._context.workload.microbatch, batch.step, microbatch)
        return self._context.workload.eval_microbatch(microbatch)

    def _run_layers_on_message(self, batch: Batch, microbatch: int, source: Buffer) -> tuple[Any, InputGradients]:
        """Run the layers on a received buffer. Those that are known to keep state get a copy, as it is used again."""
        inputs = StageInputs(source, self._anchor, copy=self._may_keep_inputs)
        output = self._run_layers(batch, microbatch, inputs.values)
        if inputs.has_changed_alias():
            name = self._context.workload.describe_layer(self._first - 1)
            raise Uncrossable(
                f"workload: {name} returns tensors that share memory, and a later layer changes one in place. Across a "
                "cut they are copies. Clone it, or avoid the in-place operation."
            )
        for module in self._modules_with_buffers:
            for name, state in own_buffers(module).items():
                if state is not None and any(shares_memory(state, view) for view in source.views):
                    own_buffers(module)[name] = state.clone()
        return output, inputs.gradients

    def _run_layers(self, batch: Batch, microbatch: int, value: Any) -> Any:
        if self.own_forward:
            with batch.watch:
                return self.own_forward(value, self._hooks(batch, microbatch))
        for index in self.layers:
            batch.before_layer(index)
            value = self._run_layer(batch, microbatch, index, value)
        return value

    def _run_layer(self, batch: Batch, microbatch: int, index: int, value: Any) -> Any:
        layer = self.layers[index]
        arguments = as_arguments(value)
        seed = self._seeders[index]
        if batch.training and index in self._recomputed:
            with batch.watch:
                output = run_recomputed(layer, arguments, partial(seed, "forward", batch.step, microbatch, index))
        else:
            seed("forward", batch.step, microbatch, index)
            with batch.watch:
                output = layer(*arguments)
        self._after_layer(batch, microbatch, index, output, arguments)
        return output

    def _after_layer(self, batch: Batch, microbatch: int, index: int, output: Any, inputs: Sequence[Any] = ()) -> None:
        context = self._context
        batch.after_layer(microbatch, index, inputs, output)
        if index in context.findings.random_in_backward:
            _call_before_backward(output, partial(context.seeds.all_for, "backward", batch.step, microbatch, index))

    def _hooks(self, batch: Batch, microbatch: int) -> LayerHooks:
        """Return the steps of `_run_layer`, for a whole model's own forward to take as it goes."""

        def call_part(index: int, part: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
            args, kwargs = call
            if batch.training and index in self._recomputed and list(part.parameters()):
                assert self.own_forward
                return run_part_recomputed(part, forward, call, self.own_forward.rewinder.mark(part))
            return forward(*args, **kwargs)

        seed = partial(self._context.seeds.all_for, "forward", batch.step, microbatch)
        turn = Turn(batch.step, microbatch) if batch.training else None
        return LayerHooks(seed, batch.before_layer, partial(self._after_layer, batch, microbatch), call_part, turn)

    def _only_recomputed_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the parameters of the recomputed layers, but for those whose changes the rehearsal has checked."""
        for index in self._recomputed:
            for name, parameter in self.layers[index].named_parameters(str(index)):
                if name not in self._context.findings.changed_in_forward:
                    yield parameter

    def _run_loss(self, batch: Batch, microbatch: int, value: Any, target: Any) -> list[torch.Tensor]:
        """Add to the step's loss and metrics, and return what the backward starts from."""
        self._context.seeds.all_for("loss", batch.step, microbatch)
        with self.own_forward.loss_changes.refusing() if self.own_forward else nullcontext(), batch.watch:
            loss, count, metrics = self._context.workload.loss(value, target)
        batch.after_layer(microbatch, self._last + 1, (), loss)
        self.loss_sum = _add(self.loss_sum, loss)
        self.loss_terms = _add(self.loss_terms, count)
        for name, (total, terms) in metrics.items():
            total_so_far, terms_so_far = self.metrics.get(name, (0, 0))
            self.metrics[name] = _add(total_so_far, total), _add(terms_so_far, terms)
        return [loss if batch.loss_scale == 1 else loss * batch.loss_scale]

    def _message_of(self, output: Any) -> Message:
        try:
            return Message.of(tuple(as_arguments(output)), self._context.device)
        except Uncrossable as error:
            name = self._context.workload.describe_layer(self._last)
            raise Uncrossable(
                f"workload: {name} returns {error}, which cannot cross between stages. Return dense "
                "tensors, numbers, text or None, in tuples, lists or dicts."
            ) from None

    def _unshare_gradients(self, buffers: Sequence[Buffer], *, always: bool = False) -> None:
        """Copy each parameter's first gradient of the step if it may share memory with something else.

        Autograd may adopt a view of any gradient as a parameter's first, and later add to it in place. So it must share
        memory with no buffer, with no other parameter's gradient, and with nothing that a split backward keeps. That
        last case is not checked: the first half of a split backward passes `always`.
        """
        if not self._without_gradient:
            return
        in_use = {buffer.frame.untyped_storage().data_ptr() for buffer in buffers}
        for parameter in self._without_gradient:
            gradient = parameter.grad
            if gradient is None:
                continue
            if always or gradient.is_sparse or gradient.untyped_storage().data_ptr() in in_use:
                parameter.grad = gradient.clone()
            else:
                in_use.add(gradient.untyped_storage().data_ptr())
        self._without_gradient = [parameter for parameter in self._without_gradient if parameter.grad is None]


def autocast_for(context: RankContext) -> AbstractContextManager[object]:
    if context.job.precision == "bf16":
        return torch.autocast(context.device.type, torch.bfloat16)
    return nullcontext()


def as_arguments(output: Any) -> tuple[Any, ...]:
    """Return one layer's output as the next layer's positional arguments."""
    return output if isinstance(output, tuple) else (output,)


def _add(so_far: Any, value: Any) -> Any:
    """Add a number or a tensor. A tensor stays on its device, so that the host reads nothing before the commit."""
    if torch.is_tensor(value):
        value = value.detach().double()
    return value + so_far


def _call_before_backward(output: Any, call: Callable[[], None]) -> None:
    for tensor in tree_leaves(output):
        if isinstance(tensor, torch.Tensor) and tensor.grad_fn:
            tensor.register_hook(lambda _: call())
