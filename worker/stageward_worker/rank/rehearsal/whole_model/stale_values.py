"""Finds out whether the layers use what a forward leaves behind, even if that has no effect on the result yet.

A stage lacks such a value. `weight * block.previous` matches the model all the same while the weight is 0, as in a
warm-up. So the stages are given NaN in its place, which no weight can hide.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn

from stageward.spec.checks import Check
from stageward_worker.private_torch import tree_leaves, tree_map
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.own_forward import outer_state, uses
from stageward_worker.rank.own_forward.part_state import attribute_at
from stageward_worker.rank.own_forward.stale_fields import StandIn, with_stand_ins
from stageward_worker.rank.rehearsal.whole_model.carry_over import outer_state_of
from stageward_worker.rank.rehearsal.whole_model.comparison import layers_losses
from stageward_worker.rank.rehearsal.whole_model.runs import Case, ModelRuns
from stageward_worker.rank.state.objects import Change, Location
from stageward_worker.tensors.fingerprints import differ, fingerprints
from stageward_worker.workloads.whole.outline import parent_of

_POISONS = (math.nan, math.inf)
"""A count that is held against a threshold shows with one of the two."""


class StaleValues:
    """What the first case's forward leaves behind, and a stage may come across. The layers have to match the model."""

    def __init__(self, runs: ModelRuns, cases: Sequence[Case]) -> None:
        self._runs = runs
        self._cases = cases
        self._chain = runs.workload.chain
        self._outer = outer_state_of(runs, self._chain.outline)
        self._tolerance = tolerance_for(runs.context.device.type, runs.context.job.precision)
        may_be_any = self._chain.outline.harmless_changes or self._chain.uses_of_others
        self._left = self._find_left() if may_be_any else []

    def refuse_dependence(self) -> None:
        """The second case tells a cache whose key has changed, and the first one a key that has been poisoned."""
        suspects = self._other_than_caches()
        usual = self._losses_with([]) if suspects else None
        if usual is None:
            return
        for poison in _POISONS:
            if self._agree(usual, self._losses_with(suspects, poison)):
                continue
            for change in suspects:
                losses = self._losses_with([change], poison)
                if losses and not any(self._agree([one], [other]) for one, other in zip(usual, losses, strict=True)):
                    cure = outer_state.CURE if self._outer.covers(change) else uses.CURE
                    raise Check.STATE.refusal(
                        f"workload: the forward depends on {change}, though with no effect yet, and a stage would lack "
                        f"the value that a plain loop has there. {cure}"
                    )

    def unread_fields(self) -> list[Location]:
        """Return the fields in which a stand-in makes no difference, and which the forward sets all the same."""
        fields = [self._outer.location_of(change) for change in self._left if self._is_field(change)]
        usual = self._losses_without([]) if fields else None
        if usual is None:
            return []
        if not self._agree(usual, self._losses_without(fields)):
            fields = [field for field in fields if self._agree(usual, self._losses_without([field]))]
        return self._set_again(fields) if fields else []

    def _set_again(self, fields: list[Location]) -> list[Location]:
        """A forward that sets a field only if it is None would take the stand-in for a value."""
        with self._runs.undoing(), with_stand_ins(fields, self._outer):
            self._runs.record_and_leave(self._cases[0])
        changes = self._runs.state.changes
        left_alone = {self._outer.location_of(change) for change in changes if isinstance(change.new, StandIn)}
        return [field for field in fields if field not in left_alone]

    def _find_left(self) -> list[Change]:
        """What `microbatch` leaves in the model is there on every stage."""
        with self._runs.undoing():
            for case in self._cases:
                self._runs.data(case)
        from_data = {change.place for change in self._runs.state.changes}
        left = filter(self._may_be_read, self._left_by(self._cases[:1]))
        return [change for change in left if change.place not in from_data]

    def _left_by(self, cases: Sequence[Case]) -> list[Change]:
        with self._runs.undoing():
            for case in cases:
                self._runs.record_and_leave(case)
        return self._runs.state.changes

    def _may_be_read(self, change: Change) -> bool:
        """Only the reads of modules' attributes have been watched."""
        if self._outer.covers(change) and not isinstance(change.owner, nn.Module):
            return True
        return f"stale {attribute_at(change.location)}" in self._chain.uses_of_others

    def _is_field(self, change: Change) -> bool:
        """Whether it is an attribute or a named item of an outer object, other than a module."""
        has_name = isinstance(change.key, str) and change.location[-1] == change.key
        return has_name and self._outer.covers(change) and not isinstance(change.owner, nn.Module)

    def _other_than_caches(self) -> list[Change]:
        """A cache has the same numbers whichever forwards have filled it. But a part's stays empty on other stages."""
        suspects = [change for change in self._left if any(map(_can_be_poisoned, tree_leaves(change.new)))]
        if not suspects:
            return []
        others = {change.place: [] if self._outer.covers(change) else [change.old] for change in suspects}
        for change in [*self._left_by(self._cases[1:2]), *self._left_by(self._cases[:2])]:
            others.get(change.place, []).append(change.new)
        return [
            change for change in suspects if any(self._conflict(change.new, other) for other in others[change.place])
        ]

    def _conflict(self, one: Any, other: Any) -> bool:
        """Whether two values differ where both have numbers."""
        for pair in zip(tree_leaves(one), tree_leaves(other), strict=False):
            if all(map(_can_be_poisoned, pair)):
                first, second = _overlap(*(torch.as_tensor(leaf).detach() for leaf in pair))
                if differ(fingerprints(first), fingerprints(second), self._tolerance):
                    return True
        return False

    def _losses_with(self, poisoned: Sequence[Change], poison: float = math.nan) -> list[float] | None:
        """Run the layers on what has been left. Those that hold a part have their own values of it."""
        places = {change.place for change in poisoned}

        def prepare(layer: int) -> None:
            for change in self._left:
                if not self._is_kept_by(layer, change):
                    fill = partial(_poisoned, poison) if change.place in places else _copied
                    change.with_value(tree_map(fill, change.new)).redo()

        return self._try([], self._cases[:2], prepare)

    def _is_kept_by(self, layer: int, change: Change) -> bool:
        if self._outer.covers(change):
            return False
        return layer in self._chain.outline.layers_with(parent_of(attribute_at(change.location)))

    def _losses_without(self, fields: list[Location]) -> list[float] | None:
        return self._try(fields, self._cases, lambda layer: None)

    def _try(self, fields: list[Location], cases: Sequence[Case], prepare: Callable[[int], None]) -> list[float] | None:
        """Return the layers' losses, or None if the forward cannot go on with the values that it has been given."""
        modes = [list(group) for _, group in groupby(cases, lambda case: case.batch.training)]
        try:
            with self._trial_outline(fields):
                return [loss for in_one_mode in modes for loss in layers_losses(self._runs, in_one_mode, prepare)]
        except Exception:
            return None

    @contextmanager
    def _trial_outline(self, fields: list[Location]) -> Iterator[None]:
        """Nothing that the stages note in a trial is to last."""
        chain = self._chain
        outline = chain.outline
        seen = set(chain.uses_of_others)
        chain.outline = outline.model_copy(update={"unread_fields": fields}, deep=True)
        try:
            yield
        finally:
            chain.outline = outline
            chain.uses_of_others = seen

    def _agree(self, usual: list[float], losses: list[float] | None) -> bool:
        if losses is None:
            return False
        pairs = zip(usual, losses, strict=True)
        return all(math.isclose(one, other, rel_tol=self._tolerance) for one, other in pairs)


def _can_be_poisoned(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and value.layout == torch.strided and not value.is_nested
    return isinstance(value, int | float) and not isinstance(value, bool)


def _poisoned(poison: float, value: Any) -> Any:
    if not _can_be_poisoned(value):
        return value
    return torch.full_like(value, poison) if isinstance(value, torch.Tensor) else poison


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _overlap(one: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the corner that both have, as a table that has grown does with its earlier self."""
    corner = tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape, strict=False))
    return one[corner], other[corner]
