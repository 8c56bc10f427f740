"""Sees who reads and sets some attributes of a model's modules."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from torch import nn


class _Watch(NamedTuple):
    """The watched attributes of one module."""

    names: Mapping[str, str]
    on_read: Callable[[str], None]
    on_write: Callable[[str], None]


_watches: dict[int, _Watch] = {}
"""By the id of the module."""


@contextmanager
def watching_accesses(
    names: Mapping[nn.Module, Mapping[str, str]], on_read: Callable[[str], None], on_write: Callable[[str], None]
) -> Iterator[None]:
    """`names` has, for each watched attribute of a module, the name that the two functions are called with.

    Python looks for such hooks only in an object's class. So these modules have a subclass for the while.
    """
    classes: dict[nn.Module, Any] = {module: type(module) for module in names}
    try:
        for module, kind in classes.items():
            _watches[id(module)] = _Watch(names[module], on_read, on_write)
            object.__setattr__(module, "__class__", _watched_subclass(kind))
        yield
    finally:
        for module, kind in classes.items():
            object.__setattr__(module, "__class__", kind)
        _watches.clear()


@cache
def _watched_subclass(kind: Any) -> Any:
    def read(module: nn.Module, key: str) -> Any:
        watch = _watches.get(id(module))  # A copy of the module has the class too.
        if watch and key in watch.names:
            watch.on_read(watch.names[key])
        return kind if key == "__class__" else kind.__getattribute__(module, key)

    def write(module: nn.Module, key: str, value: Any) -> None:
        _note_write(module, key)
        kind.__setattr__(module, key, value)

    def delete(module: nn.Module, key: str) -> None:
        _note_write(module, key)
        kind.__delattr__(module, key)

    methods = {"__getattribute__": read, "__setattr__": write, "__delattr__": delete}
    return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})


def _note_write(module: nn.Module, key: str) -> None:
    watch = _watches.get(id(module))
    if watch and key in watch.names:
        watch.on_write(watch.names[key])
