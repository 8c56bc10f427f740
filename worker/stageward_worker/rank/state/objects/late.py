"""Outside state that is first seen to change in training, and so has to be saved though no layer's tracker has it."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from stageward.spec.checks import Check
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.hooks import AddedHooks
from stageward_worker.rank.state.objects.late_values import pack_cache, pack_late
from stageward_worker.rank.state.objects.outside import all_roots
from stageward_worker.rank.state.objects.packing import Packed, UnknownObject
from stageward_worker.rank.state.objects.paths import Path, is_within
from stageward_worker.rank.state.objects.saved import ids_of
from stageward_worker.rank.state.objects.stale_state import Written
from stageward_worker.rank.state.objects.trackers import MayLose, Tracker
from stageward_worker.rank.state.objects.untracked import LIMITS, UntrackedState


class LateState:
    """The pieces that training has added to those that the rehearsal found, with their values.

    A rank that takes over any of this one's layers gets them all, since nobody knows which layer needs them.
    """

    def __init__(
        self,
        source: object,
        skip: Iterable[object],
        untracked: UntrackedState,
        hooks: AddedHooks,
        written: list[Written],
        device: torch.device,
        may_lose: MayLose,
    ) -> None:
        """`written` is the list from which the stages take their stand-ins."""
        self.untracked = untracked
        self.hooks = hooks
        self._written = written
        self._found_in_rehearsal = len(written)
        self._since_built = Tracker(all_roots(source), ids_of(skip), LIMITS, device, may_lose)
        self._targets = untracked.followed
        self._of_data: set[Path] = set()
        """Those of the targets that `microbatch` sets."""
        self.unsent = list(written)
        """The pieces whose values do not come when a step ends either, and so are stale for the update too."""
        self._of_evaluation: list[Change] = []
        self.asks_for_data = False
        """Whether `microbatch` may leave something that this rank's layers or its optimizer read."""

    def follow(self, target: Path, *, is_of_data: bool = False) -> None:
        self._targets.add(target)
        if is_of_data:
            self._of_data.add(target)

    def can_save_cache(self, changes: Collection[Change]) -> bool:
        return pack_cache(self._since_built, changes) is not None

    def mark_stale(self, pieces: Sequence[Written], *, are_sent: bool) -> bool:
        """Give them stand-ins on the stages that they do not trust. Return whether any is new."""
        if not are_sent:
            self.note_unsent(pieces)
        new = [piece for piece in pieces if piece not in self._written]
        self._written += new
        return bool(new)

    def note_unsent(self, pieces: Sequence[Written]) -> None:
        self.unsent += [piece for piece in pieces if piece not in self.unsent]

    def since_built(self, targets: Collection[Path]) -> list[Change]:
        return list(map(self.untracked.spare_copies.since_built, self._changes_to(targets, compare=True)))

    @contextmanager
    def as_built(self, pieces: Iterable[Written]) -> Iterator[None]:
        """Give the pieces their first values for a while."""
        changes = [change.frozen() for change in self.since_built({piece.target for piece in pieces})]
        for change in changes:
            change.undo()
        yield
        for change in changes:
            if change.can_be_undone:
                change.redo()

    def undo_step(self) -> None:
        """A step that is cut short may have begun to change more than is followed."""
        if not self.untracked.is_within_step:
            return
        for change in self.untracked.writes():
            if is_within(change.target, self._targets) or not self.untracked.is_of_data(change):
                change.undo()
        self.hooks.go_back()

    def end_evaluation(self) -> None:
        """Its changes can be undone until the next commit, as a recovery may evaluate again."""
        self._of_evaluation = self._followed_writes()
        self.untracked.end_step()

    def undo_evaluation(self) -> None:
        """Undo the step first."""
        for change in self._of_evaluation:
            change.undo()
        if self._of_evaluation:
            self.forget()

    def forget(self) -> None:
        """Give up going back."""
        self._of_evaluation = []
        self.untracked.end_step()

    def pack(self, *, compare: bool) -> dict[str, Any]:
        """Return nothing for an ordinary job. Checkpoints hold the result, so it names no class of Stageward's."""
        stale = [tuple(piece) for piece in self._written[self._found_in_rehearsal :]]
        if not (self._targets or stale or self.asks_for_data or self.hooks.committed):
            return {}
        values, left_out = pack_late(self._since_built, self._changes_to(self._targets, compare=compare), self._of_data)
        self._targets -= left_out
        return {
            "targets": sorted(self._targets),
            "of_data": sorted(self._of_data),
            "values": values,
            "stale": stale,
            "unsent": [tuple(piece) for piece in self.unsent[self._found_in_rehearsal :]],
            "asks": self.asks_for_data,
            "hooks": self.hooks.committed,
        }

    def restore(self, parts: Sequence[dict[str, Any]]) -> None:
        """Take what has been saved with this rank's layers, which other ranks may have held."""
        self.forget()
        self._go_back_to_built(restored={path for part in parts for path, _, _ in part["values"]})
        self.hooks.restore({index: count for part in parts for index, count in part["hooks"].items()})
        for part in parts:
            self._targets.update(part["targets"])
            self._of_data.update(part["of_data"])
            self.asks_for_data |= part["asks"]
            for packed in part["values"]:
                self._apply(packed)
            self.mark_stale([Written(*piece) for piece in part["stale"]], are_sent=True)
            self.mark_stale([Written(*piece) for piece in part["unsent"]], are_sent=False)
        self.untracked.note_restored()

    def _go_back_to_built(self, restored: Container[Path]) -> None:
        for change in map(self.untracked.spare_copies.since_built, self._changes_to(self._targets, compare=False)):
            if not (change.can_be_undone or change.path in restored or is_within(change.target, self._of_data)):
                raise Check.STATE.refusal(
                    f"workload: {change} has changed for the first time in steps that have to be run again, and is too "
                    "large to have been copied. Make it a buffer of a layer."
                )
            change.undo()

    def _followed_writes(self) -> list[Change]:
        if not (self._targets and self.untracked.is_within_step):
            return []
        return [change for change in self.untracked.writes() if is_within(change.target, self._targets)]

    def _changes_to(self, targets: Collection[Path], *, compare: bool) -> list[Change]:
        """Return the changes to the objects as they were built that cover the targets."""
        if not targets:
            return []
        on_the_way = {target[:length] for target in targets for length in range(1, len(target))}
        changes = self._since_built.changes(compare=compare)
        return [change for change in changes if change.target in on_the_way or is_within(change.target, targets)]

    def _apply(self, packed: Packed) -> None:
        with suppress(UnknownObject):  # It was built with a layer that another rank has now.
            self._since_built.apply([packed])
