"""Refuses outer code that keeps state from one forward to the next, which a stage would undo or never reach.

What it only leaves behind, such as a cache or a loss for the log, does no harm. A part may keep any state.
"""

import gc
from collections.abc import Iterable, Sequence
from itertools import chain, filterfalse

import torch

from stageward.spec.checks import Check
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.own_forward.outer_state import CURE, OuterState
from stageward_worker.rank.own_forward.part_state import attribute_at
from stageward_worker.rank.rehearsal.whole_model.blocks import Blocks
from stageward_worker.rank.rehearsal.whole_model.recording import Recording, Value
from stageward_worker.rank.rehearsal.whole_model.runs import Case, ModelRuns
from stageward_worker.rank.state.objects import Change
from stageward_worker.tensors.fingerprints import differ, fingerprints
from stageward_worker.workloads.whole.outline import Outline, is_within, parent_of


def harmless_changes(
    runs: ModelRuns, outline: Outline, cases: Sequence[Case], recordings: Sequence[Recording]
) -> list[str]:
    """Return what the outer code has changed in the cases' recordings, unless a forward depends on that."""
    outer = outer_state_of(runs, outline)
    changes = [list(filter(outer.covers, recording.changes)) for recording in recordings]
    if changes[0]:
        _check_not_carried_over(runs, outer, cases, changes[0], recordings[1])
    checked = [*changes[0], *chain.from_iterable(changes[2:])]  # The last are an evaluation's.
    return sorted(set(map(outer.place_of, checked)))


def outer_state_of(runs: ModelRuns, outline: Outline) -> OuterState:
    model = runs.workload.model
    return OuterState(model, [*map(model.get_submodule, outline.parts), runs.workload.source], copies_tensors=False)


def within_parts(outline: Outline, changes: Iterable[Change]) -> list[str]:
    """Return the attributes within the parts that these changes are in."""
    names = {attribute_at(change.location) for change in changes}
    return sorted(name for name in names if any(is_within(parent_of(name), part) for part in outline.parts))


def changed_anew(runs: ModelRuns, outline: Outline, case: Case) -> list[str]:
    """Return the attributes of the parts that a forward changes if it is repeated, where several layers hold one."""
    shared = [part for part in outline.parts if len(outline.layers_with(part)) > 1]
    if not any(is_within(name, part) for name in outline.changed_in_parts for part in shared):
        return []
    with runs.undoing():
        runs.record_and_leave(case)
        after_first = OuterState(runs.workload.model, [runs.workload.source], copies_tensors=False)
        runs.record_and_leave(case)
        return within_parts(outline, after_first.changes_so_far())


def _check_not_carried_over(
    runs: ModelRuns, outer: OuterState, cases: Sequence[Case], left: Sequence[Change], second: Recording
) -> None:
    """`left` is what the forward of the first case changes, and `second` is the recording of the next case."""
    job = runs.context.job
    tolerance = tolerance_for(runs.context.device.type, job.precision)
    expected = {change.place: fingerprints(change.new) for change in left}

    def record_after_first(case: Case) -> Recording:
        """Only the outer code's changes are left between the two."""
        with runs.undoing():
            runs.record_and_leave(cases[0])
            for change in filterfalse(outer.covers, runs.state.changes_so_far()):
                change.undo()
            return runs.record_and_leave(case)

    record_after_first(cases[0])
    for change in filter(outer.covers, runs.state.changes):
        is_in_place = isinstance(change.owner, torch.Tensor)
        if is_in_place or differ(expected.get(change.place, []), fingerprints(change.new), tolerance):
            job.refuse(Check.STATE, f"workload: the forward changes {change} anew each time. {CURE}")

    if differ(fingerprints(second.loss), fingerprints(record_after_first(cases[1]).loss), tolerance):
        names = " or ".join(map(str, left[:4]))
        job.refuse(Check.STATE, f"workload: the forward depends on {names}, which it has set before. {CURE}")


def check_caches(runs: ModelRuns, blocks: Blocks, recordings: Sequence[Recording]) -> None:
    """Refuse a tensor of the outer code that outlives its forward, although all that could be found has been undone."""
    runs.state.changes = []
    for recording in recordings:
        recording.changes.clear()
    if any(_kept(recording, blocks) for recording in recordings):
        gc.collect()
    for recording in recordings:
        for value in _kept(recording, blocks):
            runs.context.job.refuse(
                Check.STATE,
                f"workload: the tensor that {value.line} makes between the model's blocks outlives the forward, as in "
                "a function's cache. Make it anew each time, or move that code into a module of its own.",
            )


def _kept(recording: Recording, blocks: Blocks) -> list[Value]:
    kept = []
    for value in recording.values:
        first, *_ = value.producers
        is_in_forward = 0 < first.moment < recording.forward_ended
        if is_in_forward and value.is_new and blocks.is_outer(first.call) and value.reference() is not None:
            kept.append(value)
    return kept
