"""Finds where the journals of two ranks first part. It is pure.

Healthy ranks may issue the same collective from different lines, or on different sides of their optimizer's step. So
they have parted only where the nth events of a group mean different things, or where one rank gets ahead for good.
A parting is no proof of a hang. It only explains one.
"""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from stageward_coordinator.script.journals import LOCAL, Events, GroupJournal, JournalEvent, RankJournal, stretches
from stageward_proto import control_pb2 as pb

_MOST_COMPARED = 300_000
"""How many events are matched one by one while the ranks' steps differ."""
_SETTLING_STEPS = 2


class Side(NamedTuple):
    """Where one rank was when it parted from another."""

    journal: GroupJournal
    step: int
    place: int
    """The index of its event within the step."""

    @property
    def event(self) -> JournalEvent | None:
        """None if its step has no more."""
        events = self.journal.at(self.step)
        return events[self.place] if self.place < len(events) else None

    @property
    def is_newest(self) -> bool:
        """Whether the rank has got no further."""
        return self.step >= self.journal.last_step and self.place >= len(self.journal.at(self.step)) - 1

    @property
    def earlier(self) -> Events:
        """The events of its step before this one."""
        return self.journal.at(self.step)[: self.place]

    @property
    def is_repeating(self) -> bool:
        """Whether its event is the same as the one before, as in a loop."""
        return self.earlier[-1:] == (self.event,)

    @property
    def is_habitual(self) -> bool:
        """Whether an earlier step of this rank has gone the same way up to here."""
        end = self.place + 1
        so_far = self.journal.at(self.step)[:end]
        return any(events[:end] == so_far for events in self.journal.before(self.step))


class Parting(NamedTuple):
    """The first difference between two ranks."""

    group: str
    sides: tuple[Side, Side]

    @property
    def step(self) -> int:
        return min(side.step for side in self.sides)


@lru_cache(32)
def first_parting(one: RankJournal, other: RankJournal, *, has_one_left: bool) -> Parting | None:
    """Return the earliest in any group of both. A rank that is only behind has not parted, unless it has left."""
    is_whole = one.is_from_start and other.is_from_start
    if one.has_joined or other.has_joined or (is_whole and one.first_step != other.first_step):
        return None
    partings = []
    for group in sorted(one.groups & other.groups):
        journals = one.of_group(group), other.of_group(group)
        sides = _parted_sides(*journals)
        if not sides and has_one_left and not (one.is_cut or other.is_cut):
            sides = _first_unanswered(*journals)
        if sides:
            partings.append(Parting(group, sides))
    first = min(partings, key=_precedence, default=None)
    if first and not is_whole and first.step < max(one.first_step, other.first_step) + _SETTLING_STEPS:
        return None  # They may have parted in a step that has been dropped.
    return first


def passed_over(ahead: RankJournal, behind: RankJournal, until_step: int) -> tuple[int, JournalEvent] | None:
    """Return the step in which a rank took one more batch or forward than usual, and than another that did as usual."""
    own = ahead.of_group(LOCAL)
    others = behind.of_group(LOCAL)
    shared = own.all_events() & others.all_events()
    for steps in stretches(own, others):
        step = steps.start
        if step > until_step:
            break
        in_this_step = sorted(shared.intersection(own.at(step)), key=lambda event: event.purpose == pb.Origin.BATCH)
        for event in in_this_step:
            usual = others.at(step).count(event)
            was_usual = own.at(step - 1).count(event) == others.at(step - 1).count(event)
            if was_usual and own.at(step).count(event) > usual > 0 and step < others.last_step:
                return step, event
    return None


def _precedence(parting: Parting) -> tuple[int, bool]:
    """Within a step, a difference in the modules that are run comes before all that follows from it."""
    purposes = [side.event.purpose for side in parting.sides if side.event]
    return parting.step, pb.Origin.SHARDED_FORWARD not in purposes


def _parted_sides(one: GroupJournal, other: GroupJournal) -> tuple[Side, Side] | None:
    clash = _first_clash(one, other)
    steps = [side.step for side in clash or ()]
    shift = _lasting_shift(one, other)
    if shift is not None:
        steps.append(shift)
    if not steps:
        return None
    difference = _first_difference(one, other, min(steps))
    if difference is None:
        return clash
    # Where one rank's step has ended, the clash tells what it has gone on to.
    is_same_place = clash and any(side in clash and side.event for side in difference)
    return clash if is_same_place else difference


