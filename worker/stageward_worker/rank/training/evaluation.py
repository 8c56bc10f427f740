"""Evaluates the model on held-out data, between two training steps."""

from stageward_proto.phases import Phase
from stageward_proto.programs import entries_of
from stageward_worker.rank.pipeline.commit import as_numbers, mean_metrics
from stageward_worker.rank.pipeline.executor import Executor
from stageward_worker.rank.training.context import AttemptContext


class Evaluator:
    """Runs the plan's list of forwards, with all other ranks."""

    def __init__(self, attempt: AttemptContext) -> None:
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
        attempt = self._attempt
        model = self._model
        if not model.context.evaluates(model.step):
            return {}
        assert attempt.job.eval
        findings = model.context.findings
        attempt.progress.phase = Phase.EVALUATING
        self._connections.drain()
        for index in model.layers:  # Switching its mode may change a layer.
            attempt.rank_state.snapshots.before_change(index)
        model.context.seeds.all_for("evaluation", model.step)
        with model.evaluating():
            self._executor.run(self._connections.batch(model.step, attempt.job.eval.microbatches, training=False))
            self._connections.merge_changes([*findings.changed_in_forward, *findings.changed_in_evaluation])
            attempt.backend.drain()
            attempt.progress.take_collectives()
            sums = as_numbers({"loss": model.losses(), **model.metrics()})
        return mean_metrics(attempt.hosts, "the evaluation's loss", sums)
