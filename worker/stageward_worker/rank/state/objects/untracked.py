"""Undoes what a step changes in outside state that the rehearsal has not seen change, and so no replay restores."""

from collections.abc import Callable, Collection, Iterable

import torch

from stageward.spec.checks import Check
from stageward_worker.private_torch import all_gradient_hooks
from stageward_worker.rank.comm.messages import shares_memory
from stageward_worker.rank.state.objects.changes import Change, Location
from stageward_worker.rank.state.objects.contents import ABSENT, WHOLE
from stageward_worker.rank.state.objects.outside import all_roots
from stageward_worker.rank.state.objects.paths import Path, is_within
from stageward_worker.rank.state.objects.saved import Saved, SearchLimits, ids_of
from stageward_worker.rank.state.objects.spare_copies import SpareCopies

_HOOKS = "a gradient's hook"
LIMITS = SearchLimits(copied_bytes=64 << 10, most_objects=20_000, longest_container=256)
"""These keep the search short, since it is made in every step."""


class UntrackedState:
    """The workload object, the globals of the user's modules and the gradients' hooks, as a step found them."""

    def __init__(
        self,
        source: object,
        skip: Iterable[object],
        parameters: Collection[torch.Tensor],
        changed_by_data: Iterable[Location],
    ) -> None:
        """The objects to `skip` and the `parameters` are looked after elsewhere.

        What is `changed_by_data` is not undone, since `microbatch` may be called twice, and keeps its caches.
        """
        self._parameters = parameters
        self._changed_by_data = set(changed_by_data)
        self._hooks: list[object] = []
        roots = all_roots(source) | {_HOOKS: self._hooks}
        self._saved = Saved(roots, ids_of([*skip, *parameters]), LIMITS)
        self.spare_copies = SpareCopies(change.owner for change in self._saved.uncopied_tensors())
        self.followed: set[Path] = set()
        """What training has been seen to change. It can be undone whatever its size."""
        self.is_within_step = False
        """Whether a step or an evaluation has begun and not ended. If it begins again, it keeps its first start."""

    def begin_step(self) -> None:
        if not self.is_within_step:
            self._hooks[:] = self._current_hooks()
            self._saved = self._saved.renewed()
            self.spare_copies.renew(self._followed_tensors())
        self.is_within_step = True

    def end_step(self) -> None:
        self.is_within_step = False

    def note_restored(self) -> None:
        """A large tensor is judged by its version, which writing it back has left as it was."""
        torch.autograd.graph.increment_version(self._followed_tensors())

    @property
    def has_iterator(self) -> bool:
        return self._saved.has_iterator

    def has_lost(self) -> bool:
        """Whether the step has changed a tensor that was too large to copy, or which hooks the parameters have."""
        return self._saved.has_lost() or self._current_hooks() != self._hooks

    def writes(self) -> list[Change]:
        """Return what the step has changed so far, apart from reading its data."""
        return self.writes_since(self._saved)

    def writes_since(self, saved: Saved) -> list[Change]:
        """The same, since a moment within the step at which `save` was called."""
        changes = [change for change in saved.writes() if not self._is_parameter(change.owner)]
        return [item for change in changes for item in self.spare_copies.since_step(change).itemized()]

    def is_of_data(self, change: Change) -> bool:
        """Whether `microbatch` is known to make this change, or to set an object that it lies in."""
        whole = change._replace(key=WHOLE).location
        return whole in self._changed_by_data or is_within(change.location, self._changed_by_data)

    def changes_by_data(self, read: Callable[[], object]) -> list[Change]:
        """Call `microbatch`, and return and remember what that changes."""
        before = self._saved.renewed()
        read()
        changes = before.writes()
        self._changed_by_data.update(change.location for change in changes)
        return changes

    def save(self) -> Saved:
        return self._saved.renewed()

    def take_for_data(self, location: Location) -> None:
        self._changed_by_data.add(location)

    def object_at(self, path: Path) -> object:
        """Return the object that this path led to when the step began, or `ABSENT`."""
        return self._saved.object_at(path)

    def path_of(self, value: object) -> Path | None:
        return self._saved.path_of(value)

    def undo_step(self) -> None:
        for change in list(map(self.spare_copies.since_step, self._saved.changes())):
            if change.location in self._changed_by_data or self._is_parameter(change.owner):
                continue
            if change.old is ABSENT and isinstance(change.owner, torch.Tensor):
                raise Check.STATE.refusal(
                    f"workload: {change} has changed for the first time in a step that has to be run again, and is "
                    "too large to have been copied. Make it a buffer of a layer."
                )
            change.undo()

    def _followed_tensors(self) -> list[torch.Tensor]:
        uncopied = self._saved.uncopied_tensors() if self.followed else []
        followed = [change for change in uncopied if is_within(change.target, self.followed)]
        return [change.owner for change in followed if not self.is_of_data(change)]

    def _current_hooks(self) -> list[object]:
        return [hook for parameter in self._parameters for hook in all_gradient_hooks(parameter)]

    def _is_parameter(self, value: object) -> bool:
        """Whether it is a view of a parameter, which the replicas' sync may have written to within the step."""
        if not isinstance(value, torch.Tensor):
            return False
        return any(shares_memory(value, parameter) for parameter in self._parameters)


def is_of_hook(change: Change) -> bool:
    return change.path[0] == _HOOKS
