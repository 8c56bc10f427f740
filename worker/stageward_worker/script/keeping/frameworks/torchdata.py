"""What `keep` has to know of torchdata's `StatefulDataLoader`, beyond its `state_dict`."""

import sys
from typing import Any

from stageward_worker.script.keeping import randomness


def is_stateful_loader(kept: object) -> bool:
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(kept, module.StatefulDataLoader)


def state_of(loader: Any) -> Any:
    """A loader that has no iterator would make one if it were asked, and the script would get that as its own."""
    if loader._iterator is None:
        return loader.next_iter_state or {}
    return loader.state_dict()


def has_given_last_batch(loader: Any) -> bool:
    """Whether nothing is left of a pass whose end the script has not seen yet."""
    iterator = loader._iterator
    if iterator is None or iterator._finished:
        return False
    try:
        return bool(iterator._num_yielded == len(loader))
    except TypeError:  # It has no length.
        return False


def resume_without_drawing(loader: Any) -> None:
    """Keep the iterator that takes up the loaded state from drawing a seed. The one that it stands for has done so."""

    def make_iterator() -> Any:
        del loader._get_iterator
        with randomness.left_unchanged():
            return loader._get_iterator()

    if loader.next_iter_state:
        loader._get_iterator = make_iterator


class EarlyIterator:
    """The iterator that a loader has before the loop begins, if it has one."""

    def __init__(self, loader: Any) -> None:
        self._iterator = None if loader._initial_iter_for_state_dict else loader._iterator
        self._yielded = self._iterator._num_yielded if self._iterator is not None else 0
        self._indices = self._iterator._sampler_iter if self._iterator is not None else None

    @property
    def had_yielded(self) -> bool:
        return self._yielded > 0

    def is_in_use(self) -> bool:
        """Whether it has yielded more since. Persistent workers begin a new pass in the same object."""
        if self._iterator is None or self._iterator._sampler_iter is not self._indices:
            return False
        return bool(self._iterator._num_yielded > self._yielded)
