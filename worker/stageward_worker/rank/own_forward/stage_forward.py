"""Runs one stage's layers of a whole model, and makes what the next stage needs."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward_worker.private_torch import own_buffers, own_children, without_function_modes
from stageward_worker.rank.own_forward.calls import name_of, place_of_call, tensors_in
from stageward_worker.rank.own_forward.outer_state import OuterState
from stageward_worker.rank.own_forward.tape import Crossing, Source, Tape, Untapeable
from stageward_worker.rank.own_forward.walk import Call, LayerWalk, watched_modules
from stageward_worker.workloads.whole.chain import ModelChain, ModelLayer
from stageward_worker.workloads.whole.outline import parent_of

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


class _Shared(NamedTuple):
    """What all stages of one model have in common."""

    watched: dict[str, nn.Module]
    all_modules: list[nn.Module]
    outer_modules: list[nn.Module]
    outer_state: OuterState


@lru_cache(maxsize=1)
def _shared_by_stages_of(chain: ModelChain) -> _Shared:
    watched = watched_modules(chain)
    parts = [watched[name] for name in chain.outline.parts]
    within_parts = {module for part in parts for module in part.modules()}
    all_modules = list(chain.model.modules())
    outer_modules = [module for module in all_modules if module not in within_parts]
    outer_state = OuterState(chain.model, [*parts, chain.source], copies_tensors=False)
    return _Shared(watched, all_modules, outer_modules, outer_state)


class StageForward:
    """The forward of consecutive layers."""

    def __init__(self, layers: Mapping[int, ModelLayer]) -> None:
        self.layers = layers
        self.went_live_at = 0.0
        """When the last forward was through with the earlier stages' tape, by `time.perf_counter`."""
        self.chain = chain = layers[min(layers)].stageward_chain
        watched, self._all_modules, outer_modules, self._outer_state = _shared_by_stages_of(chain)
        own = {name: module for layer in layers.values() for name, module in layer.named_modules()}
        outlined = [chain.outline.layers[index] for index in layers]
        held = {module for layer in outlined for name in layer.modules for module in own[name].modules()}

        # Tensor parallelism replaces modules in the layer, and moving a layer to its device replaces its buffers.
        self.modules = {name: own[name] if own.get(name) in held else module for name, module in watched.items()}
        self.modules_within = {name: list(own[name].modules()) for name in chain.outline.parts if name in own}
        self._replaced = {name: own[name] for layer in outlined for name in layer.modules}
        self._loose_buffers = [
            (name, own_buffers(own[parent_of(name)] if "." in name else layers[index]))
            for index, layer in zip(layers, outlined, strict=True)
            for name in layer.tensors
            if not chain.tensors.is_parameter(name)
        ]
        self._others_parts = [watched[name] for name in chain.outline.parts if self.modules[name] not in held]
        self._others_outer_modules = [module for module in outer_modules if module not in held]

    def __call__(self, value: Any, hooks: LayerHooks) -> Any:
        """Take the model's arguments or what the last stage has returned. The last stage returns the model's output."""
        with self._outer_state.undoing(), self._leaving_others_as_found(), self._with_own_layers():
            modes = {module: module.training for module in self._all_modules}
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled()):
                    return _StageWalk(self, hooks, modes).run_on(value)
            except _Stopped as stopped:
                for module, mode in modes.items():  # The outer code may have meant to switch back later.
                    if module.training != mode:
                        module.training = mode
                return stopped.crossing

    @contextmanager
    def _leaving_others_as_found(self) -> Iterator[None]:
        """Undo what the outer code sets on the modules that this stage does not hold. They follow its mode, too."""
        registries: list[dict[str, Any]] = [vars(part) for part in self._others_parts]
        registries += filter(None, map(own_buffers, self._others_outer_modules))
        contents = list(map(dict, registries))
        if not self.layers[min(self.layers)].training:
            for module in [*self._others_parts, *self._others_outer_modules]:
                vars(module)["training"] = False
        try:
            yield
        finally:
            for registry, content in zip(registries, contents, strict=True):
                registry.clear()
                registry.update(content)

    @contextmanager
    def _with_own_layers(self) -> Iterator[None]:
        """Put the layers' modules and buffers into the model, and afterwards take back the buffers as they are then."""
        tensors = self.chain.tensors
        for name, module in self._replaced.items():
            own_children(self.chain.model.get_submodule(parent_of(name)))[name.rpartition(".")[2]] = module
        before = [tensors.current(name) for name, _ in self._loose_buffers]
        for name, buffers in self._loose_buffers:
            tensors.put(name, buffers[name.rpartition(".")[2]])
        try:
            yield
        finally:
            for name, buffers in self._loose_buffers:
                buffers[name.rpartition(".")[2]] = tensors.current(name)
            for (name, _), buffer in zip(self._loose_buffers, before, strict=True):
                tensors.put(name, buffer)


class _Stopped(BaseException):
    """Ends the forward where the next stage begins. It is no `Exception`, which the model might catch."""

    def __init__(self, crossing: Crossing) -> None:
        self.crossing = crossing


class _StageWalk(LayerWalk):
    """Reads the tape up to the stage's first layer, and from there on computes and writes it."""

    _tape: Tape

    def __init__(self, stage: StageForward, hooks: LayerHooks, modes: dict[nn.Module, bool]) -> None:
        """`modes` are those to go back to if the forward is stopped. What a part switches itself is to last."""
        super().__init__(stage.chain, stage.modules, hooks.seed)
        self._stage = stage
        self._hooks = hooks
        self._modes = modes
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
        output = self.run(value)
        with without_function_modes():
            self._hooks.after(self._final, output)
        return output

    def _begin_layer(self) -> None:
        if self._layer == self._first:
            self._tape.end_reading()
            self._stage.went_live_at = time.perf_counter()
        if self._layer >= self._first:
            self._hooks.before(self._layer)
        super()._begin_layer()

    def _end_layer(self, in_use: Any) -> None:
        if self._layer >= self._first:
            self._hooks.after(self._layer, self._tape.made_in(self._layer))
        if self._layer == self._last:
            self._is_in_outer_code = False  # What the model does as it unwinds is not taped.
            raise _Stopped(self._tape.crossing(self._layer, in_use))

    def _call_torch(self, function: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call
        if self._layer == self._final:
            return function(*args, **kwargs)
        source = Source(name_of(function), place_of_call(function), self._layer, (*args, *kwargs.values()))
        if self._layer < self._first and (self._tape.next_name() == source.name or tensors_in(call)):
            return self._tape.read(source)
        result = function(*args, **kwargs)
        if self._layer < self._first:
            return self._tape.read(source) if tensors_in(result) else result
        if tensors_in(source.arguments[:1]) or tensors_in(result) or tensors_in(call):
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
            return self._tape.read(source)
        forward = self._stage.layers[self._layer].stageward_compiled.get(name, forward)
        modes = [(module, module.training) for module in self._stage.modules_within.get(name, ())]
        result = self._hooks.call_part(self._layer, self._modules[name], forward, call)
        self._modes |= {module: module.training for module, mode in modes if module.training != mode}
        if self._layer < self._final:
            self._tape.write(source, result)
        return result
