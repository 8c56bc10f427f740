"""Carries the state of Python objects to another process, as their changes since they were built."""

import io
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import torch

from stageward.spec.checks import Check
from stageward_worker.rank.state.objects import packing
from stageward_worker.rank.state.objects.arrays import ARRAYS
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.contents import ATOMS
from stageward_worker.rank.state.objects.packing import NOT_PICKLED, Packed
from stageward_worker.rank.state.objects.paths import children_of
from stageward_worker.rank.state.objects.saved import Saved, SearchLimits

MayLose = Callable[[str], bool]
"""Says, of a change's `attribute`, whether training may go on without it."""


class Tracker:
    """Knows some objects as they were built, and packs and applies what has changed in them since."""

    def __init__(
        self,
        roots: Mapping[str, object],
        skipped_ids: Container[int],
        limits: SearchLimits,
        device: torch.device,
        may_lose: MayLose,
        names: Mapping[int, str] | None = None,
    ) -> None:
        """The arguments other than `device` and `may_lose` are those of `Saved`."""
        self._device = device
        self._may_lose = may_lose
        self._names = names or {}
        self._initial = Saved(roots, skipped_ids, limits, names)
        self._latest = self._initial
        self.reach = self._initial.reach

    def save(self) -> Saved:
        """Return the objects' contents as they are now, to put back within this process."""
        self._latest = self._latest.renewed()
        return self._latest

    def reset(self) -> None:
        """Put the objects back as they were built."""
        self._initial.put_back()

    def changes(self, *, compare: bool = True, every_tensor: bool = False) -> Iterator[Change]:
        """Yield what has changed since the objects were built. The options are those of `Saved.changes`."""
        return self._initial.changes(compare=compare, every_tensor=every_tensor)

    def pack(self, changes: Iterable[Change]) -> list[Packed]:
        """Pack changes, without copying tensors. One that cannot be pickled leaves a mark, at which `apply` refuses."""
        all_packed = []
        for change in changes:
            packed = self.try_to_pack(change)
            if packed is None and not self._may_lose(change.attribute):
                packed = self.try_to_pack(change._replace(key=change.attribute, new=NOT_PICKLED))
            if packed is not None:
                all_packed.append(packed)
        return all_packed

    def try_to_pack(self, change: Change) -> Packed | None:
        return packing.pack(change, self._initial, self._names, self._device)

    def unpack(self, packed: Packed) -> Change:
        return packing.unpack(packed, self._initial, self._device)

    def apply(self, all_packed: Iterable[Packed]) -> None:
        """Make the changes that another process has packed. Call `reset` first."""
        changes = [self.unpack(packed) for packed in all_packed]
        for change in changes:
            if change.new is not NOT_PICKLED:
                change.redo()
            elif not self._may_lose(str(change.key)):
                raise Check.STATE.refusal(
                    f"workload: {change} could not be pickled when the state was saved, so training cannot go on from "
                    "there as it would have. Keep it in tensors, numbers, containers and classes that a module defines."
                )

    def unpicklable_changes(self) -> list[Change]:
        return [change for change in self.changes() if self.try_to_pack(change) is None]

    def data_in(self, value: object) -> list[object] | None:
        """Return the tensors, numbers and strings in a value, by which to compare one that cannot be pickled.

        Objects that were there from the start are left out. The result is None if the value holds an iterator, whose
        position cannot be seen.
        """
        if isinstance(value, ATOMS):
            return [value]
        data: list[object] = []
        parts = Saved({"value": value}, self._initial.path_by_id, SearchLimits(copied_bytes=0))
        for part in parts.objects():
            if part in self.reach or _is_unreadable_file(part):
                continue
            if isinstance(part, Iterator):
                return None
            if isinstance(part, ARRAYS):
                data.append(part)
            else:
                data.append([child for _, child in children_of(part, {}) if isinstance(child, ATOMS)])
        return data


def _is_unreadable_file(value: object) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())
