"""Outside state that is first seen to change in training, and so has to be saved though no layer's tracker has it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.hooks import AddedHooks
from stageward_worker.rank.state.objects.outside import all_roots
from stageward_worker.rank.state.objects.packing import Packed, UnknownObject, size_of
from stageward_worker.rank.state.objects.paths import Path, is_within
from stageward_worker.rank.state.objects.saved import ids_of
from stageward_worker.rank.state.objects.stale_state import Written
from stageward_worker.rank.state.objects.trackers import Tracker
from stageward_worker.rank.state.objects.untracked import LIMITS, UntrackedState

_LARGEST_SAVED_BYTES = 1 << 20
"""It is saved with each of a rank's layers, since nobody knows which of them needs it. More is taken for data."""


class LateState:
    """The pieces that training has added to those that the rehearsal found, with their values."""

    def __init__(
        self,
        source: object,
        skip: Iterable[object],
        untracked: UntrackedState,
        hooks: AddedHooks,
        written: list[Written],
        device: torch.device,
    ) -> None:
        """`written` is the list from which the stages take their stand-ins."""
        self.untracked = untracked
        self.hooks = hooks
        self._written = written
        self._found_in_rehearsal = len(written)
        self._since_built = Tracker(all_roots(source), ids_of(skip), LIMITS, device, may_lose=lambda attribute: True)
        self._targets: set[Path] = set()
        self._of_evaluation: list[Change] = []
        self.asks_for_data = False
        """Whether `microbatch` may leave something that this rank's layers or its optimizer read."""

    def follow(self, target: Path) -> None:
        self._targets.add(target)

    @property
    def has_values(self) -> bool:
        return bool(self._targets)

    @contextmanager
    def as_built(self) -> Iterator[None]:
        """Give the pieces their first values for a while."""
        changes = [change.frozen() for change in self._changes(compare=True)]
        for change in changes:
            change.undo()
        yield
        for change in changes:
            change.redo()

    def mark_stale(self, pieces: Iterable[Written]) -> bool:
        """Give them stand-ins on the stages that they do not trust. Return whether any is new."""
        new = [piece for piece in pieces if piece not in self._written]
        self._written += new
        return bool(new)

    def undo_step(self) -> None:
        for change in self._followed_writes():
            change.undo()
        if self.untracked.is_within_step:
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
        all_packed = self._since_built.pack(self._changes(compare=compare))
        values = [packed for packed in all_packed if size_of(packed) <= _LARGEST_SAVED_BYTES]
        return {
            "targets": sorted(self._targets),
            "values": values,
            "stale": stale,
            "asks": self.asks_for_data,
            "hooks": self.hooks.committed,
        }

    def restore(self, parts: Sequence[dict[str, Any]]) -> None:
        """Take what has been saved with this rank's layers, which other ranks may have held."""
        self.forget()
        for change in self._changes(compare=False):
            change.undo()
        self.hooks.restore({index: count for part in parts for index, count in part["hooks"].items()})
        for part in parts:
            self._targets.update(part["targets"])
            self.asks_for_data |= part["asks"]
            for packed in part["values"]:
                self._apply(packed)
            self.mark_stale(Written(*piece) for piece in part["stale"])

    def _followed_writes(self) -> list[Change]:
        if not (self._targets and self.untracked.is_within_step):
            return []
        return [change for change in self.untracked.writes() if is_within(change.target, self._targets)]

    def _changes(self, *, compare: bool) -> list[Change]:
        """Return the changes to the objects as they were built that cover the pieces."""
        if not self._targets:
            return []
        on_the_way = {target[:length] for target in self._targets for length in range(1, len(target))}
        return [
            change
            for change in self._since_built.changes(compare=compare)
            if change.target in on_the_way or is_within(change.target, self._targets)
        ]

    def _apply(self, packed: Packed) -> None:
        with suppress(UnknownObject):  # It was built with a layer that another rank has now.
            self._since_built.apply([packed])
