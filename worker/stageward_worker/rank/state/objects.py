"""Finds the state that Python objects hold, notices what changes in it, and puts it back.

Models keep state where `state_dict` does not look: in a counter, a list, a plain tensor, a generator, a closure. A deep
copy would not do to save that, as all who refer to an object have to see it restored. So a `Saved` holds a shallow copy
of each object that it can reach, and restores it in place.

It looks into containers, tensors, arrays and random generators, into modules, optimizers and schedulers, and into all
that the user's own code defines. Any other object, such as an open file or an iterator, is opaque to it.
"""

import copy
import functools
import math
import pickle
import random
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.jit import ScriptModule
from torch.optim.lr_scheduler import LRScheduler

from stageward_worker.private_torch import (
    BUFFERS,
    CHILDREN,
    HOOK_REGISTRIES,
    PARAMETERS,
    UNSAVED_BUFFERS,
    set_script_attribute,
    tree_flatten,
    version_of,
)
from stageward_worker.rank.state.torchscript import ScriptValue, script_contents

Path = tuple[str, ...]
"""How an object is reached: a root's name, then attributes, keys and indices. It is the same in every process."""

WHOLE = "..."
"""The one key of an object that changes as a whole, such as a list, a tensor or a generator."""
ABSENT: Any = object()
"""The value of a key that an object does not have."""

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, numpy.generic)
GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_MOST_ITEMS = 4096
"""A longer container is taken for data. It is restored if it changes, but its items are not looked into."""
COPIED_BYTES = 16 << 20
_SEEDED = {id(torch.default_generator), id(vars(random)["_inst"]), id(vars(numpy.random.mtrand)["_rand"])}
"""The global generators, which are seeded anew for each piece of work."""
_OPAQUE_PACKAGES = ("torch", "stageward_worker")
_PRELOADED = frozenset(sys.modules)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


@dataclass(frozen=True, eq=False)
class Attribute:
    """As a root, it stands for one attribute of an object, without the others."""

    owner: Any
    name: str


class Change(NamedTuple):
    """One key of one object has gone from one value to another."""

    path: Path
    owner: Any
    key: Hashable
    old: Any
    new: Any

    def __str__(self) -> str:
        return name_of((*self.path, *([] if self.key == WHOLE else [step_to(self.key)])))

    @property
    def place(self) -> Hashable:
        """What all changes to the same key of the same object have in common."""
        return id(self.owner), self.key

    @property
    def attribute(self) -> str:
        """The last step to what has changed, which is the same whichever root that is reached from."""
        return self.path[-1] if self.key == WHOLE else step_to(self.key)

    def frozen(self) -> "Change":
        """Return a change that can be redone after it has been undone, even if it was made in place."""
        return self._replace(new=copy_of(self.new)) if self.new is self.owner and self.old is not ABSENT else self

    def undo(self) -> None:
        """This leaves a tensor alone that was too large to copy."""
        if not (self.old is ABSENT and isinstance(self.owner, torch.Tensor | numpy.ndarray)):
            put(self.owner, self.key, self.old)

    def redo(self) -> None:
        put(self.owner, self.key, self.new)


