"""Evaluates the model on held-out data, between two training steps."""

from stageward_proto.phases import Phase
from stageward_proto.programs import entries_of
from stageward_worker.rank.pipeline.commit import as_numbers, mean_metrics
from stageward_worker.rank.pipeline.executor import Executor
from stageward_worker.rank.training.context import AttemptContext
from stageward_worker.rank.training.late_changes import Occasion
from stageward_worker.rank.training.late_runs import Result
from stageward_worker.rank.training.late_writes import IgnoredWrites


class Evaluator:
    """Runs the plan's list of forwards, with all other ranks."""

    def __init__(self, attempt: AttemptContext, late_writes: IgnoredWrites) -> None:
        self._late_writes = late_writes
        self._attempt = attempt
        self._model = attempt.model
        self._connections = attempt.connections
        self._executor = Executor(
            entries_of(attempt.order.program.evaluation),
            self._model.stages,
            self._connections.channels,
            attempt.backend,
            attempt.progress,
            self._connections.partial_sends,
        )

    def run_if_due(self) -> dict[str, float]:
        """Return the mean `loss` and the workload's own metrics, or nothing if no evaluation follows the last step."""
        model = self._model
        if not model.context.evaluates(model.step):
            return {}
        means = self._run()
        while self._needs_late_writes(means["loss"]):
            if model.late:
                model.late.undo_step()
            model.replay.undo_evaluation()
            means = self._run()
        if model.late:
            model.late.end_evaluation()
        return means

    def _needs_late_writes(self, loss: float) -> bool:
        has_any_news = any(self._attempt.hosts.gather_json("the evaluation's loss", self._late_writes.has_news))
        return self._late_writes.wants_another(Result(loss), has_any_news=has_any_news)

    def _run(self) -> dict[str, float]:
        attempt = self._attempt
        model = self._model
        assert attempt.job.eval
        findings = model.context.findings
        attempt.progress.phase = Phase.EVALUATING
        self._connections.drain()
        for index in model.layers:  # Switching its mode may change a layer.
            attempt.rank_state.snapshots.before_change(index)
        model.context.seeds.all_for("evaluation", model.step)
        self._late_writes.begin(Occasion(model.step, is_training=False))
        with model.evaluating():
            batch = self._connections.batch(model.step, attempt.job.eval.microbatches, training=False)
            self._executor.run(self._late_writes.watching(batch))
            self._connections.merge_changes([*findings.changed_in_forward, *findings.changed_in_evaluation])
            attempt.backend.drain()
            attempt.progress.take_collectives()
            sums = as_numbers({"loss": model.losses(), **model.metrics()})
        self._late_writes.look()
        return mean_metrics(attempt.hosts, "the evaluation's loss", sums)
