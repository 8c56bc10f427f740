"""Steps a scheduler, and refuses one that goes by outside state which is stale on some ranks.

A scheduler is the only code of a workload that runs once in each step, so it often logs such state. It first runs with
stand-ins. If it needs the real values, it runs twice more: with those that the other ranks have, and with its own.
"""

import io
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout

from stageward.errors import BadInput
from stageward.spec.checks import Check
from stageward.wording import first_few
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.state.objects import LateState, StaleState, Written, refuse_stand_ins
from stageward_worker.rank.state.schedule import RateSchedule


class SchedulerReads:
    """All ranks run the same scheduler. So one that has the true values finds out for those that lack them."""

    def __init__(
        self,
        schedule: RateSchedule,
        late: LateState,
        context: RankContext,
        stages: Collection[range],
        settings: Callable[[], Sequence[object]],
    ) -> None:
        """`stages` has the layers of all the job's stages, and `settings` returns what the scheduler sets."""
        self._schedule = schedule
        self._late = late
        self._stages = stages
        untrained = set(context.findings.untrained)
        self._with_scheduler = {index for layers in stages if not untrained.issuperset(layers) for index in layers}
        self._settings = settings
        self._pieces: list[Written] = []
        self._pieces_seen = 0
        self._stand_ins = StaleState(self._pieces, {}, context.workload.source)

    def step(self) -> None:
        self._pieces += filter(self._is_stale_somewhere, self._late.unsent[self._pieces_seen :])
        self._pieces_seen = len(self._late.unsent)
        state = self._schedule.state
        if not (self._pieces and state):
            self._schedule.advance(1)
            return
        outside = self._late.untracked.save()
        put_scheduler_back = state.save()

        def put_back() -> None:
            put_scheduler_back()
            outside.put_back(compare=True)

        refusal = self._step_with_stand_ins()
        if not refusal:
            return
        if any(self._with_scheduler.isdisjoint(piece.trusted) for piece in self._pieces):  # No rank could find out.
            raise refusal
        put_back()
        with self._late.as_built(self._pieces), redirect_stdout(io.StringIO()):
            on_others = self._schedule.outcome_of(1)
        put_back()
        self._schedule.advance(1)
        if state.contents() != on_others:
            raise refusal

    def _is_stale_somewhere(self, piece: Written) -> bool:
        return any(set(piece.trusted).isdisjoint(layers) for layers in self._stages)

    def _step_with_stand_ins(self) -> BadInput | None:
        try:
            with self._stand_ins:
                self._schedule.advance(1)
            refuse_stand_ins(self._settings(), reader="the scheduler")
        except BadInput as refusal:
            return refusal
        except Exception as error:  # It has passed one to a library that takes only the real thing, as `json` does.
            raise_if_internal(error)
            origins = first_few([piece.origin for piece in self._pieces])
            return Check.SIDE_CHANNELS.refusal(
                f"workload: the scheduler reads what other ranks do not see: {origins}. Let it go by the step alone."
            )
        return None
