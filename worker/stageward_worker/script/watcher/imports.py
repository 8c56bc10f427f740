"""Finds out what a restart could have imported in advance, without changing what the script does.

Libraries read variables as they are imported. So whatever the script imports after it has set one has to wait until it
has set that again. And a script that changes `sys.path` may get another copy of a library than the server has.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stageward_worker.interprocess.entry_points import PRELOADED_PACKAGES
from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.frames import is_users, stack_from

_READ_LATER = (
    *("MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "GLOO_", "NCCL_", "TORCH_NCCL_", "CUBLAS_WORKSPACE_CONFIG"),
    *("TOKENIZERS_", "WANDB_", "PYTHONHASHSEED"),
)
"""No library reads a variable that begins like this while it is imported."""
_READ_BY_THE_COMPILER = ("TORCH", "PYTORCH", "TRITON")


class Imports:
    """Watches the script's changes to its environment, and hands out the names of the modules that came before any."""

    def __init__(self, on_path: Callable[[list[str]], None]) -> None:
        """`on_path` gets each new `sys.path`, before anything is imported from it."""
        self._on_path = on_path
        self._paths: set[tuple[str, ...]] = set()
        self.needs_cold_start = False
        self._before_change: list[str] | None = None
        """The modules that had been imported when the script first changed its environment."""
        self._told: set[str] = set()
        self._module_count = 0

    def install(self) -> None:
        private_torch.patch_environment_changes(self._noting)
        private_torch.before_each_import(self._note_path)

    def _note_path(self) -> None:
        with suppress(OSError):  # The working folder is gone.
            folders = tuple(os.path.abspath(folder) for folder in sys.path if isinstance(folder, str))
            if folders not in self._paths:
                self._paths.add(folders)
                self._on_path(list(folders))

    def news(self) -> list[str]:
        """Return the modules that a restart could import in advance, and that no earlier call has returned."""
        self._note_path()
        if len(sys.modules) == self._module_count:
            return []
        self._module_count = len(sys.modules)
        names = list(sys.modules) if self._before_change is None else self._before_change
        new = [name for name in names if name not in self._told and name.partition(".")[0] in PRELOADED_PACKAGES]
        self._told.update(new)
        return new

    def _noting(self, change: Any) -> Any:
        def noted(key: Any, *value: Any) -> None:
            name = os.fsdecode(key)
            is_same = len(value) == 1 and os.environ.get(name) == os.fsdecode(value[0])  # `unsetenv` has no value.
            if not (is_same or name.startswith(_READ_LATER)) and _is_the_scripts(sys._getframe(1)):
                self._before_change = self._before_change or list(sys.modules)
                reader = "torch._dynamo" if name.startswith(_READ_BY_THE_COMPILER) else "torch"
                self.needs_cold_start |= reader not in sys.modules
            change(key, *value)

        return noted


def _is_the_scripts(caller: Any) -> bool:
    """Whether the script makes this change. One that a preloaded package makes on import is made when warm too."""
    for frame in stack_from(caller):
        if is_users(frame):
            return True
        if frame.function == "<module>":
            return not any(f"/{package}/" in frame.file for package in PRELOADED_PACKAGES)
    return True
