"""The attributes of a TorchScript module, which lie in C++ and not in its `__dict__`."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.jit._script import RecursiveScriptModule, ScriptModule

_NAMES: WeakKeyDictionary[ScriptModule, list[str]] = WeakKeyDictionary()


class ScriptValue(NamedTuple):
    """An attribute's value. TorchScript hands out a new copy of a list or a dict each time, so it has no identity."""

    value: Any


def script_contents(module: ScriptModule) -> dict[str, Any]:
    """Return the module's attributes, those in Python and those in C++, without the methods that torch caches."""
    contents = {key: value for key, value in vars(module).items() if not isinstance(value, torch.ScriptMethod)}
    if isinstance(module, RecursiveScriptModule):
        contents |= {name: ScriptValue(module._c.getattr(name)) for name in _names_in(module)}
    return contents


def _names_in(module: RecursiveScriptModule) -> list[str]:
    """Return the names of the attributes in C++, other than submodules and parameters. They never change."""
    if module not in _NAMES:
        attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
        others = {*module._modules.keys(), *module._parameters.keys()}
        _NAMES[module] = [name for name, _ in attributes if name not in others]
    return _NAMES[module]
