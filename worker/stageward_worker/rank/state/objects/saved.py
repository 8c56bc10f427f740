"""Searches the objects within reach of some roots, and saves their contents.

A deep copy would not do, as everything that refers to an object has to see it restored. So a `Saved` holds a shallow
copy of each object that it reaches, and restores that object in place.

It looks into containers, tensors, arrays and random generators, into modules, optimizers and schedulers, and into all
that the user's own code defines. Any other object, such as an open file or an iterator, is opaque to it.
"""

import copy
import functools
import math
import random
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from stageward_worker.rank.state.objects.arrays import ARRAYS, are_equal, array_version, bytes_to_copy, copy_of
from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.comparison import SavedContents
from stageward_worker.rank.state.objects.contents import (
    ABSENT,
    ATOMS,
    WHOLE,
    Attribute,
    contents_of,
    is_same,
    still_has,
)
from stageward_worker.rank.state.objects.generators import GENERATORS, GLOBAL_GENERATOR_IDS
from stageward_worker.rank.state.objects.paths import LONGEST_CONTAINER, Path, children_of, readable
from stageward_worker.rank.state.objects.user_code import is_user_module

_CONTAINERS = (dict, list, tuple, set, deque, SimpleNamespace, CellType, MethodType)
_TRAINING_OBJECTS = (nn.Module, torch.optim.Optimizer, LRScheduler)
_OPAQUE_PACKAGES = ("torch", "stageward_worker")


class SearchLimits(NamedTuple):
    """Bounds the time and the memory that a `Saved` takes."""

    copied_bytes: float
    """The smallest tensors are copied, up to this many bytes in all. Of the others, a change can only be noticed."""
    most_objects: float = math.inf
    """The search takes the nearest objects first, and goes no deeper once it has come across this many."""
    longest_container: int = LONGEST_CONTAINER
    """The items of a longer container are not looked into."""


class Reach:
    """The objects that some roots refer to, directly or through others. It does not keep them alive."""

    def __init__(self, ids: Container[int] = ()) -> None:
        self._ids = ids

    def __contains__(self, value: object) -> bool:
        return id(value) in self._ids


class Saved:
    """The contents that all objects within reach of some roots had at one moment."""

    def __init__(
        self,
        roots: Mapping[str, object],
        skipped_ids: Container[int],
        limits: SearchLimits,
        names: Mapping[int, str] | None = None,
    ) -> None:
        """Skipped objects count as reached, but are not looked into. `names` is as for `children_of`."""
        self._roots = roots
        self._skipped_ids = skipped_ids
        self._limits = limits
        self._names = names or {}
        self.by_path: dict[Path, Any] = {}
        """Every object that was reached, opaque or not, by the shortest path to it."""
        self.path_by_id: dict[int, Path] = {}
        self.reach = Reach(self.path_by_id)
        self.has_iterator = False
        """Whether an iterator was reached, which may advance unseen and cannot be put back."""
        self._contents: list[tuple[Path, Any, dict[Any, Any]]] = []
        arrays = self._search()
        self._arrays = _save_arrays(arrays, limits.copied_bytes)

    def objects(self) -> Iterable[Any]:
        """Return every object that was reached, the nearest first."""
        return self.by_path.values()

    def object_at(self, path: Path) -> object:
        """Return the object that this path led to, or `ABSENT`."""
        return self.by_path.get(path, ABSENT)

    def path_of(self, value: object) -> Path | None:
        return self.path_by_id.get(id(value))

    def name_of(self, value: object) -> str:
        """Return the name of an object within reach, as a user would write it."""
        return readable(self.path_by_id[id(value)])

    def covers(self, change: Change) -> bool:
        """Whether a change that was found from other roots is found from these too."""
        return self.looks_into(change.owner)

    def looks_into(self, value: object) -> bool:
        return value in self.reach and id(value) not in self._skipped_ids

    def renewed(self) -> "Saved":
        """Return the contents as they are now. The objects are searched again only if one of them has changed."""
        if not self.has_same_contents():
            return Saved(self._roots, self._skipped_ids, self._limits, self._names)
        if not self._arrays:
            return self
        renewed = copy.copy(self)
        arrays = [(saved.path, saved.array) for saved in self._arrays]
        renewed._arrays = _save_arrays(arrays, self._limits.copied_bytes)
        return renewed

    def has_same_contents(self) -> bool:
        """Whether nothing has been set, added or removed. A change within an array does not count."""
        return self._all_contents.are_current()

    @functools.cached_property
    def _all_contents(self) -> SavedContents:
        return SavedContents((owner, contents) for _, owner, contents in self._contents)

    def values(self) -> Iterator[Change]:
        """Yield each saved attribute and item of a dictionary, as a change to the value that it has now."""
        for path, owner, _ in self._contents:
            contents = contents_of(owner) or {}
            for key, value in contents.items():
                yield Change(path, owner, key, value, value)

    def uncopied_arrays(self) -> list[Change]:
        """Return those that were too large to copy, and could be, each as a change to itself."""
        uncopied = [saved for saved in self._arrays if saved.copy is ABSENT]
        return [saved.as_change() for saved in uncopied if bytes_to_copy(saved.array) < math.inf]

    def uncopied_tensors(self) -> list[Change]:
        return [change for change in self.uncopied_arrays() if torch.is_tensor(change.owner)]

    def has_lost(self) -> bool:
        """Whether a tensor that was too large to copy has changed."""
        return any(saved.copy is ABSENT and array_version(saved.array) != saved.version for saved in self._arrays)

    def changes(self, *, compare: bool = True, every_tensor: bool = False) -> Iterator[Change]:
        """Yield what is different now. A tensor that has changed in place is itself the `new` of its change.

        Comparing a tensor with its copy makes the host wait for a GPU. Without `compare`, it counts as changed.
        A tensor with no copy is judged by its version, which `.data` gets around. With `every_tensor`, it counts as
        changed too.
        """
        yield from self._changed_contents()
        for saved in self._arrays:
            if saved.has_changed(compare=compare, every_tensor=every_tensor):
                yield saved.as_change()

    def writes(self) -> list[Change]:
        """Return the changes quickly, and without waiting for a GPU, whose tensors are judged by their versions."""
        contents = () if self.has_same_contents() else self._changed_contents()
        return [*contents, *(saved.as_change() for saved in self._arrays if saved.was_written())]

    def put_back(self, *, compare: bool = False) -> None:
        """Undo all changes. With `compare`, a tensor is written to only if it differs from its copy."""
        for change in list(self.changes(compare=compare)):
            change.undo()

    def _changed_contents(self) -> Iterator[Change]:
        for path, owner, before in self._contents:
            if still_has(owner, before):
                continue
            now = contents_of(owner) or {}
            for key in before | now:
                old = before.get(key, ABSENT)
                new = now.get(key, ABSENT)
                if not is_same(old, new):
                    yield Change(path, owner, key, old, new)

    def _search(self) -> list[tuple[Path, Any]]:
        """Visit the objects breadth first, and save their contents. Return the arrays among them."""
        arrays = []
        objects_left = self._limits.most_objects
        queue: deque[tuple[Path, Any, str]] = deque(((name,), root, "") for name, root in self._roots.items())
        while queue:
            path, value, package = queue.popleft()
            objects_left -= 1
            if isinstance(value, ATOMS) or id(value) in self.path_by_id:
                continue
            self.by_path[path] = value
            self.path_by_id[id(value)] = path
            if id(value) in self._skipped_ids or id(value) in GLOBAL_GENERATOR_IDS:
                continue
            if isinstance(value, ARRAYS):
                arrays.append((path, value))
            elif len(queue) < objects_left and _should_look_into(value, package):
                contents = contents_of(value)
                if contents is not None:
                    self._contents.append((path, value, contents))
                if isinstance(value, _TRAINING_OBJECTS):
                    package = _package_of(value)
                children = children_of(value, self._names, self._limits.longest_container)
                queue.extend(((*path, step), child, package) for step, child in children)
            elif hasattr(type(value), "__next__"):
                self.has_iterator = True
        return arrays


