"""Names an object by the steps that lead to it, so that another process can find its own such object.

Checkpoints hold paths. So the words for the steps, and the order of an object's children, must stay as they are.
"""

import functools
from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from stageward_worker.private_torch import BUFFERS, CHILDREN, HOOK_REGISTRIES, PARAMETERS, UNSAVED_BUFFERS
from stageward_worker.rank.state.objects.contents import ABSENT, ATOMS, WHOLE, contents_of
from stageward_worker.rank.state.objects.generators import GENERATORS

Path = tuple[str, ...]
"""How an object is reached: a root's name, then attributes, keys and indices. It is the same in every process."""

LONGEST_CONTAINER = 4096
"""A longer container is taken for data. It is restored if it changes, but its items are not looked into."""


def children_of(
    value: Any, names: Mapping[int, str], longest_container: int = LONGEST_CONTAINER
) -> Iterable[tuple[str, Any]]:
    """Return the objects that an object refers to, each after the step that leads there.

    `names` has, by id, the steps to use for certain objects in place of their key or their index.
    """
    if isinstance(value, (set, frozenset, *GENERATORS)):
        return ()
    if isinstance(value, dict | list | tuple | deque) and len(value) > longest_container:
        return ()
    if isinstance(value, dict):
        steps = _distinct([step_to(key, names) for key in value])
        return zip(steps, value.values(), strict=True)
    if isinstance(value, list | tuple | deque):
        return [(names.get(id(item), str(index)), item) for index, item in enumerate(value)]
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [*cells, ("defaults", value.__defaults__)]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    contents = contents_of(value) or {}
    if isinstance(value, CellType):
        return [("value", item) for item in contents.get(WHOLE, ())]
    if "<locals>" in type(value).__qualname__:  # Its methods may have closures.
        contents["class"] = type(value)
    if isinstance(value, ScriptModule):
        contents[CHILDREN] = tuple(value.children())
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        contents.pop(UNSAVED_BUFFERS, None)
        _number_hooks(contents)
    return contents.items()


def follow(roots: Mapping[str, object], path: Path) -> Any:
    """Return the object at the end of a path, or `ABSENT`."""
    value = roots.get(path[0], ABSENT)
    for step in path[1:]:
        children = dict(children_of(value, {}))
        value = children.get(step, ABSENT)
    return value


def is_within(path: Path, others: Container[Path]) -> bool:
    """Whether the path is one of the others, or leads through one."""
    return outermost(path, others) is not None


def outermost(path: Path, others: Container[Path]) -> Path | None:
    """Return the shortest of the others that the path is, or leads through."""
    for length in range(1, len(path) + 1):
        if path[:length] in others:
            return path[:length]
    return None


def readable(path: Path) -> str:
    """Return a path as a user would write it."""
    return ".".join(step for step in path if step not in (CHILDREN, BUFFERS, PARAMETERS))


def step_to(key: Any, names: Mapping[int, str] | None = None) -> str:
    """Return the step of a path for a key. A named object, or the `id` of one, goes by its name."""
    if names:
        name = names.get(key if type(key) is int else id(key))
        if name:
            return name
    if isinstance(key, (*ATOMS, tuple)):
        return str(key)
    return type(key).__name__


def _number_hooks(attributes: dict[Any, Any]) -> None:
    """Replace the dictionaries of hooks by the hooks themselves, as their keys differ from process to process."""
    hooks: list[Any] = []
    for name in sorted(HOOK_REGISTRIES & attributes.keys()):
        registry = attributes.pop(name)
        if isinstance(registry, dict):
            hooks.extend(registry.values())
    for number, hook in enumerate(hooks):
        attributes[f"hook {number}"] = hook


def _distinct(steps: list[str]) -> list[str]:
    """Number the steps that read alike, as those of keys of one class do. The last keeps its plain form."""
    if len(set(steps)) == len(steps):
        return steps
    remaining = Counter(steps)
    numbered = []
    for step in steps:
        remaining[step] -= 1
        numbered.append(f"{step} #{remaining[step]}" if remaining[step] else step)
    return numbered
