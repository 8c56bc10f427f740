"""Undoes what a whole model's outer code changes in Python objects.

Each stage runs that code for itself, on placeholders, and only up to its own last layer. So nothing that it leaves
behind may reach the next forward, except by way of `leftovers`.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stageward.spec.checks import Check
from stageward_worker.private_torch import own_buffers, own_parameters, remove_hooks_since, tree_flatten
from stageward_worker.rank.state.objects import Change, Location, is_same, save_model

CURE = "Keep it in a buffer or in one of the model's blocks, or write the model as a chain of layers."


def lasting(changes: Sequence[Change]) -> list[Change]:
    """Return those of some undone changes that the next forward could notice.

    It could not notice a new empty list in the place of an empty one, nor what was put into the one that is gone.
    """
    replaced = {id(change.old) for change in changes if isinstance(change.old, list | dict | deque)}
    return [change for change in changes if id(change.owner) not in replaced and not _is_alike(change.old, change.new)]


def _is_alike(old: object, new: object) -> bool:
    old_leaves, old_structure = tree_flatten(old)
    new_leaves, new_structure = tree_flatten(new)
    return old_structure == new_structure and all(map(is_same, old_leaves, new_leaves))


class OuterState:
    """All that a model refers to, except for its parameters, its buffers and some modules."""

    def __init__(self, model: nn.Module, skip: Iterable[object], *, copies_tensors: bool) -> None:
        """Without `copies_tensors`, a change in place to a plain tensor is not undone."""
        self._model = model
        registries = [registry(module) for module in model.modules() for registry in (own_parameters, own_buffers)]
        self._skipped = [*skip, *registries]  # They are known by their ids, and so have to stay alive.
        self._saved = save_model(model, self._skipped, copies_tensors=copies_tensors)
        self.changes: list[Change] = []
        """Those that have last been undone."""

    def covers(self, change: Change) -> bool:
        return self._saved.covers(change)

    def has(self, value: object) -> bool:
        """Whether it is one of the outer objects."""
        return self._saved.looks_into(value)

    def place_of(self, change: Change) -> str:
        """Name the attribute that has changed, or the whole container, whose keys may differ with the data."""
        owner = self._saved.name_of(change.owner)
        is_container = isinstance(change.owner, Collection) and not isinstance(change.owner, nn.Module)
        return owner if is_container else f"{owner}.{change.key}"

    def path_of(self, change: Change) -> Location:
        """Return the way from the model to the object that has changed, through the outer objects."""
        return self._saved.path_by_id[id(change.owner)]

    def object_at(self, path: Location) -> object:
        return self._saved.by_path.get(path, {})

    def refuse_changes_except(self, known: Collection[str], *, has_ended: bool) -> None:
        """A forward may begin to keep state in any step, and it would go on without that in silence.

        One that was stopped may have meant to put things back, so the last stage judges all that it repeats.
        """
        in_place = [change for change in self.changes if isinstance(change.owner, torch.Tensor)]
        for place in map(self.place_of, lasting(self.changes) if has_ended else in_place):
            if place not in known:
                raise Check.STATE.refusal(
                    f"workload: the forward has begun to change {place} between the model's blocks, where nothing "
                    f"lasts to the next micro-batch. {CURE}"
                )

    def changes_so_far(self) -> list[Change]:
        return [change.frozen() for change in self._saved.changes()]

    @contextmanager
    def undoing(self) -> Iterator[None]:
        saved = self._saved.renewed()
        self._saved = saved
        first_new_hook = RemovableHandle.next_id
        try:
            yield
        finally:
            self._saved = saved  # Another of these may have come between.
            self.changes = self.changes_so_far()
            for change in self.changes:
                change.undo()
            if RemovableHandle.next_id != first_new_hook:
                for module in self._model.modules():
                    remove_hooks_since(module, first_new_hook)
