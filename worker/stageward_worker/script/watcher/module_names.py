"""Gives modules and parameters the names that the user knows them by, such as `experts.1`."""

import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stageward_worker.script.watcher import private_torch


class ModuleName(NamedTuple):
    """A module's path within its model, which is empty for the model itself, and its place among all its modules."""

    path: str
    position: int = 0


class ModuleNames:
    """Names all modules of a model when the first of them is seen to run. It keeps none of them alive."""

    def __init__(self) -> None:
        self._names: WeakKeyDictionary[Any, ModuleName] = WeakKeyDictionary()

    def of(self, module: Any) -> ModuleName:
        """Return the name of a module. The model is the outermost module that this thread is running."""
        name = self._names.get(module)
        if name:
            return name
        by_class = ModuleName(type(module).__name__)
        model = private_torch.outermost_running_module(sys._getframe())
        if model is None:
            return by_class
        for position, (path, part) in enumerate(model.named_modules()):
            self._names.setdefault(part, ModuleName(private_torch.without_wrappers(model, path), position))
        return self._names.setdefault(module, by_class)


def owners_of(unused: Collection[str], parameters: Iterable[str]) -> list[str]:
    """Return the largest modules that have only unused parameters, and the unused parameters outside of those."""
    partly_used = {path for name in parameters if name not in unused for path in _paths_to(name)}
    owners = (next(path for path in _paths_to(name) if path not in partly_used) for name in unused)
    return list(dict.fromkeys(owners))


def _paths_to(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