def _aligned(one: GroupJournal, other: GroupJournal) -> Iterator[tuple[Side | None, Side | None]]:
    """Yield the events that meet, and at last the first that meets none. Steps that are the same are left out."""
    queues: tuple[deque[Side], deque[Side]] = deque(), deque()
    compared = 0
    for steps in stretches(one, other):
        meanings = [[event.meaning for event in journal.at(steps.start)] for journal in (one, other)]
        if meanings[0] == meanings[1] and not any(queues):
            continue
        for step in _telling_steps(steps, is_even=len(meanings[0]) == len(meanings[1])):
            for journal, queue in zip((one, other), queues, strict=True):
                queue.extend(Side(journal, step, place) for place in range(len(journal.at(step))))
            compared += 1 + len(meanings[0]) + len(meanings[1])
            if compared > _MOST_COMPARED:
                return
            while all(queues):
                yield queues[0].popleft(), queues[1].popleft()
    if any(queues):
        yield next(iter(queues[0]), None), next(iter(queues[1]), None)


def _telling_steps(steps: range, *, is_even: bool) -> range | list[int]:
    """Steps with as many events on both ranks keep their lag, so those in the middle of a stretch tell nothing new."""
    if is_even and len(steps) > 2 * _SETTLING_STEPS:
        return [*steps[:_SETTLING_STEPS], *steps[-_SETTLING_STEPS:]]
    return steps


def _first_clash(one: GroupJournal, other: GroupJournal) -> tuple[Side, Side] | None:
    for first, second in _aligned(one, other):
        if first and second and first.event and second.event and first.event.meaning != second.event.meaning:
            return first, second
    return None


def _first_unanswered(one: GroupJournal, other: GroupJournal) -> tuple[Side, Side] | None:
    def end_of(journal: GroupJournal, step: int) -> Side:
        return Side(journal, step, len(journal.at(step)))

    for first, second in _aligned(one, other):
        if first and not second:
            return _first_difference(one, other, first.step, by_lines_only=True) or (first, end_of(other, first.step))
        if second and not first:
            return _first_difference(one, other, second.step, by_lines_only=True) or (end_of(one, second.step), second)
    return None


def _lasting_shift(one: GroupJournal, other: GroupJournal) -> int | None:
    """Return the finished step from which one rank has been ahead of the other by more events than before."""
    finished = min(one.last_step, other.last_step)
    first_step = max(one.starts[0], other.starts[0])
    shift = None
    lead = 0
    was_even = True
    for steps in stretches(one, other):
        step = steps.start
        if step >= finished:
            break
        gain = len(one.at(step)) - len(other.at(step))
        if gain and was_even and shift is None and (step > first_step or _parts_at_once(one, other, step)):
            shift = step
            lead = 0
        lead += gain * (min(steps.stop, finished) - step)
        if not lead:
            shift = None
        was_even = not gain
    return shift


def _parts_at_once(one: GroupJournal, other: GroupJournal, step: int) -> bool:
    """Whether a first step's different length is more than a sign that the ranks step at different times."""
    if _first_difference(one, other, step, by_lines_only=True):
        return True
    own = one.all_events()
    others = other.all_events()
    return own < others or others < own


def _first_difference(
    one: GroupJournal, other: GroupJournal, step: int, *, by_lines_only: bool = False
) -> tuple[Side, Side] | None:
    """Return the first place within a step where the ranks differ. With `by_lines_only`, both need an event there."""
    own = one.all_events()
    others = other.all_events()
    known = [{event for events in journal.before(step) for event in events} for journal in (one, other)]
    for place, (first, second) in enumerate(zip_longest(one.at(step), other.at(step))):
        if first == second:
            continue
        if first and second:
            has_each_its_own_line = first not in others and second not in own
            are_counterparts = has_each_its_own_line and (first in known[0]) == (second in known[1])
            if are_counterparts and first.meaning == second.meaning:
                continue
        elif by_lines_only:
            return None
        return Side(one, step, place), Side(other, step, place)
    return None
