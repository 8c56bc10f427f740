"""Notes a whole model's calls in one forward and its loss, and where each tensor is made and used.

A *moment* counts the calls so far. A tensor's *sources* have a bit for the inputs and for each of the model's tensors,
which is set if it depends on them.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from stageward_worker.private_torch import is_fake, tree_leaves, without_function_modes
from stageward_worker.rank.own_forward.calls import intercepting, place_of_call, tensors_in, uses_values
from stageward_worker.rank.own_forward.stage_walk import INPUTS
from stageward_worker.rank.own_forward.tape import can_tape
from stageward_worker.rank.own_forward.walk import Call
from stageward_worker.rank.rehearsal.whole_model.streaming import FREEZING, StreamedModel
from stageward_worker.rank.state.objects import Change
from stageward_worker.tensors.placeholders import users_line

FROM_INPUTS = 1
TAKES_ADDRESS = torch.Tensor.data_ptr
DIFFERENTIATES = torch.autograd.grad
REPLACES_VALUES = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_OF_WEIGHTS = REPLACES_VALUES, *FREEZING


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. The model's own stands for the loss too, and has no caller."""

    name: str
    caller: "ModuleCall | None"
    began: int = 0
    ended: int = 0
    sources: int = 0
    """Those of its arguments."""
    checkpoint: int = 0
    """The number of the model's own activation checkpoint that it is called in, if any."""
    reentrant_checkpoint: str = ""
    """The line of that, if it is a reentrant one."""
    is_opaque: bool = True
    """Whether its result is all that its caller gets from it, and can be taped."""


class Producer(NamedTuple):
    """A call that has returned a tensor."""

    moment: int
    call: ModuleCall
    """The module that has returned it, or within which torch has."""
    place: str
    position: int
    is_returned_by_module: bool = False


@dataclass(eq=False)
class Value:
    """A tensor that the forward has got from some call."""

    reference: weakref.ref[torch.Tensor]
    line: str
    visible_in: ModuleCall
    """The innermost call that it has been made in and not been returned by."""
    sources: int
    parents: list["Value"]
    producers: list[Producer] = field(default_factory=list)
    last_use: int = 0
    is_new: bool = True
    """False for a tensor from before the forward, which a call has only handed back."""
    can_cross: bool = True
    is_custom: bool = False
    """Whether an `autograd.Function` has made it, which a stage that only reads the tape would apply once more."""


class TensorUse(NamedTuple):
    """A use of a parameter or a buffer."""

    name: str
    moment: int
    call: ModuleCall
    sources: int | None
    """Those of the other arguments. None if it is only passed to a module, or set."""


class Read(NamedTuple):
    """A look at a tensor's values from Python, on which a branch may depend."""

    moment: int
    call: ModuleCall
    read: list[Value]
    alive: list[Value]


class Deed(NamedTuple):
    """A call of torch whose effect a stage that only reads the tape would miss."""

    function: Any
    call: ModuleCall
    moment: int
    line: str


@dataclass
class Recording:
    """All that one forward has done, each in the order in which it began."""

    calls: list[ModuleCall] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    tensor_uses: list[TensorUse] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    deeds: list[Deed] = field(default_factory=list)
    forward_ended: int = 0
    has_shared_a_constant: bool = False
    """Whether a module has left a tensor for others that does not depend on the inputs, as when it fills a cache."""
    written_buffers: set[str] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    """What it has changed in the model's Python objects."""
    loss: Any = None


