"""Makes sure that a micro-batch depends on its step and its index alone, as every replay and every cut assumes."""

from collections.abc import Callable
from itertools import chain, product
from typing import Any

import torch

from stageward.spec.checks import Check
from stageward_worker.private_torch import tree_map_only
from stageward_worker.rank.comm.messages import shares_memory
from stageward_worker.rank.pipeline.blame import is_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.profiling.meter import dense_tensors
from stageward_worker.rank.rehearsal.trial import LayerTrial, TrialResult, Variation, layer_name
from stageward_worker.rank.state.objects import Change, Saved, save_outside_state
from stageward_worker.rank.storage.settings import hash_of
from stageward_worker.tensors.fingerprints import Fingerprint, differ, fingerprints

DataFingerprints = dict[str, list[Fingerprint]]
"""The fingerprints of what calls such as `microbatch(1, 0)` have returned, by the text of the call."""

_TOLERANCE = 1e-5
_CURE = (
    "The first and the last stage each ask for a micro-batch, and a recovery asks again. So work it out from the "
    "arguments alone, for example as dataset[step * count + index], and draw from the global random generators."
)
_CURE_OF_A_DATASET = (
    "Several processes read each example of dataset(), and a recovery reads it again. So work it out from its index "
    "alone, keep no state in collate, and draw from the global random generators."
)


