"""Finds, now and then, a stage that has begun to depend on what another leaves in the outside state.

A stand-in catches most such reads at once. But a stage has none for what it changes too, and `is` goes past one. So a
step is run once more, as a trial in which each stage is given what the others have left. Its result has to be the same.
The trial is discarded, and the step that counts is an ordinary one.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import accumulate
from typing import Any, NoReturn

from stageward.spec.checks import Check
from stageward.wording import first_few
from stageward_worker.private_torch import without_function_modes
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.state.objects import ABSENT, WHOLE, Change, is_within
from stageward_worker.rank.training.late_changes import LateChanges, Occasion
from stageward_worker.rank.training.late_runs import Result, are_same
from stageward_worker.rank.training.stage_writes import StageWrite, StageWrites

_EARLY_STEP = 10
_EVERY_STEPS = 200
"""A check costs two runs of its step, if the stages have anything to give each other."""
_MOST_GATHERED_BYTES = 128 << 10
"""Every rank receives this much from every other. The rest goes only to the next rank of the pipeline."""
_PURPOSE = "comparing outside state"


class _Run(Enum):
    """What a run of a step is for."""

    NOTING = auto()
    TRIAL = auto()
    ORDINARY = auto()


@dataclass
class _StepCheck:
    """How far the check of one step has got."""

    occasion: Occasion
    run: _Run
    given: dict[int, list[StageWrite]] = field(default_factory=dict)
    """What each of this rank's stages is given in a trial."""
    names: list[str] = field(default_factory=list)
    """What any rank's are given."""
    results: list[Result] = field(default_factory=list)
    """That of the first run, and then those of the others."""
    has_differed_twice: bool = False


