"""One attempt at training: connect, find the place to go on from, and step until the job ends or is aborted."""

import json
import math
import time
from contextlib import suppress
from typing import NoReturn

import torch

from stageward.plans.ops import parse_op
from stageward.plans.trace import Span, perfetto_trace
from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_proto.metrics import metrics_line
from stageward_proto.phases import Phase
from stageward_proto.programs import entries_of
from stageward_proto.transport import MAX_TIMELINE_OPS, MAX_TIMELINE_RANKS
from stageward_worker.private_torch import what_is_off
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.monitoring.replays import ReplayCheck, tolerance_for
from stageward_worker.rank.monitoring.reporter import Reporter
from stageward_worker.rank.monitoring.step_times import StepTimes
from stageward_worker.rank.pipeline import audit
from stageward_worker.rank.pipeline.commit import DeviceTotals, Vote, agree, as_numbers, mean_metrics
from stageward_worker.rank.pipeline.connections import Connections
from stageward_worker.rank.pipeline.executor import Executor
from stageward_worker.rank.pipeline.forecast import ForecastFailed
from stageward_worker.rank.pipeline.non_finite import Origin
from stageward_worker.rank.pipeline.order import check_order
from stageward_worker.rank.storage.export import export_model
from stageward_worker.rank.storage.retries import keep_writing, write_together
from stageward_worker.rank.storage.saver import Saver
from stageward_worker.rank.training.rank_state import RankState
from stageward_worker.rank.training.resuming import Resumer

_FIRST_TIMELINE_STEP, _TIMELINE_EVERY_S = 3, 10
_SKIPS_REPORTED = 20
_NEEDED_FOR_EQUAL_REPLAYS = frozenset({Check.REPLAY, Check.DATA, Check.STATE})
WATCHED_STEPS = 2
"""How many of the first steps are searched for host synchronisations."""