class Saved:
    """The contents that all objects within reach of some roots had at one moment."""

    def __init__(
        self,
        roots: Mapping[str, object],
        leave: Container[int] = (),
        names: Mapping[int, str] | None = None,
        copied_bytes: float = COPIED_BYTES,
        most_items: float = math.inf,
        longest: int = _MOST_ITEMS,
    ) -> None:
        """`leave` has the ids of objects not to look into. `names` has, by id, steps for paths to use for objects.

        The smallest tensors are copied, up to `copied_bytes` in all. Of the others, only a change can be noticed.
        The search takes the nearest objects first, and goes no deeper once it has come across `most_items`. It
        does not look at the items of a container that has more than `longest`.
        """
        self.objects: dict[Path, Any] = {}
        """Every object that was reached, opaque or not, by the shortest path to it."""
        self.paths: dict[int, Path] = {}
        self._contents: list[tuple[Path, Any, dict[Any, Any]]] = []
        self._arguments = roots, leave, names, copied_bytes, most_items, longest
        self._copied_bytes = copied_bytes
        self.has_iterator = False
        """Whether an iterator was reached, which may advance unseen and cannot be put back."""
        arrays = []
        queue: deque[tuple[Path, Any, str]] = deque(((name,), root, "") for name, root in roots.items())
        while queue:
            path, value, package = queue.popleft()
            most_items -= 1
            if isinstance(value, ATOMS) or id(value) in self.paths:
                continue
            self.objects[path], self.paths[id(value)] = value, path
            if id(value) in leave or id(value) in _SEEDED:
                continue
            if isinstance(value, torch.Tensor | numpy.ndarray):
                arrays.append((path, value))
            elif len(queue) < most_items and _is_open(value, package):
                if (contents := contents_of(value)) is not None:
                    self._contents.append((path, value, contents))
                if isinstance(value, nn.Module | torch.optim.Optimizer | LRScheduler):
                    package = _package_of(value)
                children = children_of(value, names or {}, longest)
                queue.extend(((*path, step), child, package) for step, child in children)
            else:
                self.has_iterator |= hasattr(type(value), "__next__")
        self._arrays = _with_copies(arrays, copied_bytes)

    def renewed(self) -> "Saved":
        """Return the contents as they are now. The objects are searched again only if one of them has changed."""
        if not all(_holds(owner, contents) for _, owner, contents in self._contents):
            return Saved(*self._arguments)
        if not self._arrays:
            return self
        renewed = copy.copy(self)
        renewed._arrays = _with_copies([(path, array) for path, array, *_ in self._arrays], self._copied_bytes)
        return renewed

    def values(self) -> Iterator[Change]:
        """Yield each saved attribute and item of a dictionary, as a change to the value that it has now."""
        for path, owner, _ in self._contents:
            for key, value in (contents_of(owner) or {}).items():
                yield Change(path, owner, key, value, value)

    def has_lost(self) -> bool:
        """Whether a tensor that was too large to copy has changed."""
        return any(kept is ABSENT and _version_of(array) != version for _, array, version, kept in self._arrays)

    def changes(self, *, compare: bool = True, every_tensor: bool = False) -> Iterator[Change]:
        """Yield what is different now. A tensor that has changed in place is itself the `new` of its change.

        Comparing a tensor with its copy makes the host wait for a GPU. Without `compare`, it counts as changed. One
        with no copy is judged by its version, which `.data` gets around, unless `every_tensor` is set.
        """
        for path, owner, before in self._contents:
            if not _holds(owner, before):
                now = contents_of(owner) or {}
                for key in before | now:
                    if not _same(old := before.get(key, ABSENT), new := now.get(key, ABSENT)):
                        yield Change(path, owner, key, old, new)
        for path, array, version, kept in self._arrays:
            if kept is ABSENT:
                has_changed = _version_of(array) != version or (every_tensor and _size_of(array) < math.inf)
            else:
                has_changed = not (compare and _equal(array, kept))
            if has_changed:
                yield Change(path, array, WHOLE, kept, array)

    def put_back(self) -> None:
        for change in list(self.changes(compare=False)):
            change.undo()


def _with_copies(arrays: list[tuple[Path, Any]], copied_bytes: float) -> list[tuple[Path, Any, int, Any]]:
    """Return each tensor and array with its version, and with its copy if it is among the smallest."""
    found = []
    for path, array in sorted(arrays, key=lambda pair: _size_of(pair[1])):
        copied_bytes -= _size_of(array)
        found.append((path, array, _version_of(array), copy_of(array) if copied_bytes >= 0 else ABSENT))
    return found


