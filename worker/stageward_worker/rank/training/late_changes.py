"""Finds what a step or an evaluation has changed in outside state that the rehearsal did not see change."""

from collections import defaultdict
from functools import cached_property, partial
from typing import NamedTuple

from torch import nn

from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.model.tracking import reach_of_layers
from stageward_worker.rank.state.objects import (
    WHOLE,
    Change,
    LateState,
    Path,
    Reach,
    as_letter,
    is_of_hook,
    is_within,
    may_read,
    save_model,
    save_outside_state,
)
from stageward_worker.workloads.optimizers import members_of
from stageward_worker.workloads.whole.workload import WholeModelWorkload

_MOST_OCCASIONS = 8
_MOST_PARTS = 64
"""A global or an attribute that changes in more parts, or in new ones more often, is a table: a cache, or a log."""
_LARGEST_HISTORY_BYTES = 4 << 10


class Occasion(NamedTuple):
    """A training step, or the evaluation after it."""

    step: int
    is_training: bool

    def __str__(self) -> str:
        return f"step {self.step}" if self.is_training else f"the evaluation after step {self.step}"


class LateChanges:
    """Tells the changes that the layers and the loss make from those that `microbatch` makes."""

    def __init__(self, model: Model, late: LateState) -> None:
        self._model = model
        self._context = model.context
        self._workload = model.context.workload
        self._late = late
        self._untracked = late.untracked
        self.has_loss = self._workload.num_layers - 1 in model.layers
        findings = model.context.findings
        self._seen_by_data = set(findings.changed_by_data)
        self._containers = {piece.path for pieces in findings.outside.values() for piece in pieces}
        self._containers.update(location[:-1] for location in findings.changed_by_data)
        """The objects that the rehearsal has seen change."""
        self._parts: dict[Path, dict[Path, Occasion]] = defaultdict(dict)
        """For each global and each attribute of the workload: what has changed in it, and when it first did."""

    def find(self, occasion: Occasion) -> list[Change]:
        """Return the changes of the run under way that no finding covers, those of `microbatch` too."""
        writes = self._untracked.writes()
        if not writes:
            return []
        known = {piece.target for piece in self._context.findings.written} | self._seen_by_data
        changes = [change for change in writes if not self._is_known(change, known)]
        new = [change for change in changes if not self._has_seen(change) and self._admit(change, occasion)]
        if new:
            self._learn_of_data(occasion)
        return list(filter(self._has_seen, changes))

    def is_of_data(self, change: Change) -> bool:
        return self._untracked.is_of_data(change)

    def is_in_reach(self, change: Change) -> bool:
        """Whether this rank's layers, its optimizer or its scheduler can get at it."""
        return any(may_read(reach, change, self._workload.source) for reach in (self._reach, self._reach_of_update))

    def can_data_reach_model(self) -> bool:
        """A `microbatch` that can reach a module or an optimizer may change it in any step, as to end a warm-up."""
        modules = [module for layer in self._model.layers.values() for module in layer.modules()]
        return not self._workload.has_dataset and any(map(self._untracked.path_of, [*modules, *self._updaters()]))

    def concerns_others(self, change: Change) -> bool:
        """The model's own state does not: in another process, its path may lead to that of another layer."""
        if is_of_hook(change):
            return False
        if self.is_of_data(change):
            return True
        if not (self.has_loss or self.is_in_reach(change)):  # It is a cache of the data's that only grows.
            return False
        if change.owner is self._workload.source:
            return True
        if isinstance(self._workload, WholeModelWorkload):
            return change.owner not in self._reach
        assert self._model.common_objects
        return change.owner in self._model.common_objects.reach or change.owner not in self._reach

    @cached_property
    def _reach(self) -> Reach:
        return reach_of_layers(self._workload, self._model.layers.values())

    @cached_property
    def _reach_of_update(self) -> Reach:
        return save_model(self._updaters(), [self._workload.source], copies_tensors=False).reach

    def _updaters(self) -> list[object]:
        return [*members_of(self._model.optimizer), *members_of(self._model.state.scheduler)]

    def _is_known(self, change: Change, known: set[Path]) -> bool:
        if _is_of_module(change) or is_within(change.location, known):
            return True
        if isinstance(change.owner, list):
            return change._replace(key=WHOLE).location in known
        is_entry = isinstance(change.owner, dict) and not isinstance(change.key, str)
        return is_entry and change.path in self._containers

    def _has_seen(self, change: Change) -> bool:
        return change.target in self._parts[change.target[:2]]

    def _admit(self, change: Change, occasion: Occasion) -> bool:
        """Follow it from now on, unless it is one more entry of a table."""
        parts = self._parts[change.target[:2]]
        if len(parts) >= _MOST_PARTS or len({occasion, *parts.values()}) > _MOST_OCCASIONS:
            return False
        parts[change.target] = occasion
        return True

    def _learn_of_data(self, occasion: Occasion) -> None:
        """Ask for an earlier micro-batch and then for the last one again, see what that changes, and undo it."""
        if not (0 in self._model.layers or self.has_loss or self._context.findings.every_stage_asks):
            return
        before = save_outside_state(self._workload.source, skip=self._model.sharding.parameters.values())
        earlier = Occasion(max(1, occasion.step - occasion.is_training), is_training=True)
        changes = []
        for asked, position in ((earlier, 0), (occasion, -1)):
            indices = self._context.microbatches(asked.step, training=asked.is_training)
            if indices:
                changes += self._untracked.changes_by_data(partial(self._ask, asked, indices[position]))
        if any(isinstance(change.new, int | float) for change in before.changes()):
            self._follow_history(changes)
        before.put_back(compare=True)

    def _follow_history(self, changes: list[Change]) -> None:
        """A number has not come back, so this is no cache. Save all of it or none, as a part would not fit the rest."""
        if all(as_letter(change, self._untracked, _LARGEST_HISTORY_BYTES) for change in changes):
            for change in changes:
                self._late.follow(change.target)

    def _ask(self, occasion: Occasion, index: int) -> None:
        step, is_training = occasion
        self._context.seeds.all_for("data", step if is_training else 0, index)
        try:
            if is_training:
                self._workload.microbatch(step, index)
            else:
                self._workload.eval_microbatch(index)
        except Exception as error:  # Its earlier data may be gone, which matters only to a recovery.
            raise_if_internal(error)


def _is_of_module(change: Change) -> bool:
    sets_a_part = isinstance(change.new, nn.Module | nn.Parameter)
    return change.is_of_buffer or isinstance(change.owner, nn.Module) or sets_a_part