class Attempt:
    """Carries out one order to train. All that it opens ends with it, and `RankState` is what remains."""

    def __init__(
        self,
        kept: RankState,
        order: pb.Order,
        backend: Backend,
        hosts: HostGroup,
        progress: Progress,
        reporter: Reporter,
    ) -> None:
        assert kept.model
        self._kept, self._order, self._backend, self._hosts = kept, order, backend, hosts
        self._progress, self._reporter = progress, reporter
        self._model = model = kept.model
        self._job, self._state = model.context.job, model.state
        self._connections = opened = Connections(model, order, backend, hosts, progress, kept.snapshots.before_change)
        training, evaluation = entries_of(order.program.training), entries_of(order.program.evaluation)
        self._training = Executor(
            training, model.stages, opened.training_channels, backend, progress, opened.sharing, opened.forecast
        )
        self._evaluation = Executor(evaluation, model.stages, opened.channels, backend, progress, opened.sharing)
        self._timeline_due_at = 0.0
        self._host_syncs = HostSyncCheck()
        self._output = kept.open_output(self._job, order.attempt)
        self._times: StepTimes | None = None
        self._replays = ReplayCheck({}, 0)
        check_order(model, training)

    def run(self) -> None:
        try:
            self._run()
        except ForecastFailed:
            self._kept.restored = False
            raise
        except Exception as error:
            # The workload is not at fault if it failed on what a broken link left behind, or on a stand-in.
            with suppress(RuntimeError):  # The GPU's own error, which `error` tells better.
                self._backend.check_links()
            if self._connections.forecast:
                self._connections.forecast.check_error(error)
            raise

    def _run(self) -> None:
        job, state, kept, progress = self._job, self._state, self._kept, self._progress
        progress.phase = Phase.STARTING
        found = Resumer(kept, self._order, self._output, self._hosts).resume(self._update)
        self._saver = Saver(
            self._output, kept.results, self._hosts, progress, kept.storage_problems, job.checkpoint.keep
        )
        self._saver.last_step = found.saved_step
        self._warnings = [*what_is_off(), *found.warnings]
        progress.note(warnings=self._warnings)
        self._saver.report_checkpoints()
        if state.committed.step == 0:
            self._audit()
        if kept.results:
            progress.note(recorded_step=kept.results.last_step)
        if _NEEDED_FOR_EQUAL_REPLAYS.isdisjoint(job.waive):
            self._replays = self._replay_check()
        progress.note(resumed_step=state.committed.step, last_step=self._last_step)
        self._reporter.hurry()
        if found.is_unfinished:  # The last attempt may have been aborted in `_after_step`.
            self._model.replay.undo_evaluation()
            self._after_step()
        while state.committed.step < self._last_step and not state.committed.stop:
            if self._train_step(state.committed.step + 1):
                self._after_step()
        progress.phase = Phase.SAVING
        self._saver.finish()
        if state.committed.step < self._last_step:
            self._save_again()
            return
        patience_s = job.timeouts.checkpoint_s
        if not keep_writing(
            self._hosts, kept.storage_problems, pb.StorageProblem.OUTPUT, "The model", self._export, patience_s
        ):
            raise OSError(kept.storage_problems.current.get(pb.StorageProblem.OUTPUT, "The model cannot be written."))

    def _replay_check(self) -> ReplayCheck:
        """Every rank checks, so that none updates its weights by a step that differs."""
        results = self._kept.results
        own = list(results.after(self._state.committed.step).values()) if results else None
        lines = self._hosts.gather_json("restoring the state", own)[0]
        tolerance = tolerance_for(self._model.context.device.type, self._job.precision)
        return ReplayCheck({line["step"]: line for line in lines}, tolerance)

    @property
    def _last_step(self) -> int:
        return self._model.context.workload.steps

    def _save_again(self) -> None:
        """Give the last checkpoint one more try, if it has failed."""
        if any(self._hosts.gather_json("finishing a checkpoint", self._saver.has_failed)):
            self._begin_checkpoint()
            self._saver.finish()

    def _export(self) -> None:
        context, results = self._model.context, self._kept.results
        self._progress.phase = Phase.EXPORTING
        self._connections.drain()
        write_together(self._hosts, "saving the model", results.write if results else lambda: None)
        export_model(self._state, context.workload, context.tensor_group, self._output, self._hosts)
        self._save_again()

    def _train_step(self, step: int) -> bool:
        """Run one step, and return whether it was committed. If not, it was void (see `forecast`) and has to rerun."""
        kept, model, progress = self._kept, self._model, self._progress
        progress.enter_step(step)
        progress.phase = Phase.TRAINING
        began = time.perf_counter()
        if model.replay.in_forward:  # They are copied now, so the replicas' sync of them has to be over.
            self._connections.drain()
        model.replay.begin_step()
        if forecast := self._connections.forecast:
            forecast.begin_step(step)
        model.context.seeds.all_for("step", step, self._job.topology.data(self._hosts.rank))
        # Discard the collectives of a parameter sync that was drained for a save. They are no part of this step.
        progress.take_collectives()
        self._connections.start_sync()
        watch = self._host_syncs if step <= WATCHED_STEPS and not self._job.compile else None
        self._training.issue(
            self._connections.batch(step, self._order.program.microbatches, training=True, watch=watch)
        )
        if watch:
            progress.note(warnings=[*self._warnings, *watch.warnings.values()])
        presence, sparse_rows = self._connections.finish_gradients()
        self._connections.merge_changes(model.context.findings.changed_in_forward)
        totals = DeviceTotals(model)
        trusts_layouts = bool(forecast and forecast.vote())
        peak_memory_bytes, sent_bytes = self._backend.peak_memory_bytes(), self._training.sent_bytes()

        # This is the step's one wait for the device, which idles from here to the update. So add no work in between
        # that could be done before or after.
        self._backend.drain()
        progress.phase = Phase.COMMITTING
        model.drop_gradients(presence.absent())
        sparse_rows.make_sparse()
        times = StepTimes(self._hosts.rank, began, self._training.spans(), progress.take_collectives())
        vote = Vote(
            *totals.losses(),
            stop=kept.stop,
            snapshot=kept.snapshots.affordable(self._state),
            snapshot_step=kept.snapshots.newest_step(),
            timeline=step >= min(_FIRST_TIMELINE_STEP, self._last_step) and time.monotonic() > self._timeline_due_at,
            checkpoint_part=self._saver.part,
            checkpoint_again=self._saver.wants_retry,
            idle_share=max(0.0, 1 - times.compute_s / (time.perf_counter() - began)),
            peak_memory_bytes=peak_memory_bytes,
            sent_bytes=sent_bytes,
            trusts_layouts=trusts_layouts,
            void=bool(forecast and forecast.void),
            learning_rate=model.learning_rate(),
            has_metrics=bool(model.metrics()),
        )
        squares = totals.norms.squares()
        commit, votes = agree(model, self._hosts, step, vote, squares, times.waited_s, totals.metrics())
        agreed_at = time.perf_counter()
        if forecast:
            forecast.settle(all_voted=all(b.trusts_layouts for b in votes), any_void=commit is None)
        if commit is None:
            model.discard_step()
            return False
        commit.attempt = self._order.attempt
        if commit.skips:
            self._skip_or_fail(commit, [name for name, square in squares.items() if not math.isfinite(square)])
        self._times = times
        self._replays.check(commit)
        self._update(commit)
        progress.phase = Phase.SAVING
        self._saver.settle([vote.checkpoint_part for vote in votes])
        if commit.timeline:
            self._show_timeline(step, times.spans(), agreed_at)
        if step in self._job.trace.steps:
            self._write_trace(step, times.spans(), agreed_at)
        return True

    def _skip_or_fail(self, commit: pb.Commit, spoiled: list[str]) -> None:
        """Deal with a step that is not finite. `spoiled` names those of this rank's gradients that are not."""
        model, hosts, progress = self._model, self._hosts, self._progress
        suspects = replica.spoiled_before_sum() if (replica := self._connections.replica) else []
        origin = model.sums.find_origin(hosts, self._job.topology, commit.step, model.layers, spoiled, suspects)
        weights_are_sound = all(bool(shard.parameter.isfinite().all()) for shard in model.sharding.shards.values())
        if not weights_are_sound:  # The last update has spoiled them, so nothing may save them or go on from them.
            self._kept.restored = False
            self._kept.snapshots.finish()
            self._kept.snapshots.forget_after(commit.step - 2)
        can_go_back = all(hosts.gather_json("the commit", model.replay.can_go_back() and weights_are_sound))
        if commit.skipped > self._job.skip_non_finite or not can_go_back:
            self._fail(origin, can_save=can_go_back)
        if origin.rank == hosts.rank:
            skipped = pb.SkippedStep(step=commit.step, cause=origin.cause)
            progress.note(skipped=[*progress.results.skipped, skipped][-_SKIPS_REPORTED:])

    def _fail(self, origin: Origin, *, can_save: bool) -> NoReturn:
        """Save the last good state. Then raise on the rank at fault, while the others wait for the abort."""
        self._model.holds_gradients = False
        if can_save and self._state.committed.step > self._saver.last_step:
            self._model.discard_step()
            self._begin_checkpoint()
        self._progress.phase = Phase.SAVING
        self._saver.finish()
        self._hosts.gather("finishing a checkpoint", torch.zeros(1))  # Rank 0 has published it by then.
        self._progress.phase = Phase.COMMITTING
        if origin.rank == self._hosts.rank:
            raise FloatingPointError(f"{origin.cause} The weights were not updated.")
        self._hosts.wait_for_abort()

    def _update(self, commit: pb.Commit) -> None:
        kept = self._kept
        self._progress.phase = Phase.UPDATING
        kept.apply(commit)
        if commit.snapshot:
            self._progress.phase = Phase.SNAPSHOTTING
            kept.snapshots.take(self._state, self._backend, kept.snapshot_extra)

    def _after_step(self) -> None:
        """Audit, evaluate, record the metrics and begin a checkpoint, as far as each is due for the last commit.

        All of this is safe to do again, which an attempt does for the step that it resumes after.
        """
        job, kept, commit = self._job, self._kept, self._state.committed
        self._progress.enter_step(commit.step)
        self._audit()
        evaluated = self._evaluate(commit.step) if self._model.context.evaluates(commit.step) else {}
        now = time.perf_counter()
        result = pb.StepResult(
            commit=commit,
            seconds=now - kept.step_ended_at,
            eval_loss=loss if math.isfinite(loss := evaluated.pop("loss", math.nan)) else None,
            eval_metrics=evaluated,
        )
        if self._times:
            result.compute_s, result.longest_op_s = self._times.compute_s, self._times.longest_op_s
            is_first = self._progress.results.result.commit.attempt != commit.attempt
            kept.result = result
            self._progress.note(result=result)
            if is_first:  # It ends a recovery.
                self._reporter.hurry()
        if not self._progress.results.snapshot_safe and kept.snapshots.is_safe_in(self._order.attempt):
            self._progress.note(snapshot_safe=True)
        if kept.results and kept.results.last_step < commit.step:
            kept.results.append(metrics_line(result))
            kept.step_ended_at = now
            self._reporter.history.append(result)
        elif not kept.results:
            kept.step_ended_at = now

        is_last = commit.stop or commit.step == self._last_step
        due = commit.step if is_last or commit.checkpoint else commit.step - commit.step % job.checkpoint.every_steps
        if self._saver.last_step < due:
            self._begin_checkpoint()

    def _begin_checkpoint(self) -> None:
        """A rank whose copies differ raises here, and without its part the checkpoint is never published."""
        self._progress.phase = Phase.SAVING
        if not audit.is_due(self._model, self._state.committed.step):
            audit.audit(self._model, self._hosts)
        self._connections.drain()
        self._saver.begin(self._state, self._kept.settings)

    def _audit(self) -> None:
        if audit.is_due(self._model, self._state.committed.step):
            audit.audit(self._model, self._hosts)

    def _evaluate(self, step: int) -> dict[str, float]:
        """Return the mean `loss`, and the workload's own metrics."""
        assert self._job.eval
        microbatches, findings = self._job.eval.microbatches, self._model.context.findings
        self._progress.phase = Phase.EVALUATING
        self._connections.drain()
        for index in self._model.layers:  # Switching its mode may change a layer.
            self._kept.snapshots.before_change(index)
        self._model.context.seeds.all_for("evaluation", step)
        with self._model.evaluating():
            self._evaluation.run(self._connections.batch(step, microbatches, training=False))
            self._connections.merge_changes([*findings.changed_in_forward, *findings.changed_in_evaluation])
            self._backend.drain()
            self._progress.take_collectives()
            sums = as_numbers({"loss": self._model.losses(), **self._model.metrics()})
        return mean_metrics(self._hosts, "the evaluation's loss", sums)

    def _show_timeline(self, step: int, spans: list[Span], agreed_at: float) -> None:
        self._timeline_due_at = time.monotonic() + _TIMELINE_EVERY_S
        topology = self._job.topology
        pipeline, replica = divmod(self._hosts.rank, topology.replicas)
        shown_replicas = max(1, MAX_TIMELINE_RANKS // topology.pipeline_ranks)  # Whole pipelines tell the most.
        if replica < shown_replicas and pipeline < MAX_TIMELINE_RANKS:
            rows = [
                (pipeline, str(op), stream, round(a - agreed_at, 6), round(b - agreed_at, 6))
                for _, op, stream, a, b in spans
            ]
            share = MAX_TIMELINE_OPS // min(topology.size, MAX_TIMELINE_RANKS)
            self._reporter.timeline_json = json.dumps([step, rows[:share]])

    def _write_trace(self, step: int, spans: list[Span], agreed_at: float) -> None:
        """Write all ranks' spans to one file. Times count from the commit, which all ranks leave together."""
        rows = [(rank, str(op), stream, start - agreed_at, end - agreed_at) for rank, op, stream, start, end in spans]
        gathered = self._hosts.gather_json("gathering the trace", rows)
        if results := self._kept.results:
            timeline = [Span(rank, parse_op(op) or op, *rest) for rows in gathered for rank, op, *rest in rows]
            results.add(
                f"trace-step-{step}.json", json.dumps(perfetto_trace(timeline, 1e6, self._job.topology.replicas))
            )