def contents_of(value: Any) -> dict[Any, Any] | None:
    """Return a shallow copy of what can change in an object, or None if nothing can."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, Attribute):
        return {key: item for key, item in (contents_of(value.owner) or {}).items() if key == value.name}
    if isinstance(value, list | deque | set):
        return {WHOLE: tuple(value)}
    if isinstance(value, GENERATORS):
        return {WHOLE: _generator_state(value)}
    if isinstance(value, CellType):
        with suppress(ValueError):
            return {WHOLE: (value.cell_contents,)}
        return None
    if isinstance(value, tuple | FunctionType | MethodType | functools.partial):
        return None
    if isinstance(value, type | ModuleType):
        return {key: item for key, item in vars(value).items() if not key.startswith(("__", "_abc_"))}
    if isinstance(value, ScriptModule):
        return script_contents(value)
    slots = getattr(type(value), "__slots__", ())
    return dict(getattr(value, "__dict__", {})) | {
        slot: getattr(value, slot) for slot in slots if not slot.startswith("__") and hasattr(value, slot)
    }


def put(owner: Any, key: Any, value: Any) -> None:
    """Give one key of an object a value, in the form that `contents_of` has it in."""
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
    elif isinstance(owner, list | deque | set):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(value)
    elif isinstance(owner, GENERATORS):
        _set_generator_state(owner, value)
    elif isinstance(owner, CellType):
        (owner.cell_contents,) = value
    elif isinstance(owner, type) or (not isinstance(owner, dict) and key in getattr(type(owner), "__slots__", ())):
        delattr(owner, key) if value is ABSENT else setattr(owner, key, value)
    else:
        mapping = owner if isinstance(owner, dict) else vars(owner)
        if value is ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = value


def children_of(value: Any, names: Mapping[int, str], longest: int = _MOST_ITEMS) -> Iterable[tuple[str, Any]]:
    """Return the objects that an object refers to, each with the step that leads there."""
    if isinstance(value, (set, frozenset, *GENERATORS)):
        return ()
    if isinstance(value, dict | list | tuple | deque) and len(value) > longest:
        return ()
    if isinstance(value, dict):
        return zip(_distinct([step_to(key, names) for key in value]), value.values(), strict=True)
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
    # A hook's key is a number that differs from process to process.
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        hooks = [hook for key in sorted(HOOK_REGISTRIES & contents.keys()) for hook in _values(contents.pop(key))]
        contents.pop(UNSAVED_BUFFERS, None)
        contents |= {f"hook {number}": hook for number, hook in enumerate(hooks)}
    return contents.items()


def follow(roots: Mapping[str, object], path: Path) -> Any:
    """Return the object at the end of a path, or `ABSENT`."""
    value = roots.get(path[0], ABSENT)
    for step in path[1:]:
        value = dict(children_of(value, {})).get(step, ABSENT)
    return value


def name_of(path: Path) -> str:
    """Return a path as a user would write it."""
    return ".".join(step for step in path if step not in (CHILDREN, BUFFERS, PARAMETERS))


def step_to(key: Any, names: Mapping[int, str] | None = None) -> str:
    """Return the step of a path for a key. A named object, or the `id` of one, goes by its name."""
    if names and (name := names.get(key if type(key) is int else id(key))):
        return name
    return str(key) if isinstance(key, (*ATOMS, tuple)) else type(key).__name__


def _distinct(steps: list[str]) -> list[str]:
    """Number the steps that read alike, as those of keys of one class do. The last keeps its plain form."""
    if len(set(steps)) == len(steps):
        return steps
    left = Counter(steps)
    numbered = []
    for step in steps:
        left[step] -= 1
        numbered.append(f"{step} #{left[step]}" if left[step] else step)
    return numbered


def users_modules() -> dict[str, ModuleType]:
    """Return the loaded modules that came with the workload, and are not installed libraries."""
    return {name: module for name, module in list(sys.modules.items()) if name not in _PRELOADED and is_users(name)}


def copy_of(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()


def _is_open(value: Any, package: str) -> bool:
    """Whether to look into an object. `package` is that of the module or the optimizer that holds it."""
    if isinstance(value, (dict, list, tuple, set, deque, SimpleNamespace, CellType, MethodType, *GENERATORS)):
        return not isinstance(value, random.SystemRandom)
    if isinstance(value, nn.Module | torch.optim.Optimizer | LRScheduler | functools.partial | Attribute):
        return True
    if isinstance(value, ModuleType):
        return is_users(value.__name__)
    if isinstance(value, type | FunctionType):
        return is_users(str(value.__module__))
    return is_users(type(value).__module__) or (_package_of(value) == package and package not in _OPAQUE_PACKAGES)


@functools.cache
def is_users(module: str) -> bool:
    """Whether the module of this name came with the workload, and is not an installed library."""
    file = vars(sys.modules[module]).get("__file__") if isinstance(sys.modules.get(module), ModuleType) else None
    if not isinstance(file, str) or module == "__main__" or module.startswith(("stageward.", "stageward_")):
        return False
    return file.startswith("/") and not (file.startswith(_LIBRARIES) or "-packages/" in file)


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _values(hooks: Any) -> Iterable[Any]:
    return hooks.values() if isinstance(hooks, dict) else ()


def _holds(owner: Any, contents: dict[Any, Any]) -> bool:
    if isinstance(owner, ScriptModule):
        return _same(tuple(script_contents(owner).items()), tuple(contents.items()))
    now = (
        owner if isinstance(owner, dict) else vars(owner) if isinstance(owner, nn.Module) else contents_of(owner) or {}
    )
    if len(now) != len(contents):
        return False
    if WHOLE in contents:
        return _same(now.get(WHOLE), contents[WHOLE])
    return all(map(is_, now.values(), contents.values())) and all(map(is_, now, contents))


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and (all(map(is_, old, new)) or all(map(_same, old, new)))
    if type(old) is ScriptValue:
        old_leaves, old_form = tree_flatten(old)
        new_leaves, new_form = tree_flatten(new)
        return old_form == new_form and all(map(_same, old_leaves, new_leaves))
    return isinstance(old, ATOMS) and bool(old == new)


def _equal(array: Any, copy: Any) -> bool:
    if isinstance(array, numpy.ndarray):
        return bool(array.tobytes() == copy.tobytes())
    if (array.shape, array.dtype, array.device) != (copy.shape, copy.dtype, copy.device):
        return False
    return torch.equal(array, copy) or bool(((array == copy) | (array.isnan() & copy.isnan())).all())


def _size_of(array: Any) -> float:
    """Return the bytes that a copy takes. That is infinite for what cannot change, or cannot be copied back into."""
    if isinstance(array, numpy.ndarray):
        return array.nbytes if array.flags.writeable and not isinstance(array, numpy.memmap) else math.inf
    is_odd = array.is_meta or array.is_nested or array.is_quantized or array.layout != torch.strided
    if is_odd or array.grad_fn or array.is_inference():
        return math.inf
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(array.stride(), array.shape, strict=True))
    return math.inf if is_expanded else int(array.nbytes)


def _version_of(array: Any) -> int:
    return version_of(array) if isinstance(array, torch.Tensor) and not array.is_inference() else 0


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, numpy.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False))


def _set_generator_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(pickle.loads(state))
