"""Looks into state that cannot be pickled, to tell a cache that is made again from what a new process would miss."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy
import torch

from stageward_worker.rank.state.objects import ATOMS, Change, Saved, children_of
from stageward_worker.rank.state.trackers import Tracker
from stageward_worker.tensors.fingerprints import Fingerprint, differ, fingerprints

CURE = "Keep it in tensors, numbers, containers and classes that a module defines."


class UnpicklableValue(NamedTuple):
    """A change that no snapshot can hold, with what can be seen of its value."""

    change: Change
    contents: list[Fingerprint] | None
    """None if it holds an iterator, whose position cannot be seen."""


def unpicklable_in(tracker: Tracker) -> list[UnpicklableValue]:
    changes = tracker.unpicklable(tracker.birth.changes())
    return [UnpicklableValue(change, _contents(change.new, tracker)) for change in changes]


def not_made_again(kept: list[UnpicklableValue], remade: list[UnpicklableValue], tolerance: float) -> Change | None:
    """Return one of the `kept` values that is not among those of a run which has lost them on the way."""
    again = {(each.change.path, each.change.key): each.contents for each in remade}
    for change, contents in kept:
        other = again.get((change.path, change.key))
        if contents is None or other is None or differ(contents, other, tolerance):
            return change
    return None


def _contents(value: object, tracker: Tracker) -> list[Fingerprint] | None:
    born = tracker.birth.paths
    found = fingerprints(value) if isinstance(value, ATOMS) else []
    for each in Saved({"value": value}, born, copied_bytes=0).objects.values():
        if id(each) in born or _is_written_only(each):
            continue
        if isinstance(each, Iterator):
            return None
        if isinstance(each, torch.Tensor | numpy.ndarray):
            found += fingerprints(each)
        else:
            found += fingerprints([child for _, child in children_of(each, {}) if isinstance(child, ATOMS)])
    return found


def _is_written_only(value: object) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or not value.readable())
