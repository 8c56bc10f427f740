"""Holds many objects against their saved contents at once, quickly enough to do so for each micro-batch."""

from collections.abc import Iterable
from itertools import chain, starmap
from operator import is_
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from stageward_worker.rank.state.objects.contents import still_has

_PLAIN_KEYS = (str, int)
"""These can be compared by equality, which a list does faster than by identity."""


class SavedContents:
    """Most objects are modules and plain dictionaries, which it compares without a loop in Python."""

    def __init__(self, saved: Iterable[tuple[Any, dict[Any, Any]]]) -> None:
        """`saved` has each object with its contents."""
        self._empty: list[dict[Any, Any]] = []
        self._filled: list[dict[Any, Any]] = []
        self._others = []
        copies = []
        for owner, contents in saved:
            is_module = isinstance(owner, nn.Module) and not isinstance(owner, ScriptModule)
            mapping = vars(owner) if is_module else owner
            if type(mapping) is not dict or not all(type(key) in _PLAIN_KEYS for key in contents):
                self._others.append((owner, contents))
            elif contents:
                self._filled.append(mapping)
                copies.append(contents)
            else:
                self._empty.append(mapping)
        self._keys = list(chain.from_iterable(copies))
        self._values = list(chain.from_iterable(map(dict.values, copies)))
        self._lengths = list(map(len, copies))

    def are_current(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and all(map(is_, chain.from_iterable(map(dict.values, self._filled)), self._values))
            and list(chain.from_iterable(self._filled)) == self._keys
            and all(starmap(still_has, self._others))
        )
