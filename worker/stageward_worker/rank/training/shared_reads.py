"""Finds a stage that has begun to depend on what another leaves in the outside state.

A stand-in catches most such reads at once. But a stage has none for what it changes too, and `is` goes past one. So a
step is run once more, as a trial in which each stage is given what the others have left. Its result has to be the same.
The trial is discarded, and the step that counts is an ordinary one.

That is done now and then, and when a step's autograd graph has a new size, since the code has then taken a new branch.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NoReturn

import torch

from stageward.spec.checks import Check
from stageward.wording import first_few
from stageward_worker.private_torch import nodes_made, without_function_modes
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.state.objects import Change
from stageward_worker.rank.training.late_changes import LateChanges, Occasion
from stageward_worker.rank.training.late_runs import Result, are_same
from stageward_worker.rank.training.stage_writes import StageWrites
from stageward_worker.rank.training.trial_writes import PURPOSE, TrialWrites

_EARLY_STEP = 10
_EVERY_STEPS = 200
"""A check costs two runs of its step, if the stages have anything to give each other."""
_FREE_GRAPHS = 8
"""This many new sizes of graph get a check, and then one more in every `_EVERY_STEPS`."""


class _Run(Enum):
    """What a run of a step is for."""

    UNCHECKED = auto()
    NOTING = auto()
    TRIAL = auto()
    LAST = auto()


@dataclass
class _StepCheck:
    """How far the check of one step has got."""

    occasion: Occasion
    run: _Run
    has_new_graph: bool = False
    writes: TrialWrites | None = None
    results: list[Result] = field(default_factory=list)
    """That of the run in which the writes were noted, and then those of the trials."""
    has_differed_twice: bool = False


class SharedReads:
    """One rank's side of that check, for one attempt. It looks at each stage's first forward in the step."""

    def __init__(self, model: Model, changes: LateChanges, hosts: HostGroup, can_repeat: Callable[[], bool]) -> None:
        """`can_repeat` says whether all that the run under way has changed on this rank can be undone."""
        self._model = model
        self._context = model.context
        self._changes = changes
        self._hosts = hosts
        self._can_repeat = can_repeat
        self._writes = StageWrites(model, changes)
        self._check = _StepCheck(Occasion(0, is_training=False), _Run.UNCHECKED)
        self._nodes_before = 0
        self._graph_sizes: set[int] = set()

    @property
    def is_trial(self) -> bool:
        return self._check.run is _Run.TRIAL

    @property
    def has_news(self) -> bool:
        """Whether this rank asks for a check, or its stages have left something for the others."""
        return self._check.has_new_graph if self._check.run is _Run.UNCHECKED else bool(self._writes.noted)

    def begin(self, occasion: Occasion) -> None:
        """Call it before each run."""
        if occasion != self._check.occasion:
            step = occasion.step
            is_due = step in (_EARLY_STEP, self._context.workload.steps) or step % _EVERY_STEPS == 0
            self._check = _StepCheck(occasion, _Run.NOTING if is_due and self._can_check(occasion) else _Run.UNCHECKED)
        self._writes.noted = []
        self._nodes_before = nodes_made()
        if self.is_trial and self._check.writes:
            self._check.writes.begin_step()

    def watching(self, batch: Batch) -> Batch:
        """Return the batch with the hooks that this run needs."""
        if self.is_trial and self._check.writes:
            return self._with_hooks(batch, self._check.writes)
        return self._with_hooks(batch, self._writes) if self._check.run is _Run.NOTING else batch

    def look(self, late_changes: Sequence[Change]) -> None:
        """Call it when all of the run's work has been issued, with its changes that the rehearsal did not see."""
        occasion = self._check.occasion
        size = nodes_made() - self._nodes_before
        if size in self._graph_sizes or not self._can_check(occasion):
            return
        if len(self._graph_sizes) > _FREE_GRAPHS + occasion.step // _EVERY_STEPS:
            return
        is_shared = bool(self._context.findings.written) or any(map(self._changes.is_shared, late_changes))
        self._check.has_new_graph |= is_shared and bool(self._graph_sizes)
        self._graph_sizes.add(size)

    def wants_another(self, result: Result, *, has_any_news: bool) -> bool:
        """Whether to discard the run and make it again. All ranks call it, and get the same answer."""
        check = self._check
        if check.run is _Run.UNCHECKED:
            if has_any_news and self._can_check(check.occasion) and self._agree_to_repeat(asks=check.has_new_graph):
                check.run = _Run.NOTING
            return check.run is _Run.NOTING
        if check.run is _Run.NOTING:
            check.results = [result]
            if has_any_news and self._agree_to_repeat(asks=True):
                check.writes = TrialWrites(self._model, self._changes, self._writes, self._hosts)
            check.run = _Run.TRIAL if check.writes and check.writes.names else _Run.LAST
            return self.is_trial
        if check.run is _Run.TRIAL:
            check.results.append(result)
            first, *trials = check.results
            if len(trials) == 2 or are_same(self._context, first, result):
                check.run = _Run.LAST
            check.has_differed_twice = len(trials) == 2 and are_same(self._context, *trials)
            return True
        # A difference counts only if both results repeat. A device's error or changing data would not.
        if check.writes and check.has_differed_twice and are_same(self._context, check.results[0], result):
            self._refuse(check.writes.names)
        return False

    def _can_check(self, occasion: Occasion) -> bool:
        return occasion.is_training and self._context.job.pipeline.ranks > 1

    def _agree_to_repeat(self, *, asks: bool) -> bool:
        """Whether any rank asks to run the step again, and all can."""
        asking, able = self._hosts.gather(PURPOSE, torch.tensor([asks, self._can_repeat()])).T
        return bool(asking.any() and able.all())

    def _with_hooks(self, batch: Batch, watcher: StageWrites | TrialWrites) -> Batch:
        """The watcher is called around each stage's layers and its loss, in its first real forward."""
        stages = self._model.stages
        starts = {min(stage.layers): index for index, stage in stages.items()}
        ends = {max(stage.layers) + stage.has_loss: index for index, stage in stages.items()}
        forwards: Counter[int] = Counter()
        under_way: set[int] = set()

        def before_layer(layer: int) -> None:
            batch.before_layer(layer)
            forwards[layer] += 1
            if layer in starts and forwards[layer] == batch.padding + 1:
                under_way.add(starts[layer])
                with without_function_modes():
                    watcher.begin_forward(starts[layer])

        def after_layer(microbatch: int, layer: int, inputs: Any, output: Any) -> None:
            batch.after_layer(microbatch, layer, inputs, output)
            if ends.get(layer) in under_way:
                under_way.remove(ends[layer])
                with without_function_modes():
                    watcher.end_forward(ends[layer])

        return replace(batch, before_layer=before_layer, after_layer=after_layer)

    def _refuse(self, names: Sequence[str]) -> NoReturn:
        raise Check.SIDE_CHANNELS.refusal(
            f"workload: by {self._check.occasion}, one stage's result has come to depend on what another leaves in "
            f"{first_few(names)}. So earlier steps and checkpoints may differ from a plain loop's. "
            "Pass it on with the layers' outputs, or give a pipeline.layers_per_stage that keeps the two together."
        )
