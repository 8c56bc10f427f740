"""The training loop."""

from stageward_worker.private_torch import warnings_about_torch
from stageward_worker.rank.monitoring.step_times import StepTimes
from stageward_worker.rank.speed.trusted_shapes import ShapePolicy
from stageward_worker.rank.training.audit import Audit, AuditFailed
from stageward_worker.rank.training.checkpointing import Checkpointing
from stageward_worker.rank.training.committing import Committer
from stageward_worker.rank.training.context import AttemptContext
from stageward_worker.rank.training.evaluation import Evaluator
from stageward_worker.rank.training.going_back import GoingBack
from stageward_worker.rank.training.late_writes import writes_for
from stageward_worker.rank.training.metrics import StepRecorder
from stageward_worker.rank.training.resuming import Resumption
from stageward_worker.rank.training.second_runs import runs_for
from stageward_worker.rank.training.step import StepRunner
from stageward_worker.rank.training.timelines import Timelines


class TrainingLoop:
    """Trains from the step that an attempt has resumed after, and writes the result."""

    def __init__(self, attempt: AttemptContext, shapes: ShapePolicy, resumption: Resumption) -> None:
        self._attempt = attempt
        self._model = attempt.model
        self._last_step = attempt.model.context.workload.steps
        self._owes_after_step = resumption.may_lack_after_step

        attempt.progress.note(warnings=[*warnings_about_torch(), *resumption.warnings])
        self._audit = Audit(attempt.model, attempt.hosts)
        self._checkpoints = Checkpointing(attempt, self._audit, resumption.saved_step)
        self._timelines = Timelines(attempt)
        late_writes = writes_for(attempt.model, attempt.hosts)
        self._runner = StepRunner(attempt, shapes, self._audit, late_writes)
        self._committer = Committer(attempt, shapes, self._checkpoints, self._timelines, late_writes)
        self._going_back = GoingBack(attempt)
        self._runs = runs_for(attempt, self._going_back)
        self._evaluator = Evaluator(attempt, late_writes)
        self._recorder = StepRecorder(attempt)

    def run(self) -> None:
        try:
            self._train()
        except AuditFailed as failed:
            agreed_step = max(failed.agreed_step, self._checkpoints.last_step)  # Each checkpoint has had an audit.
            self._going_back.before(failed.corruption, [agreed_step])

    def _train(self) -> None:
        self._begin()
        while self._model.step < self._last_step and not self._model.state.committed.stop:
            self._train_step(self._model.step + 1)
        self._checkpoints.finish(export=self._model.step >= self._last_step)

    def _train_step(self, step: int) -> None:
        attempt = self._attempt
        outcome = self._runner.run_plan(step, self._runs)  # Forwards and backwards.
        agreement = self._committer.commit(outcome, self._runs)  # All ranks agree on the loss and the gradients' norm.
        if agreement is None:  # The ranks have discarded the step, and run it again.
            return
        attempt.rank_state.update_weights(agreement.commit, attempt.backend, attempt.progress)  # The optimizer's step.
        self._checkpoints.publish_if_written(agreement.votes)
        self._timelines.record(agreement.commit, outcome.times, agreement.agreed_at)
        self._after_step(outcome.times)

    def _after_step(self, times: StepTimes | None) -> None:
        """Do what follows an update. An abort can cut this short, so all of it has to be safe to do again.

        `times` is None if an earlier attempt has run the step.
        """
        self._attempt.progress.enter_step(self._model.step)
        is_saved = self._checkpoints.is_due()
        self._runs.after_update(is_saved=is_saved)
        self._audit.run_if_due()  # Do the ranks' copies of a parameter still agree?
        evaluation = self._evaluator.run_if_due()
        self._recorder.record(times, evaluation)
        if is_saved:
            self._checkpoints.begin()

    def _begin(self) -> None:
        if self._model.step == 0:
            self._audit.run_if_due()
        self._committer.expect_recorded_steps()
        self._recorder.report_resumed(self._last_step)
        if self._owes_after_step:  # The last attempt may have been aborted in `_after_step`.
            self._model.replay.undo_evaluation()
            self._after_step(None)