def ids_of(objects: Iterable[object]) -> set[int]:
    return set(map(id, objects))


class _SavedArray(NamedTuple):
    """A tensor or a NumPy array, with what is needed to notice that it has changed."""

    path: Path
    array: Any
    version: int
    copy: Any
    """`ABSENT` if it was too large to copy."""

    def has_changed(self, *, compare: bool, every_tensor: bool) -> bool:
        if self.copy is not ABSENT:
            return not (compare and are_equal(self.array, self.copy))
        if array_version(self.array) != self.version:
            return True
        return every_tensor and bytes_to_copy(self.array) < math.inf

    def was_written(self) -> bool:
        if isinstance(self.array, torch.Tensor) and not self.array.is_cpu:
            return array_version(self.array) != self.version
        return self.has_changed(compare=True, every_tensor=False)

    def as_change(self) -> Change:
        return Change(self.path, self.array, WHOLE, self.copy, self.array)


def _save_arrays(arrays: list[tuple[Path, Any]], copied_bytes: float) -> list[_SavedArray]:
    """Note the version of each array, and copy the smallest."""
    saved = []
    for path, array in sorted(arrays, key=lambda pair: bytes_to_copy(pair[1])):
        copied_bytes -= bytes_to_copy(array)
        array_copy = copy_of(array) if copied_bytes >= 0 else ABSENT
        saved.append(_SavedArray(path, array, array_version(array), array_copy))
    return saved


def is_opaque(value: object) -> bool:
    """Whether it is a library's object, which a search does not look into."""
    return not (isinstance(value, (*ATOMS, *ARRAYS)) or _should_look_into(value, package=""))


def _should_look_into(value: Any, package: str) -> bool:
    """`package` is that of the module or the optimizer that holds the object. A library's own objects count too."""
    if isinstance(value, _CONTAINERS):
        return True
    if isinstance(value, GENERATORS):
        return not isinstance(value, random.SystemRandom)
    if isinstance(value, (*_TRAINING_OBJECTS, functools.partial, Attribute)):
        return True
    if isinstance(value, ModuleType):
        return is_user_module(value.__name__)
    if isinstance(value, type | FunctionType):
        return is_user_module(str(value.__module__))
    if is_user_module(type(value).__module__):
        return True
    return _package_of(value) == package and package not in _OPAQUE_PACKAGES


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]
