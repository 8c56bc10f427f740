"""Reads, compares and writes the contents of one object, whatever its kind, as a dictionary of keys and values."""

import functools
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn
from torch.jit import ScriptModule

from stageward_worker.private_torch import set_script_attribute, tree_flatten
from stageward_worker.rank.state.objects.generators import GENERATORS, generator_state, set_generator_state
from stageward_worker.rank.state.objects.torchscript import ScriptValue, script_contents

WHOLE = "..."
"""The one key of an object that changes as a whole, such as a list, a tensor or a generator. Checkpoints hold it."""
ABSENT: Any = object()
"""The value of a key that an object does not have."""
ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, numpy.generic)
"""The types whose values cannot change, and are compared by equality."""


@dataclass(frozen=True, eq=False)
class Attribute:
    """A view of an object that has only one of its attributes, so that the others are not saved."""

    owner: Any
    name: str


def contents_of(value: Any) -> dict[Any, Any] | None:
    """Return a shallow copy of what can change in an object, or None if nothing can."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, Attribute):
        attributes = contents_of(value.owner) or {}
        return {key: item for key, item in attributes.items() if key == value.name}
    if isinstance(value, list | deque | set):
        return {WHOLE: tuple(value)}
    if isinstance(value, GENERATORS):
        return {WHOLE: generator_state(value)}
    if isinstance(value, CellType):
        with suppress(ValueError):  # The cell is empty.
            return {WHOLE: (value.cell_contents,)}
        return None
    if isinstance(value, tuple | FunctionType | MethodType | functools.partial):
        return None
    if isinstance(value, type | ModuleType):
        return {key: item for key, item in vars(value).items() if not key.startswith(("__", "_abc_"))}
    if isinstance(value, ScriptModule):
        return script_contents(value)
    attributes = dict(getattr(value, "__dict__", {}))
    for slot in _slots_of(value):
        if not slot.startswith("__") and hasattr(value, slot):
            attributes[slot] = getattr(value, slot)
    return attributes


def put(owner: Any, key: Any, value: Any) -> None:
    """Give one key of an object a value, in the form that `contents_of` has it in. A list also takes an index."""
    if isinstance(owner, Attribute):
        put(owner.owner, key, value)
    elif isinstance(value, ScriptValue):
        set_script_attribute(owner, key, value.value)
    elif isinstance(owner, torch.Tensor):
        if owner.shape == value.shape:
            owner.data.copy_(value)
        else:
            owner.data = value.to(owner.device, copy=True)
    elif isinstance(owner, numpy.ndarray):
        owner[...] = value
    elif isinstance(owner, set):
        owner.clear()
        owner.update(value)
    elif isinstance(owner, list) and key != WHOLE:
        owner[key] = value
    elif isinstance(owner, list | deque):
        owner.clear()
        owner.extend(value)
    elif isinstance(owner, GENERATORS):
        set_generator_state(owner, value)
    elif isinstance(owner, CellType):
        (owner.cell_contents,) = value
    elif isinstance(owner, dict):
        _put_item(owner, key, value)
    elif isinstance(owner, type) or key in _slots_of(owner):
        _put_attribute(owner, key, value)
    else:
        _put_item(vars(owner), key, value)


def still_has(owner: Any, contents: dict[Any, Any]) -> bool:
    """Whether an object still has the contents that `contents_of` returned. It is asked of each object in each step."""
    if isinstance(owner, ScriptModule):
        return is_same(tuple(script_contents(owner).items()), tuple(contents.items()))
    if isinstance(owner, dict):
        now = owner
    elif isinstance(owner, nn.Module):
        now = vars(owner)
    else:
        now = contents_of(owner) or {}
    if len(now) != len(contents):
        return False
    if WHOLE in contents:
        return is_same(now.get(WHOLE), contents[WHOLE])
    return all(map(is_, now.values(), contents.values())) and all(map(is_, now, contents))


def is_same(old: Any, new: Any) -> bool:
    """Whether two values are one object, equal atoms, or tuples of such."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and (all(map(is_, old, new)) or all(map(is_same, old, new)))
    if type(old) is ScriptValue:
        old_leaves, old_structure = tree_flatten(old)
        new_leaves, new_structure = tree_flatten(new)
        return old_structure == new_structure and all(map(is_same, old_leaves, new_leaves))
    return isinstance(old, ATOMS) and bool(old == new)


def _slots_of(value: Any) -> Any:
    return getattr(type(value), "__slots__", ())


def _put_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
