"""Packs the outside state that first changes in training, apart from what a new process does as well without."""

import io
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from stageward_worker.rank.state.objects.changes import Change
from stageward_worker.rank.state.objects.packing import Packed, size_of
from stageward_worker.rank.state.objects.paths import Path, outermost
from stageward_worker.rank.state.objects.saved import is_opaque
from stageward_worker.rank.state.objects.trackers import Tracker

_LARGEST_CACHE_BYTES = 1 << 20
"""What `microbatch` sets is taken for data if it is larger, and is left for that to read again."""


def pack_late(tracker: Tracker, changes: Iterable[Change], of_data: Collection[Path]) -> tuple[list[Packed], set[Path]]:
    """Return the packed changes, and those of the paths `of_data` that have been left out.

    What the layers or the loss set is packed whatever its size, or else leaves a mark at which a restore refuses.
    """
    by_cache: dict[Path | None, list[Change]] = defaultdict(list)
    for change in changes:
        by_cache[outermost(change.target, of_data)].append(change)
    values = []
    left_out = set()
    for cache, of_cache in by_cache.items():
        if cache is None:
            values += tracker.pack(change for change in of_cache if not _is_handle(change, tracker))
            continue
        packed = pack_cache(tracker, of_cache)
        if packed is None:
            left_out.add(cache)
        else:
            values += packed
    return values, left_out


def pack_cache(tracker: Tracker, changes: Collection[Change]) -> list[Packed] | None:
    """Return None unless all that `microbatch` has set can be saved, as a part would not fit the rest."""
    packed = [packed for packed in map(tracker.try_to_pack, changes) if packed]
    return packed if len(packed) == len(changes) and sum(map(size_of, packed)) <= _LARGEST_CACHE_BYTES else None


def _is_handle(change: Change, tracker: Tracker) -> bool:
    """Whether the new value is a library's link to the world, such as a log's writer, from which nothing is read."""
    value = change.new
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return is_opaque(value) and not isinstance(value, Iterator) and tracker.try_to_pack(change) is None
