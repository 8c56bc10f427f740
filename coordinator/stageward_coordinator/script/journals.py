"""Reads the journal that a rank's watcher has kept: the events of each of its steps."""

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from google.protobuf.json_format import Parse

from stageward_proto import control_pb2 as pb

LOCAL = ""
"""The group of the events that concern no other rank."""


class JournalEvent(NamedTuple):
    """A collective, or something that a framework does between collectives. It has the fields of an `Origin`."""

    name: str
    purpose: int
    module: str = ""
    unused: tuple[str, ...] = ()
    lines: tuple[tuple[str, int], ...] = ()
    module_position: int = 0

    @property
    def meaning(self) -> tuple[object, ...]:
        """What has to be the same on all ranks. Their lines may differ."""
        return self.name, self.purpose, self.module, self.unused


Events = tuple[JournalEvent, ...]


class GroupJournal:
    """A rank's events in one group, step by step."""

    def __init__(self, first_step: int, runs: list[tuple[Events, int]]) -> None:
        """`runs` has the events of equal steps, with their number."""
        self._runs = [events for events, _ in runs]
        self.starts = list(accumulate((steps for _, steps in runs), initial=first_step))
        self.last_step = self.starts[-1] - 1
        """It may be unfinished."""

    def at(self, step: int) -> Events:
        index = bisect_right(self.starts, step) - 1
        return self._runs[index] if 0 <= index < len(self._runs) else ()

    def before(self, step: int) -> list[Events]:
        """Return the different steps before that one, the most recent first."""
        earlier = self._runs[: bisect_right(self.starts, step - 1)]
        return list({id(events): events for events in reversed(earlier)}.values())

    def all_events(self) -> set[JournalEvent]:
        return {event for events in self.before(self.last_step + 1) for event in events}


class RankJournal:
    """A rank's events in all its groups."""

    def __init__(self, message: pb.Journal) -> None:
        self._message = message
        self._events = [(origin.group, event_of(origin)) for origin in message.origins]
        self._by_group: dict[str, GroupJournal] = {}
        self.groups = set(message.groups)
        self.first_step = message.first_step
        self.last_step = message.first_step + sum(message.run_steps) - 1
        self.is_from_start = message.is_from_start
        self.is_cut = message.is_cut
        self.has_joined = any(origin.purpose == pb.Origin.JOIN for origin in message.origins)

    def of_group(self, group: str) -> GroupJournal:
        if group not in self._by_group:
            own = {number: event for number, (its_group, event) in enumerate(self._events) if its_group == group}
            patterns = [
                tuple(own[number] for number in pattern.origins if number in own) for pattern in self._message.patterns
            ]
            runs = zip(self._message.run_patterns, self._message.run_steps, strict=True)
            self._by_group[group] = GroupJournal(self.first_step, [(patterns[number], steps) for number, steps in runs])
        return self._by_group[group]


@lru_cache(32)
def read_journal(packed: bytes) -> RankJournal:
    return RankJournal(Parse(zlib.decompress(packed), pb.Journal(), ignore_unknown_fields=True))


def event_of(origin: pb.Origin) -> JournalEvent:
    lines = tuple((place.file, place.line) for place in origin.places)
    return JournalEvent(origin.name, origin.purpose, origin.module, tuple(origin.unused), lines, origin.module_position)


def stretches(one: GroupJournal, other: GroupJournal) -> Iterator[range]:
    """Yield the ranges of steps in which neither journal changes, from the first step that both have."""
    first_step = max(one.starts[0], other.starts[0])
    bounds = sorted(start for start in {*one.starts, *other.starts} if start >= first_step)
    for start, stop in pairwise(bounds):
        yield range(start, stop)
