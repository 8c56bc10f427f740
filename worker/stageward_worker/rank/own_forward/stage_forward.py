"""Runs one stage's layers of a whole model, and makes what the next stage needs."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import nn

from stageward.spec.checks import Check
from stageward_worker.private_torch import own_buffers, own_children, without_function_modes
from stageward_worker.rank.own_forward.calls import name_of, place_of_call, tensors_in, uses_values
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
        self._held: dict[str, nn.Module] = {}
        """Tensor parallelism replaces modules in the layers, so these need not be the model's."""
        self._loose_buffers: list[tuple[str, dict[str, Any]]] = []
        """The name of each buffer that lies in none of those, and where its layer has it."""
        for index, layer in layers.items():
            outlined = chain.outline.layers[index]
            self._held |= {name: layer.get_submodule(name) for name in outlined.modules}
            for name in filterfalse(chain.tensors.is_parameter, outlined.tensors):
                self._loose_buffers.append((name, own_buffers(layer.get_submodule(parent_of(name)))))
        own = dict(pair for name, module in self._held.items() for pair in module.named_modules(prefix=name))
        held = set(own.values())
        self.modules = {name: own.get(name, module) for name, module in watched.items()}
        self.modules_within = {name: list(own[name].modules()) for name in chain.outline.parts if name in own}
        self._others_parts = [watched[name] for name in chain.outline.parts if self.modules[name] not in held]
        self._others_outer_modules = [module for module in outer_modules if module not in held]

    def __call__(self, value: Any, hooks: LayerHooks) -> Any:
        """Take the model's arguments or what the last stage has returned. The last stage returns the model's output."""
        with self._with_own_modules(), self._outer_state.undoing(), self._leaving_others(), self._with_own_buffers():
            result = self._run(value, hooks)
        if Check.STATE not in self.chain.job.waive:
            self._outer_state.refuse_changes_except(self.chain.outline.harmless_changes)
        return result

    def _run(self, value: Any, hooks: LayerHooks) -> Any:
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
    def _leaving_others(self) -> Iterator[None]:
        """Undo what the outer code sets on the modules that this stage does not hold. They follow its mode, too."""
        registries: list[dict[str, Any]] = [vars(part) for part in self._others_parts]
        registries += filter(None, map(own_buffers, self._others_outer_modules))
        contents = list(map(dict, registries))
        is_evaluating = not self.layers[min(self.layers)].training
        others = [*self._others_parts, *self._others_outer_modules] if is_evaluating else []
        in_training = [module for module in others if module.training]
        for module in in_training:
            module.training = False
        try:
            yield
        finally:
            for module in in_training:
                module.training = True
            for registry, content in zip(registries, contents, strict=True):
                registry.clear()
                registry.update(content)

    @contextmanager
    def _with_own_modules(self) -> Iterator[None]:
        usual = {name: self._replace(name, module) for name, module in self._held.items()}
        try:
            yield
        finally:
            for name, module in usual.items():
                self._replace(name, module)

    @contextmanager
    def _with_own_buffers(self) -> Iterator[None]:
        """Put the layers' loose buffers into the model, and afterwards take back what it has in their place."""
        tensors = self.chain.tensors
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

    def _replace(self, name: str, module: Any) -> Any:
        """Put a module into the model, and return the one that was there."""
        parent, _, key = name.rpartition(".")
        children = own_children(self.chain.model.get_submodule(parent))
        usual = children[key]
        children[key] = module
        return usual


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
            return self._tape.read(source)
        forward = self._stage.layers[self._layer].stageward_compiled.get(name, forward)
        modes = [(module, module.training) for module in self._stage.modules_within.get(name, ())]
        result = self._hooks.call_part(self._layer, self._modules[name], forward, call)
        self._modes |= {module: module.training for module, mode in modes if module.training != mode}
        if self._layer < self._final:
            self._tape.write(source, result)
        return result
