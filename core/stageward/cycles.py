"""The search for a cycle of waits, which plans and scripts share."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Waiter = TypeVar("Waiter", bound=Hashable)


def first_cycle(heads: Iterable[Waiter], obstacle: Callable[[Waiter], Waiter | None]) -> list[Waiter]:
    """Follow the waits from each of `heads`, and return the first cycle. The list is empty if there is none.

    `obstacle` gives the one thing that holds a waiter up, or None.
    """
    cleared: set[Waiter] = set()
    for head in heads:
        path: dict[Waiter, int] = {}
        waiter: Waiter | None = head
        while waiter is not None and waiter not in cleared and waiter not in path:
            path[waiter] = len(path)
            waiter = obstacle(waiter)
        if waiter is not None and waiter in path:
            return list(path)[path[waiter] :]
        cleared.update(path)
    return []
