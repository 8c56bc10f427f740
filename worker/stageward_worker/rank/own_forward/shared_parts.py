"""Refuses a change after which the copies of a part would differ, if several stages call it and so hold it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from stageward.spec.checks import Check
from stageward_worker.private_torch import without_function_modes
from stageward_worker.rank.own_forward.calls import not_intercepting
from stageward_worker.rank.own_forward.outer_state import OuterState
from stageward_worker.rank.own_forward.part_state import PartState, PartStates, attribute_at
from stageward_worker.rank.own_forward.uses import MODE, Uses, outermost_first
from stageward_worker.workloads.whole.outline import Outline


class SharedParts:
    """The parts that one stage holds, and another does too."""

    def __init__(
        self,
        outline: Outline,
        layers: Collection[int],
        parts: Mapping[str, nn.Module],
        states: PartStates,
        outer_state: OuterState,
        uses: Uses,
    ) -> None:
        """`parts` are all those that the stage holds."""
        self._outline = outline
        self._states = states
        self._outer_state = outer_state
        self._uses = uses
        self._holders = {name: outline.layers_with(name) for name in parts}
        self._parts = {name: part for name, part in parts.items() if set(self._holders[name]) - set(layers)}
        self._held_earlier = {name for name in self._parts if min(self._holders[name]) < min(layers)}
        self._sees_whole_forward = max(layers) == len(outline.layers) - 1
        self._last_seen: dict[str, tuple[PartState, list[Any]]] = {}
        self._lost: set[str] = set()
        self._switched: set[str] = set()
        """The modes that the outer code has switched, and not back."""

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Run one walk within this."""
        self._lost.clear()
        self._switched.clear()
        with without_function_modes():
            for name in self._parts:
                self._remember(name)
        yield
        with without_function_modes():
            for name in self._parts:
                self._note_outer_code(name)
        self._uses.refuse_loss_of(self._lost | self._switched if self._sees_whole_forward else self._lost)

    def end_tape(self) -> None:
        """The earlier stages have run the outer code up to here too."""
        with not_intercepting(list(self._parts.values())):
            for name in self._parts:
                assigned, _ = self._changes_in(name)
                self._switched ^= _modes_among(assigned)

    def before_call(self, part: str) -> None:
        if part in self._parts:
            with without_function_modes(), not_intercepting([self._parts[part]]):
                self._note_outer_code(part)

    def after_call(self, part: str) -> None:
        """What a part changes in itself is harmless if it is a cache, or if it is never read."""
        if part not in self._parts:
            return
        with without_function_modes(), not_intercepting([self._parts[part]]):
            assigned, in_place = self._changes_in(part)
        for name in outermost_first(assigned | in_place):
            if name in self._outline.changed_anew:
                self._uses.note_change(name, self._holders[part])
            if not self._uses.allows(f"own {name}"):
                raise Check.STATE.refusal(
                    f"workload: {part} has begun to change model.{name}, but several stages call it, and each has a "
                    "copy. Put its calls into one module, so that they stay on one stage."
                )

    def _note_outer_code(self, part: str) -> None:
        """A later stage repeats an assignment, but reads a call of torch from the tape."""
        assigned, in_place = self._changes_in(part)
        modes = _modes_among(assigned)
        self._switched ^= modes
        self._lost |= in_place
        if part in self._held_earlier:
            self._lost |= assigned - modes

    def _changes_in(self, part: str) -> tuple[set[str], set[str]]:
        """Return the attributes that were assigned to since the last look, and the tensors that changed in place."""
        state, marks = self._last_seen[part]
        own = [change for change in state.changes() if not self._outer_state.covers(change)]
        assigned = {attribute_at(change.location, part) for change in own}
        in_place = {name for name, _ in state.tensors_changed_since(marks)}
        self._remember(part)
        return assigned, in_place

    def _remember(self, part: str) -> None:
        state = self._states.now(part)
        self._last_seen[part] = (state, state.marks())


def _modes_among(names: set[str]) -> set[str]:
    return {name for name in names if name.endswith(MODE)}
