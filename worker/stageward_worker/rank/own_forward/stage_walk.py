"""One micro-batch's way through the model's forward on one stage."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward.errors import BadInput
from stageward_worker.private_torch import is_in_autograd_function, without_function_modes
from stageward_worker.rank.own_forward.calls import name_of, place_of_call, tensors_in, uses_values
from stageward_worker.rank.own_forward.leftovers import Leftovers
from stageward_worker.rank.own_forward.missed_changes import MissedChanges
from stageward_worker.rank.own_forward.others_parts import OthersParts, Turn
from stageward_worker.rank.own_forward.outer_buffers import OuterBuffers
from stageward_worker.rank.own_forward.own_parts import OwnParts
from stageward_worker.rank.own_forward.places import Entries
from stageward_worker.rank.own_forward.shared_parts import SharedParts
from stageward_worker.rank.own_forward.tape import Crossing, Source, Tape, Untapeable
from stageward_worker.rank.own_forward.walk import Call, LayerWalk
from stageward_worker.tensors.placeholders import users_line
from stageward_worker.workloads.whole.chain import ModelChain, ModelLayer

INPUTS = "the micro-batch"


def _plain_call(index: int, part: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
    args, kwargs = call
    return forward(*args, **kwargs)


class LayerHooks(NamedTuple):
    """What a stage does around its layers. Each is first given the layer's index."""

    seed: Callable[[int], object] = lambda index: None
    """This is called for the earlier stages' layers too, since their outer code may draw from Python's generators."""
    before: Callable[[int], object] = lambda index: None
    after: Callable[[int, Any], object] = lambda index, output: None
    call_part: Callable[[int, nn.Module, Callable[..., Any], Call], Any] = _plain_call
    turn: Turn | None = None
    """None for an evaluation."""


class OwnLayers(NamedTuple):
    """A stage's layers, and the modules that its walks watch."""

    chain: ModelChain
    layers: Mapping[int, ModelLayer]
    watched: dict[str, nn.Module]
    modules_within: dict[str, list[nn.Module]]
    """All modules of each part that the stage holds."""
    others_parts: OthersParts
    shared_parts: SharedParts
    missed_changes: MissedChanges
    outer_buffers: OuterBuffers
    own_parts: OwnParts
    leftovers: Leftovers


class Stopped(BaseException):
    """Ends the forward where the next stage begins. It is no `Exception`, which the model might catch."""

    def __init__(self, crossing: Crossing) -> None:
        self.crossing = crossing


class StageWalk(LayerWalk):
    """Reads the tape up to the stage's first layer, and from there on computes and writes it."""

    _tape: Tape
    _uncompiled: Any

    def __init__(self, stage: OwnLayers, hooks: LayerHooks, modes: dict[nn.Module, bool]) -> None:
        """`modes` are those to go back to if the forward is stopped. What a part switches itself is to last."""
        super().__init__(stage.chain, stage.watched, hooks.seed)
        self._stage = stage
        self._hooks = hooks
        self._modes = modes
        self.read_tape_at = 0.0
        """When it was through with the earlier stages' tape, by `time.perf_counter`."""
        self._first = min(stage.layers)
        self._last = max(stage.layers)
        self._final = len(self._outline.layers) - 1

    def run_on(self, value: Any) -> Any:
        self._tape = Tape(value if self._first else None, self._outline.last_uses, self._chain.tensors.device)
        inputs = Source(INPUTS, INPUTS, 0)
        if self._first:
            value = self._tape.read(inputs)
        elif self._final:
            self._tape.write(inputs, value)
        self._uncompiled = torch.compiler.set_stance("force_eager")  # The compiler would hide the outer code's calls.
        with self._uncompiled:
            output = self.run(value)
        with without_function_modes():
            self._stage.leftovers.end_layer(self._final)
            self._hooks.after(self._final, output)
        return output

    def _begin_layer(self) -> None:
        if self._layer == self._first:
            self._tape.end_reading()
            self._stage.others_parts.end_tape()
            self._stage.shared_parts.end_tape()
            self._stage.outer_buffers.end_tape()
            self._stage.own_parts.end_tape()
            self.read_tape_at = time.perf_counter()
        if self._layer >= self._first:
            self._hooks.before(self._layer)
        self._stage.leftovers.begin_layer(self._layer, self._exchange)
        super()._begin_layer()

    def _exchange(self, name: str, own: Entries | None) -> Entries:
        """Return what the current layer keeps of a leftover, which its stage tells the later ones."""
        source = Source(name, name, self._layer)
        if own is None:
            return list(self._tape.read(source))
        if self._layer < self._final:
            self._tape.write(source, own)
        return own

    def _end_layer(self, in_use: Any) -> None:
        self._stage.leftovers.end_layer(self._layer)
        if self._layer >= self._first:
            self._hooks.after(self._layer, self._tape.made_in(self._layer))
        if self._layer == self._last:
            if self._hooks.turn and is_in_autograd_function():
                raise in_a_function(users_line(), "a block")
            self._is_in_outer_code = False  # What the model does as it unwinds is not taped.
            raise Stopped(self._tape.crossing(self._layer, in_use))

    def _call_torch(self, function: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call
        # Each rank has another GPU. A checkpoint asks for its number, to save that GPU's random state.
        if self._layer == self._final or function is torch.Tensor.get_device:
            return function(*args, **kwargs)
        tensors = tensors_in(call)
        if tensors and not any(map(self._tape.has, tensors)) and not uses_values(function, args, kwargs):
            return function(*args, **kwargs)  # Any stage can tell the shape of a parameter, and not all need ask.
        source = Source(name_of(function), place_of_call(function), self._layer, (*args, *kwargs.values()))
        is_reading = self._layer < self._first
        if is_reading and (tensors or self._tape.next_name() == source.name):
            return self._tape.read(source)
        result = function(*args, **kwargs)
        if not (tensors or tensors_in(result)):  # It is a setting, such as that of `no_grad`.
            return result
        if is_reading:
            return self._tape.read(source)
        self._write_or_none(source, result)
        return result

    def _write_or_none(self, source: Source, result: Any) -> None:
        """What torch returns besides plain values, such as a hook's handle, is of no use on another stage."""
        try:
            self._tape.write(source, result)
        except Untapeable:
            self._tape.write(source, None)

    def _call_part(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call
        source = Source(name, name, self._layer, (*args, *kwargs.values()))
        if self._layer < self._first:
            self._stage.others_parts.note_call(name)
            return self._tape.read(source)
        forward = self._stage.layers[self._layer].stageward_compiled.get(name, forward)
        modes = [(module, module.training) for module in self._stage.modules_within.get(name, ())]
        self._stage.shared_parts.before_call(name)
        kept = self._stage.leftovers.marks()
        self._stage.missed_changes.is_in_part = True
        self._uncompiled.__exit__(None, None, None)
        try:
            with self._stage.own_parts.checking(name, self._layer, source.arguments):
                result = self._hooks.call_part(self._layer, self._modules[name], forward, call)
        finally:
            self._uncompiled.__enter__()
            self._stage.missed_changes.is_in_part = False
        self._stage.shared_parts.after_call(name)
        self._stage.leftovers.refuse_changes_by(name, kept)
        self._modes |= {module: module.training for module, mode in modes if module.training != mode}
        if self._layer < self._final:
            self._tape.write(source, result)
        return result


def in_a_function(line: str, name: str) -> BadInput:
    return BadInput(
        f"workload: {line} runs {name} in a reentrant checkpoint or another autograd.Function, across which the model "
        "cannot be cut. Pass use_reentrant=False, or set 'recompute: true' in its place."
    )
