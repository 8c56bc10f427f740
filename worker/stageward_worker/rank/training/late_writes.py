"""Keeps the ranks of a pipeline from going on with stale outside state that first changes in training.

A rank that has set such state tells the others when the step or the evaluation ends. They take the new value, and all
run it again. The first run had the old value throughout and the second has the new one, so if both come out the same,
it did not matter when the value changed. If they differ, the job fails.

A value that cannot be sent, or that changes too often for that, gets a stand-in, as if the rehearsal had seen it. A
small one is still sent, for the scheduler. A table that keeps getting entries gets one stand-in for all of them. If it
is `microbatch` that has set the state, every stage calls that from then on. What gets past all that is left to
`shared_reads`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NoReturn

from pydantic import BaseModel

from stageward.spec.checks import Check
from stageward.wording import first_few
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.state.objects import (
    ABSENT,
    WHOLE,
    Change,
    LateState,
    Path,
    Written,
    as_letter,
    from_letter,
    keys_changed_by,
    readable,
)
from stageward_worker.rank.training.late_changes import LateChanges, Occasion
from stageward_worker.rank.training.late_runs import LateRuns, Result
from stageward_worker.rank.training.shared_reads import SharedReads

_NEEDED_CHECKS = frozenset({Check.SIDE_CHANNELS, Check.DATA, Check.STATE})
_PURPOSE = "passing on outside state"
_FREE_CHANGES = 8
_STEPS_PER_CHANGE = 100
"""Each change costs a step. A piece may make the free ones, and then one in this many steps."""
_LONGEST_LETTER = 128 << 10
_LONGEST_FREQUENT_LETTER = 4 << 10
"""Every rank of the job receives them."""


class IgnoredWrites:
    """For a built-in workload, which makes none, and for a job that has waived what this needs."""

    has_news = False
    """This rank's vote: whether it has something to tell the others."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def begin(self, occasion: Occasion) -> None:
        """Call it before each run of a step or an evaluation."""
        if self._model.untracked:
            self._model.untracked.begin_step()

    def watching(self, batch: Batch) -> Batch:
        """Return the batch with which to run a step or an evaluation."""
        return batch

    def look(self) -> None:
        """Call it when all of the run's work has been issued."""

    def wants_another(self, result: Result, *, has_any_news: bool) -> bool:
        """Whether to discard the run and make it again. All ranks call it, and get the same answer."""
        return False


def writes_for(model: Model, hosts: HostGroup) -> IgnoredWrites:
    if model.late and _NEEDED_CHECKS.isdisjoint(model.context.job.waive):
        return LateWrites(model, model.late, hosts)
    return IgnoredWrites(model)


class _News(BaseModel):
    """One change, as the other ranks hear of it."""

    name: str
    path: Path
    target: Path
    is_of_data: bool
    is_in_reach: bool
    """Whether the sender's layers may have made it."""
    is_first: bool
    is_rare: bool
    letter: str | None = None
    stand_ins: list[Written] = []


class _Report(BaseModel):
    """What one rank tells all others."""

    news: list[_News]
    can_repeat: bool


