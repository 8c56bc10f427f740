"""Installs the watcher in this process, and its hooks in torch once the script has imported that."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stageward_worker.interprocess.entry_points import WATCHER_ADDRESS
from stageward_worker.script.watcher.nesting import is_ranks_own_process
from stageward_worker.script.watcher.reporter import Watcher


def start() -> None:
    """A process below the rank's own is watched too, in case that is only a shell, but not before it imports torch."""
    if WATCHER_ADDRESS not in os.environ:
        return
    watcher = Watcher(os.environ[WATCHER_ADDRESS])
    if is_ranks_own_process():
        watcher.start()
    if "torch" in sys.modules:
        watcher.watch_torch()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", watcher.watch_torch))


class _AfterImport:
    """A finder that leaves the finding to the others, and makes a call when one module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, specs), None):
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                del loader.exec_module
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                self._then()

            loader.exec_module = exec_module
        return spec
