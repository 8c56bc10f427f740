"""The attributes of a TorchScript module, which lie in C++ and not in its `__dict__`."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.jit import ScriptModule

from stageward_worker import private_torch

_NAMES: WeakKeyDictionary[ScriptModule, list[str]] = WeakKeyDictionary()


class ScriptValue(NamedTuple):
    """An attribute's value. TorchScript hands out a new copy of a list or a dict each time, so it has no identity."""

    value: Any


def script_contents(module: ScriptModule) -> dict[str, Any]:
    """Return the module's attributes, those in Python and those in C++, without the methods that torch caches."""
    private_torch.torchscript.require()
    contents = {key: value for key, value in vars(module).items() if not isinstance(value, torch.ScriptMethod)}
    if private_torch.has_script_attributes(module):
        contents |= {name: ScriptValue(private_torch.script_attribute(module, name)) for name in _names_in(module)}
    return contents


def _names_in(module: ScriptModule) -> list[str]:
    """Return the names of the attributes in C++, other than submodules and parameters. They never change."""
    if module not in _NAMES:
        others = {*private_torch.own_children(module).keys(), *private_torch.own_parameters(module).keys()}
        _NAMES[module] = [name for name in private_torch.script_attribute_names(module) if name not in others]
    return _NAMES[module]