class LateWrites(IgnoredWrites):
    """One rank's side of that, for one attempt."""

    def __init__(self, model: Model, late: LateState, hosts: HostGroup) -> None:
        super().__init__(model)
        self._context = model.context
        self._late = late
        self._hosts = hosts
        self._changes = LateChanges(model, late)
        self._pieces = self._changes.pieces
        self._shared_reads = SharedReads(model, self._changes, hosts, self._can_repeat)
        late.asks_for_data |= self._changes.can_data_reach_model()
        self._times_told: Counter[Path] = Counter()
        self._settled: set[Path] = set()
        """What the other ranks need not hear of again."""
        self._occasion = Occasion(0, is_training=False)
        self._found: list[Change] = []
        self._untold: list[Change] = []
        self._told: set[Path] = set()
        """What has been told of in an earlier run of the same step, by any rank."""
        self._taken: list[Change] = []
        self._runs: LateRuns | None = None

    def begin(self, occasion: Occasion) -> None:
        if self._late.untracked.is_within_step:
            for change in self._changes.find(occasion, self._taken):
                if not self._changes.is_of_data(change):
                    change.undo()
        super().begin(occasion)
        if occasion != self._occasion:
            self._start_afresh(occasion)
        self._context.findings.every_stage_asks |= self._late.asks_for_data
        for change in self._taken:
            change.redo()
        self._shared_reads.begin(occasion)

    def watching(self, batch: Batch) -> Batch:
        return self._shared_reads.watching(batch)

    def look(self) -> None:
        if self._shared_reads.is_trial:  # Some of its changes are those of other ranks.
            self.has_news = False
            return
        self._found = self._changes.find(self._occasion, self._taken)
        self._shared_reads.look(self._found)
        by_piece = {self._pieces.piece_of(change): change for change in self._found}
        self._untold = []
        for piece in [piece for piece in by_piece if not (piece in self._settled or piece in self._told)]:
            if self._changes.concerns_others(by_piece[piece]):
                self._untold.append(by_piece[piece])
            else:
                self._settled.add(piece)
        self.has_news = bool(self._untold) or self._shared_reads.has_news

    def wants_another(self, result: Result, *, has_any_news: bool) -> bool:
        if self._wants_another_with_news(result, has_any_news=has_any_news):
            return True
        return self._shared_reads.wants_another(result, has_any_news=has_any_news)

    def _wants_another_with_news(self, result: Result, *, has_any_news: bool) -> bool:
        if self._runs and self._runs.want_another(result):
            return True
        self._runs = None
        if not has_any_news:
            return False
        own = _Report(news=list(map(self._news_of, self._untold)), can_repeat=self._can_repeat())
        reports = list(map(_Report.model_validate, self._hosts.gather_json(_PURPOSE, own.model_dump())))
        self._told.update(news.target for news in own.news)
        own_to_check = list(filter(self._take, self._news_of_pipeline(reports)))
        by_rank = self._hosts.gather_json(_PURPOSE, [news.model_dump(exclude={"letter"}) for news in own_to_check])
        to_check = [_News.model_validate(news) for of_rank in by_rank for news in of_rank]
        if not to_check:
            for change in self._taken:
                change.redo()
            return False
        names = sorted({news.name for news in to_check})
        if not all(report.can_repeat for report in reports):
            self._refuse_unchecked(names)
        if any(news.is_of_data for news in to_check):  # It is the next run that counts as the first.
            self._start_afresh(self._occasion)
        else:
            sent = {change.target for change in self._taken}
            self._runs = LateRuns(self._model, self._hosts, self._occasion, result, sent=sent, names=names)
        return True

    def _start_afresh(self, occasion: Occasion) -> None:
        self._occasion = occasion
        self._told = set()
        self._taken = []
        self._runs = None

    def _news_of(self, change: Change) -> _News:
        step, is_training = self._occasion
        table = self._pieces.table_of(change)
        target = table or change.target
        is_first = target not in self._times_told
        self._times_told[target] += is_training
        news = _News(
            name=readable(target),
            path=table or change.path,
            target=target,
            is_of_data=self._changes.is_made_by_data(change),
            is_in_reach=self._changes.is_in_reach(change),
            is_first=is_first,
            is_rare=self._times_told[target] <= _FREE_CHANGES + step // _STEPS_PER_CHANGE,
        )
        if not self._changes.is_of_data(change):
            self._changes.follow(change)
        if not news.is_of_data:
            origin = f"{news.name}, which rank {self._hosts.rank} has begun to set in training"
            keys = [] if table else keys_changed_by(change)
            news.stand_ins = [Written(news.path, key, origin, sorted(self._model.layers)) for key in keys or [None]]
            longest = _LONGEST_LETTER if news.is_rare else _LONGEST_FREQUENT_LETTER
            news.letter = None if table else as_letter(change, self._late.untracked, longest)
            if not news.letter:
                self._late.note_unsent(news.stand_ins)
        if table or news.is_of_data or not (news.is_rare or news.letter):
            self._settled.add(target)
        return news

    def _can_repeat(self) -> bool:
        replay = self._model.replay
        can_go_back = not replay.irreversible_in_step() if self._occasion.is_training else replay.can_go_back()
        of_layers = [change for change in self._found if not self._changes.is_of_data(change)]
        return can_go_back and all(change.can_be_undone for change in of_layers)

    def _news_of_pipeline(self, reports: Sequence[_Report]) -> Iterable[_News]:
        """Return what this rank has not changed itself. Replicas have their own state, as under DDP."""
        topology = self._context.job.topology
        peers = [topology.peer(self._hosts.rank, index) for index in range(topology.pipeline_ranks)]
        by_target = {news.target: news for peer in peers for news in reports[peer].news}
        own = {target for change in self._found for target in (change.target, self._pieces.piece_of(change))}
        return [news for target, news in by_target.items() if target not in own]

    def _take(self, news: _News) -> bool:
        """Do what the news calls for on this rank. Return whether it takes another run to see that all is well."""
        untracked = self._late.untracked
        unchanged = Change(news.path, untracked.object_at(news.path), WHOLE, ABSENT, ABSENT)
        if unchanged.owner is ABSENT:
            return False
        if news.is_of_data:
            return self._changes.is_in_reach(unchanged) and self._begin_to_ask()
        change = from_letter(news.letter, news.path, untracked, self._context.device) if news.letter else None
        if change:
            self._taken.append(change)
            self._told.add(news.target)
            self._late.follow(news.target)
        may_be_read = self._changes.is_in_reach(unchanged) or (self._changes.has_loss and news.is_in_reach)
        if change and (news.is_rare or not may_be_read):  # Out of their reach, `microbatch` may still read it.
            return news.is_first or (news.is_rare and self._occasion.is_training)
        if self._pieces.has_any_within(news.target):  # This rank sets it too.
            return False
        return self._late.mark_stale(news.stand_ins, are_sent=bool(change)) and may_be_read

    def _begin_to_ask(self) -> bool:
        if all(stage.has_loss or 0 in stage.layers for stage in self._model.stages.values()):
            return False
        self._late.asks_for_data = True
        return not self._context.findings.every_stage_asks

    def _refuse_unchecked(self, names: Sequence[str]) -> NoReturn:
        raise Check.SIDE_CHANNELS.refusal(
            f"workload: one rank sets {first_few(names)} in {self._occasion}, which another may have read. Only a "
            "second run could tell, but a parameter or a large tensor has changed in place too, for the first time, "
            "and cannot be put back. Make such a tensor a buffer of a layer, or let the two happen in different steps."
        )
