"""Finds a stage that has begun to depend on what another leaves in the outside state.

A stand-in catches most such reads at once. But a stage has none for what it changes too, and `is` goes past one. So a
step is run once more, as a trial in which one forward of each stage is given what the others have left. Its result has
to be the same. The trial is discarded, and the step that counts is an ordinary one.

That is done now and then, and for each of the `suspect_forwards`, in evaluations too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NoReturn

from stageward.spec.checks import Check
from stageward.wording import first_few
from stageward_worker.private_torch import without_function_modes
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.state.objects import Change
from stageward_worker.rank.training.late_changes import LateChanges, Occasion
from stageward_worker.rank.training.late_runs import Result, are_same
from stageward_worker.rank.training.stage_writes import StageWrites
from stageward_worker.rank.training.suspect_forwards import EARLY_STEP, EVERY_STEPS, SuspectForwards
from stageward_worker.rank.training.trial_writes import PURPOSE, TrialWrites


class _Run(Enum):
    """What a run of a step is for."""

    NOTING = auto()
    TRIAL = auto()
    LAST = auto()


@dataclass
class _ForwardCheck:
    """How far the check of the forwards at one position in a step has got."""

    position: int
    run: _Run = _Run.NOTING
    writes: TrialWrites | None = None
    results: list[Result] = field(default_factory=list)
    """That of the run in which the writes were noted, and then those of the trials."""
    has_differed_twice: bool = False


class SharedReads:
    """One rank's side of that check, for one attempt."""

    def __init__(self, model: Model, changes: LateChanges, hosts: HostGroup, can_repeat: Callable[[], bool]) -> None:
        """`can_repeat` says whether all that the run under way has changed on this rank can be undone."""
        self._model = model
        self._context = model.context
        self._changes = changes
        self._hosts = hosts
        self._can_repeat = can_repeat
        self._has_others = model.context.job.pipeline.ranks > 1
        self._writes = StageWrites(model, changes)
        self._suspects = SuspectForwards(model, changes)
        self._occasion = Occasion(0, is_training=False)
        self._check: _ForwardCheck | None = None
        self._checked: set[int] = set()
        """The positions whose checks have begun on this occasion."""

    @property
    def is_trial(self) -> bool:
        return self._check is not None and self._check.run is _Run.TRIAL

    @property
    def has_news(self) -> bool:
        """Whether this rank asks for a check, or its stages have left something for the others."""
        return bool(self._suspects.positions - self._checked or self._writes.noted)

    def begin(self, occasion: Occasion) -> None:
        """Call it before each run."""
        if occasion != self._occasion:
            self._occasion = occasion
            self._checked = set()
            self._begin_check([0] if self._is_due() else [])
        self._writes.noted = []
        self._suspects.begin(occasion)

    def watching(self, batch: Batch) -> Batch:
        """Return the batch with the hooks that this run needs."""
        check = self._check
        if check and check.writes and self.is_trial:
            return self._with_hooks(batch, check.position, check.writes)
        if self._has_others:
            batch = replace(batch, around_forward=self._suspects.around_forward)
        return self._with_hooks(batch, check.position, self._writes) if check and check.run is _Run.NOTING else batch

    def look(self, late_changes: Sequence[Change]) -> None:
        """Call it when all of the run's work has been issued, with its changes that the rehearsal did not see."""
        if self._has_others:
            self._suspects.look(late_changes)

    def wants_another(self, result: Result, *, has_any_news: bool) -> bool:
        """Whether to discard the run and make it again. All ranks call it, and get the same answer."""
        check = self._check
        if check and check.run is not _Run.NOTING:
            self._compare(check, result)
            if self._check:
                return True
        self._check = None
        if not has_any_news:
            return False
        own = sorted(self._suspects.positions - self._checked), self._can_repeat()
        asked, able = zip(*self._hosts.gather_json(PURPOSE, own), strict=True)
        if not all(able):
            self._suspects.put_off()
            return False
        if check and check.run is _Run.NOTING and self._begin_trial(check, result):
            return True
        self._begin_check([position for of_rank in asked for position in of_rank])
        return self._check is not None

    def _is_due(self) -> bool:
        step, is_training = self._occasion
        is_due = step in (EARLY_STEP, self._context.workload.steps) or step % EVERY_STEPS == 0
        return is_due and is_training and self._has_others

    def _begin_check(self, positions: Sequence[int]) -> None:
        """Begin with the first of them, if there is any."""
        self._check = _ForwardCheck(min(positions)) if positions else None
        if self._check:
            self._checked.add(self._check.position)

    def _begin_trial(self, check: _ForwardCheck, result: Result) -> bool:
        """Return False if no stage has anything to be given."""
        writes = TrialWrites(self._model, self._changes, self._writes, self._hosts)
        if writes.has_any_for_rank:
            self._suspects.stay_alert()
        if writes.names:
            self._check = replace(check, run=_Run.TRIAL, writes=writes, results=[result])
        return bool(writes.names)

    def _compare(self, check: _ForwardCheck, result: Result) -> None:
        """A difference counts only if both results repeat. A device's error or changing data would not."""
        assert check.writes
        if check.run is _Run.LAST:
            if check.has_differed_twice and are_same(self._context, check.results[0], result):
                self._refuse(check.writes.names)
            self._check = None
            return
        check.results.append(result)
        first, *trials = check.results
        if len(trials) == 2 or are_same(self._context, first, result):
            check.run = _Run.LAST
        check.has_differed_twice = len(trials) == 2 and are_same(self._context, *trials)

    def _with_hooks(self, batch: Batch, position: int, watcher: StageWrites | TrialWrites) -> Batch:
        """The watcher is called around each stage's layers and its loss, in the forward at that position."""
        stages = self._model.stages
        starts = {min(stage.layers): index for index, stage in stages.items()}
        ends = {max(stage.layers) + stage.has_loss: index for index, stage in stages.items()}
        coming: set[int] = set()
        under_way: set[int] = set()

        def before_data(layer: int, of_forward: int) -> None:
            if of_forward == position:
                coming.add(layer)
                with without_function_modes():
                    watcher.before_data(starts[layer])

        def before_layer(layer: int) -> None:
            batch.before_layer(layer)
            if layer in coming:
                coming.remove(layer)
                under_way.add(starts[layer])
                with without_function_modes():
                    watcher.begin_forward(starts[layer])

        def after_layer(microbatch: int, layer: int, inputs: Any, output: Any) -> None:
            batch.after_layer(microbatch, layer, inputs, output)
            if ends.get(layer) in under_way:
                under_way.remove(ends[layer])
                with without_function_modes():
                    watcher.end_forward(ends[layer])

        return replace(batch, before_data=before_data, before_layer=before_layer, after_layer=after_layer)

    def _refuse(self, names: Sequence[str]) -> NoReturn:
        raise Check.SIDE_CHANNELS.refusal(
            f"workload: by {self._occasion}, one stage's result has come to depend on what another leaves in "
            f"{first_few(names)}. So earlier steps and checkpoints may differ from a plain loop's. "
            "Pass it on with the layers' outputs, or give a pipeline.layers_per_stage that keeps the two together."
        )
