"""Runs one stage's layers of a whole model, and makes what the next stage needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stageward.errors import BadInput
from stageward_worker.private_torch import HOOK_REGISTRIES, own_buffers, own_children, version_of
from stageward_worker.rank.own_forward.leftovers import Leftovers
from stageward_worker.rank.own_forward.loss_changes import LossChanges
from stageward_worker.rank.own_forward.missed_changes import MissedChanges
from stageward_worker.rank.own_forward.others_parts import OthersParts
from stageward_worker.rank.own_forward.outer_buffers import OuterBuffers
from stageward_worker.rank.own_forward.outer_state import OuterState
from stageward_worker.rank.own_forward.own_parts import OwnParts
from stageward_worker.rank.own_forward.part_state import PartStates
from stageward_worker.rank.own_forward.rewinding import PartRewinder
from stageward_worker.rank.own_forward.shared_parts import SharedParts
from stageward_worker.rank.own_forward.stage_walk import LayerHooks, OwnLayers, StageWalk, Stopped
from stageward_worker.rank.own_forward.tape import with_notice, without_notice
from stageward_worker.rank.own_forward.uses import Uses
from stageward_worker.rank.own_forward.walk import watched_modules
from stageward_worker.workloads.whole.chain import ModelChain, ModelLayer
from stageward_worker.workloads.whole.outline import parent_of


class Shared(NamedTuple):
    """What all stages of one model have in common."""

    watched: dict[str, nn.Module]
    all_modules: list[nn.Module]
    outer_modules: dict[str, nn.Module]
    outer_state: OuterState
    part_states: PartStates


@lru_cache(maxsize=1)
def shared_by_stages_of(chain: ModelChain) -> Shared:
    watched = watched_modules(chain)
    parts = [watched[name] for name in chain.outline.parts]
    within_parts = {module for part in parts for module in part.modules()}
    all_modules = list(chain.model.modules())
    outer_modules = {name: module for name, module in chain.model.named_modules() if module not in within_parts}
    outer_state = OuterState(chain.model, [*parts, chain.source], copies_tensors=False)
    part_states = PartStates(dict(zip(chain.outline.parts, parts, strict=True)), outer_modules.values(), chain.source)
    return Shared(watched, all_modules, outer_modules, outer_state, part_states)


class StageForward:
    """The forward of consecutive layers."""

    def __init__(self, layers: Mapping[int, ModelLayer], *, recomputes: bool = False) -> None:
        """`recomputes` says whether any part may have to run again in the backward."""
        self.layers = layers
        self.read_tape_at = 0.0
        """When the last forward was through with the earlier stages' tape, by `time.perf_counter`."""
        chain = layers[min(layers)].stageward_chain
        self.chain = chain
        watched, self._all_modules, outer_modules, self._outer_state, part_states = shared_by_stages_of(chain)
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
        modules = {name: own.get(name, module) for name, module in watched.items()}
        within = {name: list(own[name].modules()) for name in chain.outline.parts if name in own}
        others_parts = {name: watched[name] for name in chain.outline.parts if modules[name] not in held}
        own_parts = {name: watched[name] for name in chain.outline.parts if watched[name] in held}
        self._uses = Uses(chain, layers)
        self._others_parts = OthersParts(chain, list(layers), others_parts, part_states, self._uses)
        self._shared_parts = SharedParts(chain.outline, layers, own_parts, part_states, self._outer_state, self._uses)
        self._missed_changes = MissedChanges(chain.outline, layers, own, self._uses)
        others_outer_modules = {name: module for name, module in outer_modules.items() if module not in held}
        self._others_modules = [*others_parts.values(), *others_outer_modules.values()]
        self._outer_buffers = OuterBuffers(chain, min(layers), others_outer_modules)
        self._own_parts = OwnParts(chain, layers, own, part_states, self._outer_state, self._uses)
        self._leftovers = Leftovers(chain, layers, self._outer_state)
        recomputed = [own[name] for name in within] if recomputes else []
        self.rewinder = PartRewinder(recomputed, [*(watched[name] for name in chain.outline.parts), chain.source])
        self._own = OwnLayers(
            chain,
            layers,
            modules,
            within,
            self._others_parts,
            self._shared_parts,
            self._missed_changes,
            self._outer_buffers,
            self._own_parts,
            self._leftovers,
        )

    def __call__(self, value: Any, hooks: LayerHooks) -> Any:
        """Take the model's arguments or what the last stage has returned. The last stage returns the model's output."""
        first_new_hook = RemovableHandle.next_id
        self.rewinder.renew()
        noticed: list[str] = []
        if min(self.layers):
            value, noticed = without_notice(value)
            self._others_parts.note_changes_by_parts(noticed)
        with (
            self._with_own_modules(),
            self._outer_state.undoing(),
            self._leftovers.guarding(),
            self._with_others_in_own_mode(),
            self._others_parts.leaving(hooks.turn),
            self._shared_parts.comparing(),
            self._missed_changes.watching(is_training=hooks.turn is not None),
            self._own_parts.watching(),
            self._outer_buffers.undoing(),
            self._with_own_buffers(),
        ):
            result = self._run(value, hooks)
            lost_hooks = self._hooks_left_since(first_new_hook)
        self._uses.refuse_loss_of([*self._outer_buffers.lost, *lost_hooks])
        is_last = max(self.layers) == len(self.chain.outline.layers) - 1
        if not self._uses.are_waived:
            self._outer_state.refuse_changes_except(self.chain.outline.outer_changes, has_ended=is_last)
        if is_last:
            return result
        return with_notice(result, {*noticed, *self._own_parts.late_changes()})

    @cached_property
    def loss_changes(self) -> LossChanges:
        return LossChanges(self.chain)

    def _run(self, value: Any, hooks: LayerHooks) -> Any:
        modes = {module: module.training for module in self._all_modules}
        walk = StageWalk(self._own, hooks, modes)
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                return walk.run_on(value)
        except Stopped as stopped:
            for module, mode in modes.items():  # The outer code may have meant to switch back later.
                if module.training != mode:
                    module.training = mode
            return stopped.crossing
        finally:
            self.read_tape_at = walk.read_tape_at

    def _hooks_left_since(self, first_id: int) -> list[str]:
        """Name the new hooks that were meant to outlast the forward, which only the last stage can tell."""
        if RemovableHandle.next_id == first_id or max(self.layers) < len(self.chain.outline.layers) - 1:
            return []
        names = []
        for name, module in self.chain.modules.items():
            for key in HOOK_REGISTRIES:
                registry = vars(module).get(key)
                if isinstance(registry, dict) and max(registry, default=-1) >= first_id:
                    names.append(f"{name}.{key}".removeprefix("."))
        return names

    @contextmanager
    def _with_others_in_own_mode(self) -> Iterator[None]:
        """The modules that this stage does not hold evaluate when it does."""
        is_evaluating = not self.layers[min(self.layers)].training
        others = self._others_modules if is_evaluating else []
        in_training = [module for module in others if module.training]
        for module in in_training:
            module.training = False
        try:
            yield
        finally:
            for module in in_training:
                module.training = True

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
        shared = {name: tensors.current(name) for name, _ in self._loose_buffers if name in self.chain.shared_buffers}
        versions = {name: version_of(buffer) for name, buffer in shared.items()}
        try:
            yield
            for name, buffer in shared.items():
                if tensors.current(name) is not buffer or version_of(buffer) != versions[name]:
                    raise BadInput(
                        f"workload: the forward has begun to change {name}, of which several layers have a copy, as it "
                        "did not change before training. Read and change it in one place, or from the first step on."
                    )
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
