"""`stageward.keep`, with which a hand-written training loop goes on from a recent step after a restart."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol


class Stateful(Protocol):
    """A model, an optimizer, a scheduler, a loader, or anything else that can give and take its state."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class LoopKeeper(Protocol):
    """What keeps and restores a loop's objects. Making one restores them."""

    restored_step: int

    def before_step(self) -> None: ...

    def after_step(self, step: int, *, is_last: bool) -> None: ...


make_keeper: Callable[[Mapping[str, Stateful]], LoopKeeper] | None = None
"""Stageward sets this in the ranks that it has started. Under any other launcher, nothing is kept."""


class KeptLoop:
    """Counts a training loop's steps, and has its objects kept between two of them."""

    def __init__(self, keeper: LoopKeeper | None) -> None:
        self._keeper = keeper
        self.step = keeper.restored_step if keeper else 0
        """The last step that has finished, in this process or before a restart."""

    def steps(self, last: int) -> Iterator[int]:
        """Yield the numbers of the steps that are left, up to and including `last`. A new run begins with step 1."""
        for step in range(self.step + 1, last + 1):
            if self._keeper:
                self._keeper.before_step()
            yield step
            self.step = step
            if self._keeper:
                self._keeper.after_step(step, is_last=step == last)


def keep(**objects: Stateful) -> KeptLoop:
    """Have these objects kept in memory, with the random generators. After a restart, load their state into them.

    Every rank has to call this, once the objects are built and before it iterates over a loader among them.
    """
    if not objects:
        raise TypeError("keep() needs the objects to keep, as in keep(model=model, optimizer=optimizer).")
    for name, kept in objects.items():
        if not (hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")):
            raise TypeError(
                f"keep({name}=...): a {type(kept).__name__} has no state_dict and load_state_dict. "
                "For a DataLoader, use torchdata's StatefulDataLoader in its place."
            )
    return KeptLoop(make_keeper(objects) if make_keeper else None)
