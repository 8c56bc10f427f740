"""Copies of the outside tensors that are too large to be copied in every step, so that a first change can be undone."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from stageward_worker.rank.state.objects.arrays import array_version, bytes_to_copy, copy_of, copy_on_host
from stageward_worker.rank.state.objects.changes import Change

_MOST_BYTES = 32 << 20
"""For the tensors as they are built, which are copied to the host. Most are data, and never change."""


class _Copy(NamedTuple):
    """A tensor, and what it held at one version."""

    tensor: torch.Tensor
    version: int
    values: torch.Tensor


class SpareCopies:
    """Has the smaller of those tensors as they were built, and any that keeps changing as the step has found it."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._as_built: dict[int, _Copy] = {}
        bytes_left: float = _MOST_BYTES
        for tensor in sorted(tensors, key=bytes_to_copy):
            bytes_left -= bytes_to_copy(tensor)
            if bytes_left >= 0:
                self._as_built[id(tensor)] = _Copy(tensor, array_version(tensor), copy_on_host(tensor))
        self._latest = dict(self._as_built)

    def renew(self, changing: Iterable[torch.Tensor]) -> None:
        """Drop the copies that are out of date, and see that these have one, whatever their size."""
        self._latest = {key: copy for key, copy in self._latest.items() if array_version(copy.tensor) == copy.version}
        for tensor in changing:
            if id(tensor) not in self._latest:
                self._latest[id(tensor)] = _Copy(tensor, array_version(tensor), copy_of(tensor))

    def since_step(self, change: Change) -> Change:
        """Return the change with its old value, if it lacks that and there is a copy."""
        return _completed(change, self._latest)

    def since_built(self, change: Change) -> Change:
        return _completed(change, self._as_built)


def _completed(change: Change, copies: dict[int, _Copy]) -> Change:
    copy = None if change.can_be_undone else copies.get(id(change.owner))
    return change._replace(old=copy.values) if copy else change
