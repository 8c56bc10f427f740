"""Undoes what a step changes in the surroundings that the rehearsal has not seen change, and so no replay restores."""

from collections.abc import Collection, Iterable

import torch

from stageward.spec.checks import Check
from stageward_worker.rank.comm.messages import shares_memory
from stageward_worker.rank.state.attributes import STATELESS_BYTES, surroundings
from stageward_worker.rank.state.objects import ABSENT, Path, Saved

_MOST_ITEMS = 20_000
_LONGEST_CONTAINER = 256
"""These keep the search short, since it is made in every step."""


class UntrackedState:
    """The workload object and the globals of the user's modules, as the step under way found them."""

    def __init__(
        self, source: object, leave: Iterable[object], parameters: Collection[torch.Tensor], of_data: Iterable[Path]
    ) -> None:
        """The objects to `leave` and the `parameters` are looked after elsewhere.

        `of_data` are the places that `microbatch` changes. It may be asked twice, and keeps its caches.
        """
        self._parameters = parameters
        self._of_data = set(of_data)
        self._saved = Saved(
            surroundings(source),
            {*map(id, leave), *map(id, parameters)},
            copied_bytes=STATELESS_BYTES,
            most_items=_MOST_ITEMS,
            longest=_LONGEST_CONTAINER,
        )

    def begin_step(self) -> None:
        self._saved = self._saved.renewed()

    @property
    def has_iterator(self) -> bool:
        return self._saved.has_iterator

    def has_lost(self) -> bool:
        """Whether the step has changed a tensor that was too large to copy."""
        return self._saved.has_lost()

    def undo_step(self) -> None:
        for change in list(self._saved.changes()):
            if (*change.path, change.attribute) in self._of_data or self._is_parameter(change.owner):
                continue
            if change.old is ABSENT and isinstance(change.owner, torch.Tensor):
                raise Check.STATE.refusal(
                    f"workload: {change} has changed for the first time in a step that has to be run again, and is "
                    "too large to have been copied. Make it a buffer of a layer."
                )
            change.undo()

    def _is_parameter(self, value: object) -> bool:
        """Whether it is a view of a parameter, which the replicas' sync may have written to within the step."""
        return isinstance(value, torch.Tensor) and any(shares_memory(value, each) for each in self._parameters)
