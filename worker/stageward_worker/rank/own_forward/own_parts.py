"""Notices what a stage's own parts change as they run, which no other stage repeats.

A part may change what is its alone. The other stages are then told, and refuse to read their copies of it. It may not
change an object that it is passed or that the outer modules have. The rehearsal makes outer code of such a part.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward_worker.private_torch import hooks_by_id, own_buffers, own_parameters
from stageward_worker.rank.own_forward.accesses import READ_BY_EVERY_CALL, Watch, key_of
from stageward_worker.rank.own_forward.calls import PLAIN_VALUES, not_intercepting
from stageward_worker.rank.own_forward.outer_state import OuterState
from stageward_worker.rank.own_forward.part_state import PartState, PartStates, attribute_at
from stageward_worker.rank.own_forward.uses import MODE, Uses, stale_read_in_part
from stageward_worker.rank.own_forward.walk import watched_modules
from stageward_worker.rank.state.objects import ATOMS, Saved, is_same, save_model
from stageward_worker.workloads.whole.chain import ModelChain, ModelLayer
from stageward_worker.workloads.whole.outline import parent_of


class OwnParts:
    """The parts that one stage holds."""

    def __init__(
        self,
        chain: ModelChain,
        layers: Mapping[int, ModelLayer],
        modules: Mapping[str, nn.Module],
        all_states: PartStates,
        outer_state: OuterState,
        uses: Uses,
    ) -> None:
        """`modules` are all those that the stage holds."""
        self._chain = chain
        self._modules = modules
        self._all_states = all_states
        self._outer_state = outer_state
        self._uses = uses
        watched = set(watched_modules(chain).values())
        self._intercepted = {
            part: [module for module in modules[part].modules() if module in watched or module is modules[part]]
            for part in chain.outline.parts
            if part in modules
        }
        self._states: dict[str, PartState] = {}
        self._notes: dict[str, list[tuple[dict[str, Any], str]]] = {}
        """For each part, where the attributes are that it is known to change. Looking at those would be slow."""
        self._late_changes = {index: layer.stageward_late_changes for index, layer in layers.items()}
        self._watch = Watch(modules, self._note_read, self._note_write)
        self._set_on_tape: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run one walk within this. A read on the tape is one that an earlier stage has made of its stale copy."""
        self._set_on_tape.clear()
        for name in self.late_changes():
            self._watch.add(name)
        with self._watch.watching():
            yield

    def late_changes(self) -> set[str]:
        """Return the attributes that the parts have changed, and that the outline does not tell other stages of."""
        return set().union(*self._late_changes.values())

    def end_tape(self) -> None:
        for module in self._watch.watched():
            self._watch.release(module)

    def _note_read(self, name: str) -> None:
        if name not in self._set_on_tape:
            raise stale_read_in_part(name)

    def _note_write(self, name: str) -> None:
        self._set_on_tape.add(name)

    @contextmanager
    def checking(self, part: str, layer: int, arguments: Sequence[Any]) -> Iterator[None]:
        """Call a part within this."""
        if self._uses.are_waived or part not in self._modules:
            yield
            return
        is_last_layer = layer == len(self._chain.outline.layers) - 1
        passed = None if is_last_layer or _are_plain(arguments) else self._save_arguments(arguments)
        passed_fields = [(value, _plain_fields(value)) for value in passed.objects()] if passed else []
        with self._without_notes(part):
            state = self._state_of(part)
            marks = state.marks()
        first_new_hook = RemovableHandle.next_id
        yield
        self._refuse_hooks_since(first_new_hook, part)
        with self._without_notes(part):
            changed = [(attribute_at(change.location, part), change.owner) for change in state.changes()]
            changed += state.tensors_changed_since(marks)
        for name, owner in changed:
            if not name.endswith(MODE):
                self._refuse_if_shared(part, name, owner)
                self._note_change(part, layer, name)
        if passed and not passed.has_same_contents():
            for change in passed.changes():
                if not isinstance(change.owner, torch.Tensor):
                    raise self._refusal(part, f"a {type(change.owner).__name__} that it is passed")
        for value, fields in passed_fields:
            if not is_same(fields, _plain_fields(value)):
                raise self._refusal(part, f"a {type(value).__name__} that it is passed")

    def _state_of(self, part: str) -> PartState:
        """Another stage's copy has placeholders for the parameters and the buffers, so those need no look."""
        if part in self._states:
            self._states[part] = self._states[part].renewed()
        else:
            module = self._modules[part]
            registries = [registry(inner) for inner in module.modules() for registry in (own_parameters, own_buffers)]
            skip = [self._chain.source, *self._all_states.outer_modules, *registries]
            self._states[part] = PartState.of(part, save_model(module, skip, copies_tensors=False))
        return self._states[part]

    def _save_arguments(self, arguments: Sequence[Any]) -> Saved:
        modules = [argument for argument in arguments if isinstance(argument, nn.Module)]
        return save_model(tuple(arguments), [self._chain.source, *modules], copies_tensors=False)

    def _refuse_hooks_since(self, first_id: int, part: str) -> None:
        """All new hooks on modules are removed when the forward ends."""
        if RemovableHandle.next_id == first_id or not self._uses.are_checked:
            return
        for name, module in self._modules[part].named_modules(prefix=part):
            if any(max(registry) >= first_id for registry in hooks_by_id(module)):
                raise Check.STATE.refusal(
                    f"workload: {part} has begun to leave a hook on {name}, which would not last to the next "
                    "micro-batch. Register it when the model is built, and let it test a flag."
                )

    def _refuse_if_shared(self, part: str, name: str, owner: object) -> None:
        """The rehearsal has compared the copies of what it has seen change in an object of several parts."""
        outline = self._chain.outline
        layers = {layer for other in self._all_states.parts_with(owner) for layer in outline.layers_with(other)}
        is_in_other_layers = bool(layers - set(outline.layers_with(part)))
        if self._outer_state.has(owner) or (is_in_other_layers and not self._uses.allows(f"shared {name}")):
            raise self._refusal(part, f"model.{name}")

    def _note_change(self, part: str, layer: int, name: str) -> None:
        if key_of(name) in READ_BY_EVERY_CALL:
            return
        outline = self._chain.outline
        if outline.harmless_uses is None:
            outline.changed_by_parts = sorted({*outline.changed_by_parts, name})
        elif name not in outline.changed_by_parts:
            self._late_changes[layer].add(name)
        module = self._modules.get(parent_of(name))
        if module is not None and not isinstance(module, torch.jit.ScriptModule):
            self._notes.setdefault(part, []).append((vars(module), key_of(name)))

    @contextmanager
    def _without_notes(self, part: str) -> Iterator[None]:
        notes = [(holder, key, holder.pop(key)) for holder, key in self._notes.get(part, ()) if key in holder]
        try:
            with not_intercepting(self._intercepted[part]):
                yield
        finally:
            for holder, key, value in notes:
                holder[key] = value

    def _refusal(self, part: str, what: str) -> BadInput:
        code = inspect.unwrap(self._modules[part].__class__.forward).__code__
        return Check.STATE.refusal(
            f"workload: {part} ({code.co_filename}:{code.co_firstlineno}) changes {what}, but other stages have their "
            "own copies of that. Let the block return the value, or write the model as a chain of layers."
        )


def _plain_fields(value: object) -> tuple[tuple[str, Any], ...]:
    """Return an object's numbers, flags and texts, which is all that is followed in that of an installed library."""
    if isinstance(value, torch.Tensor | nn.Module):
        return ()
    return tuple((key, field) for key, field in getattr(value, "__dict__", {}).items() if isinstance(field, ATOMS))


def _are_plain(values: Sequence[Any]) -> bool:
    """Whether nothing in them can change, other than within a tensor."""
    return all(
        type(value) in PLAIN_VALUES or isinstance(value, torch.Tensor) or (type(value) is tuple and _are_plain(value))
        for value in values
    )
