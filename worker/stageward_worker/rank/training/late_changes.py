"""Finds what a step or an evaluation has changed in outside state that the rehearsal did not see change."""

from collections.abc import Sequence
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
    Saved,
    as_letter,
    is_of_hook,
    is_within,
    may_read,
    save_model,
    save_outside_state,
)
from stageward_worker.rank.training.late_tables import Pieces, is_entry
from stageward_worker.workloads.optimizers import members_of
from stageward_worker.workloads.whole.workload import WholeModelWorkload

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
        whole = [self._workload.model] if isinstance(self._workload, WholeModelWorkload) else []
        self.modules = [module for root in (*whole, *model.layers.values()) for module in root.modules()]
        """All of the model's that this rank has, and last those that it holds."""
        self.has_loss = self._workload.num_layers - 1 in model.layers
        findings = model.context.findings
        self._seen_by_data = set(findings.changed_by_data)
        self._caches_of_data = {location[:-1] for location in findings.changed_by_data}
        tracked = [piece for index in model.layers for piece in findings.outside.get(index, ())]
        self._tracked = {(*piece.path, piece.attribute) if piece.attribute else piece.path for piece in tracked}
        """What the rehearsal has seen this rank's layers change. It is saved with them."""
        self.pieces = Pieces(self._tracked)
        self._made_by_data: set[Path] = set()
        """The pieces that `microbatch` sets if they are missing, and leaves alone after that."""
        self.all_writes: list[Change] = []
        """What the last `find` has chosen from."""

    def find(self, occasion: Occasion, taken: Sequence[Change]) -> list[Change]:
        """Return the changes of the run under way that no finding covers, those of `microbatch` too.

        Those that have been `taken` from other ranks are left out.
        """
        self.all_writes = self._untracked.writes()
        if not self.all_writes:
            return []
        known = {piece.target for piece in self._context.findings.written} | self._seen_by_data
        known.update(change.target for change in taken)
        changes = [change for change in self.all_writes if not self._is_known(change, known)]
        new_targets = {change.target for change in changes if self.pieces.add(change, occasion)}
        new = [change for change in changes if change.target in new_targets]
        if new and self._reads_data():
            self._learn_of_data(occasion)
            self._learn_of_caches(occasion, [change for change in new if not self.is_of_data(change)])
        return changes

    def follow(self, change: Change) -> None:
        """Have the piece saved from now on."""
        piece = self.pieces.piece_of(change)
        if not is_within(piece, self._tracked):
            self._late.follow(piece, is_of_data=piece in self._made_by_data)

    def is_of_data(self, change: Change) -> bool:
        return self._untracked.is_of_data(change)

    def is_made_by_data(self, change: Change) -> bool:
        """Whether any rank gets it by calling `microbatch`."""
        return self.is_of_data(change) or self.pieces.piece_of(change) in self._made_by_data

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

    def is_shared(self, change: Change) -> bool:
        """Whether another rank has the same piece under the same path."""
        return not self._is_of_model(change) and self.concerns_others(change)

    @cached_property
    def _reach(self) -> Reach:
        return reach_of_layers(self._workload, self._model.layers.values())

    @cached_property
    def _reach_of_update(self) -> Reach:
        return save_model(self._updaters(), [self._workload.source], copies_tensors=False).reach

    def _updaters(self) -> list[object]:
        return [*members_of(self._model.optimizer), *members_of(self._model.scheduler)]

    def _is_known(self, change: Change, known: set[Path]) -> bool:
        if is_within(change.location, known) or self._is_of_model(change):
            return True
        if isinstance(change.owner, list):
            return change._replace(key=WHOLE).location in known
        return is_entry(change) and change.path in self._caches_of_data

    def _is_of_model(self, change: Change) -> bool:
        """Whether it is about a module that is looked after elsewhere. One that only the loss uses may not be."""
        sets_a_part = isinstance(change.new, nn.Module | nn.Parameter)
        if not (sets_a_part or change.is_of_buffer or isinstance(change.owner, nn.Module)):
            return False
        if is_within(change.location, self._tracked):
            return True
        return id(change.new) in self._parts_of_model if sets_a_part else change.owner in self._reach

    @cached_property
    def _parts_of_model(self) -> set[int]:
        return {id(part) for module in self.modules for part in (module, *module.parameters(recurse=False))}

    def _reads_data(self) -> bool:
        return 0 in self._model.layers or self.has_loss or self._context.findings.every_stage_asks

    def _learn_of_data(self, occasion: Occasion) -> None:
        """Ask for an earlier micro-batch and then for the last one again, see what that changes, and undo it."""
        before = self._save_outside_state()
        earlier = Occasion(max(1, occasion.step - occasion.is_training), is_training=True)
        changes = []
        for asked, position in ((earlier, 0), (occasion, -1)):
            indices = self._context.microbatches(asked.step, training=asked.is_training)
            if indices:
                changes += self._untracked.changes_by_data(partial(self._ask, asked, indices[position]))
        if any(isinstance(change.new, int | float) for change in before.changes()):
            self._follow_history(changes)
        before.put_back(compare=True)

    def _learn_of_caches(self, occasion: Occasion, changes: Sequence[Change]) -> None:
        """Take the changes back for a moment, and see which of them `microbatch` makes again."""
        if not changes or self._workload.has_dataset:
            return
        before = self._save_outside_state()
        undone = [change.frozen() for change in changes if change.can_be_undone]
        for change in undone:
            change.undo()
        without = self._save_outside_state()
        for index in self._context.microbatches(occasion.step, training=occasion.is_training):
            self._ask(occasion, index)
        made_again = {item.place for change in without.writes() for item in (change, *change.itemized())}
        before.put_back(compare=True)
        for change in undone:  # `before` has neither a hook's state nor a large tensor.
            change.redo()
        of_data = [change for change in changes if change.place in made_again]
        for change in of_data:
            self._note_made_by_data(change)
        if not self._late.can_save_cache(of_data):  # A shard's number must not be saved without the shard.
            for change in of_data:
                self._untracked.take_for_data(change.location)

    def _note_made_by_data(self, change: Change) -> None:
        self._made_by_data.add(self.pieces.piece_of(change))
        table = self.pieces.table_of(change)
        if table:  # Its entries are too many to send, so the ranks that need them have to make their own.
            self._untracked.take_for_data(table)
            self.follow(change)

    def _save_outside_state(self) -> Saved:
        return save_outside_state(self._workload.source, skip=self._model.sharding.parameters.values())

    def _follow_history(self, changes: list[Change]) -> None:
        """A number has not come back, so this is no cache. Save all of it or none, as a part would not fit the rest."""
        if all(as_letter(change, self._untracked, _LARGEST_HISTORY_BYTES) for change in changes):
            for change in changes:
                self._late.follow(change.target, is_of_data=True)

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