class Sample:
    """The first two micro-batches of step 1, which the probe hands to layers in place of asking the workload."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.is_checked = _is_checked(context)
        """Whether the workload's data is checked at all. A built-in workload's is not."""
        self._batches: list[Any] = []
        self._changes_by_batch: list[list[Change]] = []
        self.changes: list[Change] = []
        """What `microbatch` has been seen to change in the outside state."""
        self._shares_memory = False
        """Whether `microbatch` returns tensors that it keeps, or an input and a target in the same memory."""
        self._expected: DataFingerprints = {}
        self._last_first_batch: Any = None
        """The copy of micro-batch 0 that `read` has last handed out."""
        self._drifting: list[Change] = []
        """What asking for micro-batch 0 again leaves in the outside state, where that is not what it left at first."""

        before = save_outside_state(context.workload.source)
        for index in _indices(context):
            batch = _ask(context, 1, index)
            inputs, target = batch
            self._shares_memory |= _overlap(inputs, target)
            self._batches.append(_cloned(batch))
            changes = [change.frozen() for change in before.changes()]
            self._changes_by_batch.append(changes)
            self.changes += changes
        if self.is_checked:
            self._shares_memory |= _overlap(batch, _ask(context, 1, index))
            self._check_repeatable(before)
            self._drifting = self._find_drifting(before)

    def read(self, index: int) -> tuple[Any, Any]:
        """Return a copy of micro-batch 0 or 1, and leave in the outside state what asking for it does."""
        for change in self._changes_by_batch[index]:
            change.redo()
        batch: tuple[Any, Any] = _cloned(self._batches[index])
        if index == 0:
            self._last_first_batch = batch
        return batch

    def digest(self) -> str:
        """Return a hash of the first micro-batch that rounding seldom changes, or "" if the data is not checked."""
        if not self.is_checked:
            return ""
        numbers = chain.from_iterable(fingerprints(self._batches[0]))
        return hash_of([f"{number:.2e}" for number in numbers])

    def compare(self, actual: DataFingerprints, occasion: str) -> None:
        """Refuse data that is not what the same calls have returned before. `occasion` goes into the message."""
        cure = _CURE_OF_A_DATASET if self._context.workload.has_dataset else _CURE
        for call in sorted(actual.keys() & self._expected.keys()):
            if differ(actual[call], self._expected[call], _TOLERANCE):
                self._context.job.refuse(Check.DATA, f"workload: {call} returns other data {occasion}. {cure}")

    def check_reader(self, trial: LayerTrial, usual: TrialResult) -> None:
        """Refuse a layer that reads what `microbatch` leaves, if that depends on how often it has been called."""

        def matters(changes: list[Change]) -> bool:
            return trial.outputs_differ(usual, trial.run("F0", variation=Variation(changes=changes)))

        if not self._drifting or not matters(self._drifting) or trial.is_unrepeatable():
            return
        read = self._drifting[0]
        for suspect in self._drifting:
            if matters([suspect]):
                read = suspect
                break
        name = layer_name(self._context, trial.index)
        raise Check.DATA.refusal(
            f"workload: {name} reads {read}, which microbatch changes anew each time that it is called. {_CURE}"
        )

    def check_changes_in_place(self, trial: LayerTrial) -> None:
        """Refuse a layer that changes data in place which the workload keeps, or which is both input and target.

        A change that is the same when it is made twice does no harm.
        """
        if not (self._shares_memory and self.is_checked):
            return
        original = self._batches[0]
        trial.run("F0")
        after_one_run = fingerprints(self._last_first_batch)
        if not differ(after_one_run, fingerprints(original), 0):
            return
        self._batches[0] = self._last_first_batch
        trial.run("F0")
        self._batches[0] = original
        after_two_runs = fingerprints(self._last_first_batch)
        if differ(after_two_runs, after_one_run, _TOLERANCE) or _overlap(*_ask(self._context, 1, 0)):
            name = layer_name(self._context, trial.index)
            raise Check.DATA.refusal(
                f"workload: {name} changes its data in place, and microbatch returns tensors that it keeps or "
                "that share memory. Return clones of them, or avoid the in-place operation."
            )

    def _check_repeatable(self, before: Saved) -> None:
        """Ask for the micro-batches again, first in order and then backwards."""
        context = self._context
        self._expected = fingerprint_microbatches(
            context, backwards=False, after_each=lambda: self.changes.extend(before.changes())
        )
        for index, batch in zip(_indices(context), self._batches, strict=True):
            self.compare({f"microbatch(1, {index})": fingerprints(batch)}, "when it is called again")
        self.compare(fingerprint_microbatches(context, backwards=True), "when it is called again")

    def _find_drifting(self, before: Saved) -> list[Change]:
        """Compare the outside state with what the very first call left. The last call has to have been the same."""
        at_first = {change.place: change.new for change in self._changes_by_batch[0]}
        drifting = []
        for change in before.changes():
            if change.place not in at_first:
                continue
            if differ(fingerprints(at_first[change.place]), fingerprints(change.new), _TOLERANCE):
                drifting.append(change.frozen())
        return drifting


def fingerprint_microbatches(
    context: RankContext, *, backwards: bool, after_each: Callable[[], object] = lambda: None
) -> DataFingerprints:
    """Ask for a few micro-batches, unless the data is not checked. Going backwards ends with the very first."""
    if not _is_checked(context):
        return {}
    # Each call is a step and an index. An evaluation's has None for its step.
    calls: list[tuple[int | None, int]] = [(1, index) for index in dict.fromkeys(_indices(context))]
    if context.workload.steps > 1:
        calls.append((2, 0))
    if context.job.eval:
        calls.append((None, 0))
    if backwards:
        calls.reverse()
    by_call = {}
    for step, index in calls:
        call = f"microbatch({step}, {index})" if step else f"eval_microbatch({index})"
        try:
            by_call[call] = fingerprints(_ask(context, step, index))
        except Exception as error:
            # An error in a later step is for that step to report, since a retry may get past it.
            if step == 1 or is_internal(error):
                raise
        after_each()
    return by_call


def _is_checked(context: RankContext) -> bool:
    return not context.workload.is_built_in and Check.DATA not in context.job.waive


def _indices(context: RankContext) -> tuple[int, int]:
    """Return the indices of two micro-batches of a step. A job with only one in each step offers that one twice."""
    per_replica = context.job.pipeline.microbatches or 1
    has_second = per_replica > 1 or context.job.data_parallel.ranks > 1
    return (0, 1) if has_second else (0, 0)


def _ask(context: RankContext, step: int | None, index: int) -> tuple[Any, Any]:
    context.seeds.all_for("data", step or 0, index)
    return context.workload.microbatch(step, index) if step else context.workload.eval_microbatch(index)


def _cloned(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, batch)


def _overlap(one: Any, other: Any) -> bool:
    return any(shares_memory(*pair) for pair in product(dense_tensors(one), dense_tensors(other)))
