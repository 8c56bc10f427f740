"""Tells the modules that came with the workload from installed libraries."""

import functools
import sys
import sysconfig
from types import ModuleType

_PRELOADED = frozenset(sys.modules)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


@functools.cache
def is_user_module(name: str) -> bool:
    """Whether the module of this name came with the workload, and is not an installed library."""
    module = sys.modules.get(name)
    if not isinstance(module, ModuleType) or name == "__main__" or name.startswith(("stageward.", "stageward_")):
        return False
    file = vars(module).get("__file__")
    if not isinstance(file, str):
        return False
    is_installed = file.startswith(_LIBRARY_FOLDERS) or "-packages/" in file
    return file.startswith("/") and not is_installed


def user_modules() -> dict[str, ModuleType]:
    """Return the user's modules that have been loaded since Stageward's own, by name."""
    loaded = list(sys.modules.items())
    return {name: module for name, module in loaded if name not in _PRELOADED and is_user_module(name)}
