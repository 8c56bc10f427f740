"""This rank's side of the commit: its vote, and the checks that a step has to pass before any weight changes."""

import math
import time
from typing import NamedTuple

from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.monitoring.replays import ReplayCheck, tolerance_for
from stageward_worker.rank.pipeline.commit import Vote, decide, exchange_votes, mean_metrics
from stageward_worker.rank.speed.trusted_shapes import ShapePolicy
from stageward_worker.rank.training.checkpointing import Checkpointing
from stageward_worker.rank.training.context import AttemptContext
from stageward_worker.rank.training.late_runs import Result
from stageward_worker.rank.training.late_writes import IgnoredWrites
from stageward_worker.rank.training.non_finite_steps import NonFiniteSteps
from stageward_worker.rank.training.second_runs import SingleRuns
from stageward_worker.rank.training.step import StepOutcome
from stageward_worker.rank.training.timelines import Timelines

_NEEDED_FOR_EQUAL_REPLAYS = frozenset({Check.REPLAY, Check.DATA, Check.STATE})


class Agreement(NamedTuple):
    """A commit, with the votes that it was made of."""

    commit: pb.Commit
    votes: list[Vote]
    agreed_at: float
    """By `time.perf_counter`. All ranks leave the commit together, so their timelines count from here."""


class Committer:
    """Agrees with all other ranks on how each step ends."""

    def __init__(
        self,
        attempt: AttemptContext,
        shapes: ShapePolicy,
        checkpoints: Checkpointing,
        timelines: Timelines,
        late_writes: IgnoredWrites,
    ) -> None:
        self._attempt = attempt
        self._model = attempt.model
        self._hosts = attempt.hosts
        self._shapes = shapes
        self._checkpoints = checkpoints
        self._timelines = timelines
        self._late_writes = late_writes
        self._non_finite = NonFiniteSteps(attempt, checkpoints)
        self._replays = ReplayCheck({}, 0)

    def expect_recorded_steps(self) -> None:
        """Get from rank 0 the metrics of the steps that this attempt runs again, which have to come out the same.

        Every rank checks them, so that none updates its weights by a step that differs.
        """
        job = self._attempt.job
        if not _NEEDED_FOR_EQUAL_REPLAYS.isdisjoint(job.waive):
            return
        results = self._attempt.rank_state.results
        own_lines = list(results.after(self._model.step).values()) if results else None
        lines = self._hosts.gather_json("restoring the state", own_lines)[0]
        tolerance = tolerance_for(self._attempt.backend.device.type, job.precision)
        self._replays = ReplayCheck({line["step"]: line for line in lines}, tolerance)

    def commit(self, outcome: StepOutcome, runs: SingleRuns) -> Agreement | None:
        """Return what the ranks agree on. If the step has to be run again, discard it and return None."""
        squares = outcome.totals.norms.squares()
        tally = exchange_votes(self._model, self._hosts, self._vote(outcome, runs), squares, outcome.times.waited_s)
        self._shapes.count_votes(tally.votes)
        if any(vote.abandons_step for vote in tally.votes):
            self._model.discard_step()
            return None

        commit = decide(outcome.step, tally, self._model.state.committed)
        commit.attempt = self._attempt.order.attempt
        if self._needs_late_writes(commit, tally.votes) or runs.wants_another(commit, tally.votes, squares):
            self._model.discard_step()
            return None
        if any(vote.has_metrics for vote in tally.votes):
            commit.metrics.update(mean_metrics(self._hosts, "the commit", outcome.totals.metrics()))
        agreed_at = time.perf_counter()
        if commit.skips:
            non_finite = [name for name, square in squares.items() if not math.isfinite(square)]
            self._non_finite.skip_or_fail(commit, non_finite)
        self._replays.check(commit)
        return Agreement(commit, tally.votes, agreed_at)

    def _needs_late_writes(self, commit: pb.Commit, votes: list[Vote]) -> bool:
        """Whether the step has to be run again with outside state that some rank has set in it."""
        has_any_news = any(vote.has_late_writes for vote in votes)
        return self._late_writes.wants_another(Result(commit.loss, commit.grad_norm), has_any_news=has_any_news)

    def _vote(self, outcome: StepOutcome, runs: SingleRuns) -> Vote:
        rank_state = self._attempt.rank_state
        loss_sum, terms = outcome.totals.losses()
        step_s = time.perf_counter() - outcome.began_at
        return Vote(
            loss_sum=loss_sum,
            terms=terms,
            stop=rank_state.stop,
            snapshot=rank_state.snapshots.affordable(self._model.state),
            snapshot_step=rank_state.snapshots.newest_step(),
            timeline=self._timelines.is_due(outcome.step),
            checkpoint_part=self._checkpoints.own_part,
            checkpoint_again=self._checkpoints.wants_retry,
            idle_share=max(0.0, 1 - outcome.times.compute_s / step_s),
            peak_memory_bytes=outcome.peak_memory_bytes,
            sent_bytes=outcome.sent_bytes,
            trusts_shapes=outcome.trusts_shapes,
            abandons_step=self._shapes.is_abandoned,
            learning_rate=self._model.learning_rate(),
            has_metrics=bool(self._model.metrics()),
            has_odd_output=runs.has_odd_output(outcome.totals.outputs),
            has_late_writes=self._late_writes.has_news,
        )
