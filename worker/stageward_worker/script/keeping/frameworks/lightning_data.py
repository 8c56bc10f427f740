"""Returns Lightning's loaders to the place in an epoch that they had before a restart."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from stageward_worker.script.keeping import randomness
from stageward_worker.script.keeping.frameworks.overrides import overridden


class EpochPlace:
    """How far the training loaders have got, and the random numbers from which they have drawn this epoch's order.

    A sampler draws that when its iterator is made if there are workers, and otherwise when the first batch is fetched.
    """

    def __init__(self, trainer: Any) -> None:
        self._fit_loop = trainer.fit_loop
        self._at_new_iterator: randomness.RandomState = {}
        self._at_first_fetch: randomness.RandomState = {}

    def note_new_iterator(self, fetcher: Any) -> None:
        if fetcher is self._fit_loop._data_fetcher:
            self._at_new_iterator = randomness.capture(self._generators())

    def note_first_fetch(self) -> None:
        self._at_first_fetch = randomness.capture(self._generators())

    def capture(self) -> dict[str, Any]:
        loaders = self._fit_loop._combined_loader._state_dicts()  # Lightning saves only those of rank 0.
        return {
            "at_new_iterator": self._at_new_iterator,
            "at_first_fetch": self._at_first_fetch,
            "loaders": loaders,
            "fetched_ahead": self._fetched_ahead() if loaders else [],
        }

    def return_to(self, place: dict[str, Any], fetcher: Any) -> None:
        """Begin the epoch again in the same order, and pass over the batches that have been trained on."""
        combined = self._fit_loop._combined_loader
        batches = self._fit_loop.epoch_loop.batch_progress.current.ready
        if place["loaders"]:
            combined._load_state_dicts(place["loaders"])
            with overridden(fetcher, prefetch_batches=0):
                iter(fetcher)
            if place["fetched_ahead"]:
                fetcher.batches = place["fetched_ahead"]
        else:
            self._replay(place, fetcher, batches)
        self._at_first_fetch = place["at_first_fetch"]
        fetcher.fetched = batches + len(getattr(fetcher, "batches", ()))  # It may have fetched some ahead.
        if fetcher.length is not None:
            fetcher.done = batches >= fetcher.length  # With more ranks, the epoch is shorter.

    def _fetched_ahead(self) -> list[Any]:
        """Return the batches that a loader's own state has passed, though they have not been trained on."""
        return list(getattr(self._fit_loop._data_fetcher, "batches", ()))

    def _replay(self, place: dict[str, Any], fetcher: Any, batches: int) -> None:
        """Where the loader has indices, skip those. The last batch is loaded even so, to make the sampler draw now."""
        loader, *others = self._fit_loop._combined_loader.flattened
        has_indices = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        unloaded = batches - 1 if has_indices and not others else 0
        with ExitStack() as stack:
            if unloaded:
                name = "sampler" if loader.batch_sampler is None else "batch_sampler"
                stack.enter_context(overridden(loader, **{name: _SkippingOnce(getattr(loader, name), unloaded)}))
            self._fit_loop._combined_loader.reset()  # Persistent workers would keep their sampler.
            randomness.restore(place["at_new_iterator"], self._generators())
            iter(fetcher)
        randomness.restore(place["at_first_fetch"], self._generators())
        for _ in range(batches - unloaded):
            next(fetcher, None)

    def _generators(self) -> list[torch.Generator]:
        """Return those that the script has given to its loaders and samplers."""
        loaders = self._fit_loop._combined_loader.flattened
        owners = [*loaders, *(getattr(loader, "sampler", None) for loader in loaders)]
        generators = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in generators if isinstance(generator, torch.Generator)]


class _SkippingOnce:
    """A sampler without its first indices, in the first pass that yields any. Persistent workers make later ones."""

    def __init__(self, sampler: Iterable[Any], count: int) -> None:
        self._sampler: Any = sampler
        self._count = count

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        count = self._count
        self._count = 0
        yield from islice(self._sampler, count, None)
