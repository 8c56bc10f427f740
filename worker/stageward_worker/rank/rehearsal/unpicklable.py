"""Looks into state that cannot be pickled, to tell a cache that is made again from what a new process would miss."""

from typing import NamedTuple

from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.state.objects import Change, Tracker
from stageward_worker.tensors.fingerprints import Fingerprint, differ, fingerprints

CURE = "Keep it in tensors, numbers, containers and classes that a module defines."


class UnpicklableValue(NamedTuple):
    """A change that no snapshot can hold, with what can be seen of its value."""

    change: Change
    contents: list[Fingerprint] | None
    """None if it holds an iterator, whose position cannot be seen."""


def unpicklable_in(tracker: Tracker) -> list[UnpicklableValue]:
    return [UnpicklableValue(change, _contents(change.new, tracker)) for change in tracker.unpicklable_changes()]


def not_made_again(usual: list[UnpicklableValue], remade: list[UnpicklableValue], tolerance: float) -> Change | None:
    """Return one of the `usual` values that is not among those `remade` by a run which has lost them on the way."""
    remade_contents = {(change.location, change.key): contents for change, contents in remade}
    for change, contents in usual:
        other = remade_contents.get((change.location, change.key))
        if contents is None or other is None or differ(contents, other, tolerance):
            return change
    return None


def note_made_again(findings: Findings, values: list[UnpicklableValue]) -> None:
    """Let saves leave these values out."""
    attributes = [value.change.attribute for value in values]
    earlier = findings.made_again or []
    findings.made_again = earlier + attributes


def _contents(value: object, tracker: Tracker) -> list[Fingerprint] | None:
    data = tracker.data_in(value)
    if data is None:
        return None
    contents = []
    for part in data:
        contents += fingerprints(part)
    return contents