class SharedReads:
    """One rank's side of that check, for one attempt. It looks at each stage's first forward in the step."""

    def __init__(self, model: Model, changes: LateChanges, hosts: HostGroup) -> None:
        self._model = model
        self._context = model.context
        self._changes = changes
        self._hosts = hosts
        self._writes = StageWrites(model, changes.is_shared)
        self._check = _StepCheck(Occasion(0, is_training=False), _Run.ORDINARY)

    @property
    def is_trial(self) -> bool:
        return self._check.run is _Run.TRIAL

    @property
    def has_news(self) -> bool:
        """Whether this rank's stages have left something for the others."""
        return bool(self._writes.noted)

    def begin(self, occasion: Occasion) -> None:
        """Call it before each run."""
        if occasion != self._check.occasion:
            self._check = _StepCheck(occasion, _Run.NOTING if self._is_chosen(occasion) else _Run.ORDINARY)
        self._writes.clear()
        if self.is_trial:
            for stage, writes in self._check.given.items():
                self._make(write for write in writes if not self._is_given_in_forward(write, stage))

    def watching(self, batch: Batch) -> Batch:
        """Return the batch with the hooks that this run needs."""
        if self.is_trial:
            return self._with_hooks(batch, self._give, lambda stage: None)
        if self._check.run is _Run.NOTING:
            return self._with_hooks(batch, lambda stage: self._writes.begin_forward(), self._writes.end_forward)
        return batch

    def wants_another(self, result: Result, *, has_any_news: bool) -> bool:
        """Whether to discard the run and make it again. All ranks call it, and get the same answer."""
        check = self._check
        check.results.append(result)
        if check.run is _Run.NOTING:
            check.run = _Run.TRIAL if has_any_news and self._prepare_trial() else _Run.ORDINARY
            return self.is_trial
        if check.run is _Run.TRIAL:
            first, *trials = check.results
            if len(trials) == 2 or are_same(self._context, first, result):
                check.run = _Run.ORDINARY
            check.has_differed_twice = len(trials) == 2 and are_same(self._context, *trials)
            return True
        # A difference counts only if both results repeat. A device's error or changing data would not.
        if check.has_differed_twice and are_same(self._context, check.results[0], result):
            self._refuse()
        return False

    def _is_chosen(self, occasion: Occasion) -> bool:
        step, is_training = occasion
        is_due = step in (_EARLY_STEP, self._context.workload.steps) or step % _EVERY_STEPS == 0
        return is_due and is_training and self._context.job.pipeline.ranks > 1

    def _with_hooks(self, batch: Batch, at_start: Callable[[int], None], at_end: Callable[[int], None]) -> Batch:
        """The two are called with a stage's index, around its layers and its loss in its first real forward."""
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
                    at_start(starts[layer])

        def after_layer(microbatch: int, layer: int, inputs: Any, output: Any) -> None:
            batch.after_layer(microbatch, layer, inputs, output)
            if ends.get(layer) in under_way:
                under_way.remove(ends[layer])
                with without_function_modes():
                    at_end(ends[layer])

        return replace(batch, before_layer=before_layer, after_layer=after_layer)

    def _prepare_trial(self) -> bool:
        """Return whether any stage is to be given anything, and all ranks can run the step again."""
        writes = self._exchange()
        self._check.given = {stage: self._choose(writes, stage) for stage in self._model.stages}
        own_names = sorted({str(write) for given in self._check.given.values() for write in given})
        reports = self._hosts.gather_json(_PURPOSE, (own_names, self._model.can_repeat_step()))
        self._check.names = sorted({name for names, _ in reports for name in names})
        return bool(self._check.names) and all(can_repeat for _, can_repeat in reports)

    def _exchange(self) -> list[StageWrite]:
        """Return what the other ranks of this pipeline have left. Replicas have their own state, as under DDP."""
        hosts = self._hosts
        topology = self._context.job.topology
        peers = [topology.peer(hosts.rank, index) for index in range(topology.pipeline_ranks)]
        place = peers.index(hosts.rank)
        noted = sorted(self._writes.noted, key=lambda write: len(write.letter))
        small = sum(size <= _MOST_GATHERED_BYTES for size in accumulate(len(write.letter) for write in noted))
        own = [write.model_dump() for write in noted]
        gathered = hosts.gather_json(_PURPOSE, own[:small])
        large = hosts.pass_on_json(_PURPOSE, own[small:], to=peers[(place + 1) % len(peers)], source=peers[place - 1])
        of_others = [write for peer in peers if peer != hosts.rank for write in gathered[peer]]
        return list(map(StageWrite.model_validate, [*of_others, *large]))

    def _choose(self, writes: Sequence[StageWrite], stage: int) -> list[StageWrite]:
        """Return those that the stage could read with no stand-in to notice, in the order of a plain loop."""
        chosen = [write for write in writes if self._can_reach(write) and self._is_unguarded(write, stage)]
        return sorted(chosen, key=lambda write: (write.stage < stage, write.is_new, write.stage))

    def _can_reach(self, write: StageWrite) -> bool:
        assert self._model.untracked
        owner = self._model.untracked.object_at(write.path)
        if owner is ABSENT:
            return False
        return self._changes.has_loss or self._changes.is_in_reach(Change(write.path, owner, WHOLE, ABSENT, ABSENT))

    def _is_unguarded(self, write: StageWrite, stage: int) -> bool:
        return write.has_identity if self._has_stand_in(write, stage) else write.is_new

    def _has_stand_in(self, write: StageWrite, stage: int) -> bool:
        layers = self._model.stages[stage].layers.keys()
        stale = {piece.target for piece in self._context.findings.written if layers.isdisjoint(piece.trusted)}
        return is_within(write.target, stale)

    def _is_given_in_forward(self, write: StageWrite, stage: int) -> bool:
        """A later stage's write is there before `microbatch`, which may reset it. But a stand-in would hide it."""
        return write.stage < stage or self._has_stand_in(write, stage)

    def _give(self, stage: int) -> None:
        self._make(write for write in self._check.given[stage] if self._is_given_in_forward(write, stage))

    def _make(self, writes: Iterable[StageWrite]) -> None:
        for write in writes:
            self._writes.make(write)

    def _refuse(self) -> NoReturn:
        raise Check.SIDE_CHANNELS.refusal(
            f"workload: by {self._check.occasion}, one stage's result has come to depend on what another leaves in "
            f"{first_few(self._check.names)}. So earlier steps and checkpoints may differ from a plain loop's. "
            "Pass it on with the layers' outputs, or give a pipeline.layers_per_stage that keeps the two together."
        )
