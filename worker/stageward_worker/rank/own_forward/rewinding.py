"""Lets a recomputed part find its Python objects as its first run has found them.

By the time of the backward, what the outer code has set for that run has been undone, or set for another micro-batch.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import nn

from stageward_worker.rank.state.objects import Change, Saved, save_model

Rewind = Callable[[], AbstractContextManager[None]]


class PartRewinder:
    """Follows all that some parts refer to. Changes within tensors are left to the recomputation itself."""

    def __init__(self, parts: Iterable[nn.Module], skip: Iterable[object]) -> None:
        self._skip = list(skip)
        self._saved = {part: self._search(part) for part in parts}

    def renew(self) -> None:
        """Call this between two forwards, so that objects which have since been attached are followed too."""
        self._saved = {part: saved.renewed() for part, saved in self._saved.items()}

    def mark(self, part: nn.Module) -> Rewind:
        """Return what puts the part's objects back as they are now, for the length of a block."""
        saved = self._saved[part]
        return partial(_rewound, saved, _changes_since(saved))

    def _search(self, part: nn.Module) -> Saved:
        return save_model(part, [value for value in self._skip if value is not part], copies_tensors=False)


@contextmanager
def _rewound(saved: Saved, at_mark: list[Change]) -> Iterator[None]:
    now = _changes_since(saved)
    _exchange(now, at_mark)
    try:
        yield
    finally:
        _exchange(_changes_since(saved), now)


def _exchange(undone: list[Change], made: list[Change]) -> None:
    for change in undone:
        change.undo()
    for change in made:
        change.redo()


def _changes_since(saved: Saved) -> list[Change]:
    """Leave out the walk's own interceptors, which would keep its tensors alive."""
    if saved.has_same_contents():
        return []
    return [
        change
        for change in saved.changes()
        if not isinstance(change.owner, torch.Tensor)
        and not isinstance(change.new, nn.Parameter)
        and not (isinstance(change.owner, nn.Module) and change.key == "forward")
    ]
