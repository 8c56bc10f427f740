"""Makes sure that a micro-batch depends on its step and its index alone, as every replay and every cut assumes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from stageward.spec.checks import Check
from stageward_worker.private_torch import tree_leaves, tree_map_only
from stageward_worker.rank.comm.messages import shares_memory
from stageward_worker.rank.pipeline.blame import is_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.rehearsal.trial import LayerTrial, Play, Variation
from stageward_worker.rank.state.attributes import save_surroundings
from stageward_worker.rank.state.objects import Change
from stageward_worker.rank.storage.settings import hash_of
from stageward_worker.tensors.fingerprints import Fingerprint, differ, fingerprints

Answers = dict[str, list[Fingerprint]]
"""What calls such as `microbatch(1, 0)` have returned."""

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
        before = save_surroundings(context.workload.source)
        self._batches: list[Any] = []
        self._changes: list[list[Change]] = []
        self._is_exposed = False
        for index in _indices(context):
            asked = _ask(context, 1, index)
            self._is_exposed |= _overlap(*asked)
            self._batches.append(_cloned(asked))
            self._changes.append([change.frozen() for change in before.changes()])
        self.changes = [change for changes in self._changes for change in changes]
        """What `microbatch` has been seen to change in the surroundings."""
        self.answers: Answers = {}
        self._lent: Any = None
        self._drifting: list[Change] = []
        """What asking for micro-batch 0 again leaves in the surroundings, where that is not what it left at first."""
        if _is_checked(context):
            self._is_exposed |= _overlap(asked, _ask(context, 1, index))
            self.answers = ask_all(context, backwards=False, then=lambda: self.changes.extend(before.changes()))
            for number, batch in zip(_indices(context), self._batches, strict=True):
                self.compare({f"microbatch(1, {number})": fingerprints(batch)}, "when it is called again")
            self.compare(ask_all(context, backwards=True), "when it is called again")
            first = {change.place: change.new for change in self._changes[0]}
            self._drifting = [
                change.frozen()
                for change in before.changes()
                if change.place in first
                and differ(fingerprints(first[change.place]), fingerprints(change.new), _TOLERANCE)
            ]

    def read(self, index: int) -> tuple[Any, Any]:
        """Return a copy of micro-batch 0 or 1, and leave in the surroundings what asking for it does."""
        for change in self._changes[index]:
            change.redo()
        batch = _cloned(self._batches[index])
        if index == 0:
            self._lent = batch
        return batch  # type: ignore[no-any-return]

    def digest(self) -> str:
        """Return a hash of the first micro-batch that rounding seldom changes, or nothing if it may be erratic."""
        if not self.answers:
            return ""
        return hash_of([f"{number:.2e}" for fingerprint in fingerprints(self._batches[0]) for number in fingerprint])

    def compare(self, answers: Answers, occasion: str) -> None:
        cure = _CURE_OF_A_DATASET if self._context.workload.has_dataset else _CURE
        for call in sorted(answers.keys() & self.answers.keys()):
            if differ(answers[call], self.answers[call], _TOLERANCE):
                self._context.job.refuse(Check.DATA, f"workload: {call} returns other data {occasion}. {cure}")

    def check_reader(self, culprit: str, trial: LayerTrial, usual: Play) -> None:
        """Refuse a layer that reads what `microbatch` leaves, if that depends on how often it has been called."""

        def matters(changes: list[Change]) -> bool:
            return trial.outputs_differ(usual, trial.play("F0", variation=Variation(changes=changes)))

        if self._drifting and matters(self._drifting) and not trial.is_erratic():
            read = next((change for change in self._drifting if matters([change])), self._drifting[0])
            raise Check.DATA.refusal(
                f"workload: {culprit} reads {read}, which microbatch changes anew each time that it is called. {_CURE}"
            )

    def check_kept(self, culprit: str, run: Callable[[], object]) -> None:
        """Refuse code that spoils data in place which the workload keeps, or which is both input and target.

        `run` passes micro-batch 0 through that code. A change that is the same when it is made twice does no harm.
        """
        if not (self._is_exposed and _is_checked(self._context)):
            return
        original = self._batches[0]
        run()
        if differ(once := fingerprints(self._lent), fingerprints(original), 0):
            self._batches[0] = self._lent
            run()
            self._batches[0] = original
            if differ(fingerprints(self._lent), once, _TOLERANCE) or _overlap(*_ask(self._context, 1, 0)):
                raise Check.DATA.refusal(
                    f"workload: {culprit} changes its data in place, and microbatch returns tensors that it keeps or "
                    "that share memory. Return clones of them, or avoid the in-place operation."
                )


def ask_all(context: RankContext, *, backwards: bool, then: Callable[[], object] = tuple) -> Answers:
    """Ask for a few micro-batches, and call `then` after each. Going backwards ends with the very first."""
    job = context.job
    calls: list[tuple[int | None, int]] = [(1, index) for index in dict.fromkeys(_indices(context))]
    calls += [(2, 0)] * (context.workload.steps > 1) + [(None, 0)] * bool(job.eval)
    answers = {}
    for step, index in (calls[::-1] if backwards else calls) if _is_checked(context) else ():
        call = f"microbatch({step}, {index})" if step else f"eval_microbatch({index})"
        try:
            answers[call] = fingerprints(_ask(context, step, index))
        except Exception as error:
            # An error in a later step is for that step to report, since a retry may get past it.
            if step == 1 or is_internal(error):
                raise
        then()
    return answers


def _is_checked(context: RankContext) -> bool:
    return not context.workload.is_built_in and Check.DATA not in context.job.waive


def _indices(context: RankContext) -> tuple[int, int]:
    """A job with a single micro-batch in each step has no second one to offer."""
    return 0, int((context.job.pipeline.microbatches or 1) * context.job.data_parallel.ranks > 1)


def _ask(context: RankContext, step: int | None, index: int) -> tuple[Any, Any]:
    context.seeds.all_for("data", step or 0, index)
    return context.workload.microbatch(step, index) if step else context.workload.eval_microbatch(index)


def _cloned(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, batch)


def _overlap(one: Any, other: Any) -> bool:
    return any(shares_memory(a, b) for a in _dense(one) for b in _dense(other))


def _dense(value: Any) -> Iterable[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf) and leaf.layout == torch.strided]