class ForwardRecorder(TorchFunctionMode):
    """Makes one `Recording`."""

    def __init__(self, model: nn.Module, streamed: StreamedModel, bits: Mapping[str, int]) -> None:
        """`bits` has the bit in the sources of each of the model's tensors."""
        super().__init__()
        self._model = model
        self._streamed = streamed
        self._bits = bits
        self._recording = Recording()
        self._call = ModuleCall("", None)
        self._moment = 0
        self._last_sources = 0
        """Those of the last result. What comes out of code that no mode sees, such as `vmap`, gets them too."""
        self._alive: dict[int, Value] = {}
        self._checkpoint_frame: FrameType | None = None
        self._checkpoints = 0

    def record(self, call: Call, loss: Callable[[Any], Any]) -> Recording:
        """The streamed model has to be in place."""
        recording = self._recording
        args, kwargs = call
        modules = {name: module for name, module in self._model.named_modules() if name}
        self._note_results(call, Producer(0, self._call, INPUTS, 0), [], FROM_INPUTS)
        self._streamed.on_new_buffer = self._note_new_buffer
        with intercepting(modules, self._on_module), self:
            output = self._model(*args, **kwargs)
            recording.forward_ended = self._next_moment()
            with without_function_modes():
                self._note_uses(output, computes=False)
            recording.loss = loss(output)
        self._checkpoint_frame = None
        return recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        moment = self._next_moment()
        if func in (TAKES_ADDRESS, DIFFERENTIATES) or (func in _OF_WEIGHTS and self._streamed.is_parameter(args[0])):
            self._recording.deeds.append(Deed(func, self._call, moment, users_line()))
        has_tensors = bool(tensors_in(result))
        if not (has_tensors or uses_values(func, args, kwargs)):
            return result
        used, sources = self._note_uses((args, kwargs), computes=True)
        if has_tensors:
            self._last_sources = sources
            older = set(map(id, tensors_in((args, kwargs)))) - self._alive.keys()
            self._note_results(result, Producer(moment, self._call, place_of_call(func), 0), used, sources)
            for key in older & self._alive.keys():
                self._alive[key].is_new = False
        elif result is None:  # It has changed its first argument, if anything.
            for value in used[:1]:
                value.sources |= sources
        elif used or sources:
            self._recording.reads.append(Read(moment, self._call, used, list(self._alive.values())))
        return result

    def _on_module(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = self._call
        with without_function_modes():
            began = self._next_moment()
            _, sources = self._note_uses((args, kwargs), computes=False)
            call = ModuleCall(name, caller, began, sources=sources)
            self._note_checkpoint(call)
            arguments_before = list(map(id, tree_leaves((args, kwargs))))
        self._recording.calls.append(call)
        self._call = call
        try:
            result = forward(*args, **kwargs)
            with without_function_modes():
                self._note_return(result, call)
                has_changed_arguments = arguments_before != list(map(id, tree_leaves((args, kwargs))))
                if has_changed_arguments or not can_tape(result, (*args, *kwargs.values())):
                    call.is_opaque = False
        finally:
            call.ended = self._next_moment()
            self._call = caller
        return result

    def _next_moment(self) -> int:
        self._moment += 1
        return self._moment

    def _note_return(self, result: Any, call: ModuleCall) -> None:
        assert call.caller
        used, sources = self._note_uses(result, computes=False)
        producer = Producer(self._moment, call, call.name, 0, is_returned_by_module=True)
        for value in self._note_results(result, producer, used, sources, changes_sources=False):
            if value.visible_in is call:
                value.visible_in = call.caller

    def _note_new_buffer(self, name: str, value: torch.Tensor) -> None:
        with without_function_modes():
            self._note_uses(value, computes=False)
        self._recording.tensor_uses.append(TensorUse(name, self._moment, self._call, None))

    def _note_uses(self, arguments: Any, *, computes: bool) -> tuple[list[Value], int]:
        """Return the values among the arguments, and the sources of all of them."""
        values = []
        names = []
        for tensor in tensors_in(arguments):
            name = self._streamed.names.get(tensor)
            value = self._alive.get(id(tensor))
            if name:
                names.append(name)
            elif value is None and tensor.grad_fn:  # Code that no function mode sees has just made it.
                value = self._new_value(tensor, [], self._last_sources)
                value.producers.append(Producer(self._moment - 1, self._call, "", 0))
                value.is_custom = True
            if value:
                value.is_custom |= not name and isinstance(tensor.grad_fn, BackwardCFunction)
                self._note_use(value)
                values.append(value)
        sources = 0
        for value in values:
            sources |= value.sources
        for name in names:
            self._recording.tensor_uses.append(TensorUse(name, self._moment, self._call, sources if computes else None))
        for name in names:
            sources |= self._bits[name]
        return values, sources

    def _note_use(self, value: Value) -> None:
        value.last_use = self._moment
        while value.visible_in.ended:  # It has left that call by some way other than being returned.
            assert value.visible_in.caller
            self._recording.has_shared_a_constant |= not value.sources & FROM_INPUTS
            value.visible_in.is_opaque = False
            value.visible_in = value.visible_in.caller

    def _note_results(
        self, result: Any, producer: Producer, used: list[Value], sources: int, *, changes_sources: bool = True
    ) -> list[Value]:
        values = []
        for position, tensor in enumerate(tensors_in(result)):
            value = self._alive.get(id(tensor))
            if value is None:
                value = self._new_value(tensor, used, sources)
                value.is_new = not producer.is_returned_by_module
            elif changes_sources:
                value.sources |= sources
            value.producers.append(producer._replace(position=position))
            values.append(value)
        return values

    def _new_value(self, tensor: torch.Tensor, parents: list[Value], sources: int) -> Value:
        alive = self._alive
        key = id(tensor)
        value = Value(weakref.ref(tensor, lambda _: alive.pop(key)), users_line(), self._call, sources, parents)
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) or is_fake(tensor)
        value.can_cross = is_plain and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        alive[key] = value
        self._recording.values.append(value)
        return value

    def _note_checkpoint(self, call: ModuleCall) -> None:
        in_checkpoint = [frame for frame in _frames() if frame.f_globals is vars(torch.utils.checkpoint)]
        if not in_checkpoint:
            return
        if in_checkpoint[0] is not self._checkpoint_frame:
            self._checkpoint_frame = in_checkpoint[0]
            self._checkpoints += 1
        call.checkpoint = self._checkpoints
        if any(frame.f_code is torch.utils.checkpoint.CheckpointFunction.forward.__code__ for frame in in_checkpoint):
            call.reentrant_checkpoint = users_line()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
