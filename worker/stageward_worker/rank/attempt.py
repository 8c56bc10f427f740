"""One attempt at training: connect, find the place to go on from, and step until the job ends or is aborted."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from stageward.checks import Check
from stageward.plans.ops import parse_op
from stageward.plans.trace import Span, perfetto_trace
from stageward_proto import control_pb2 as pb
from stageward_proto.metrics import metrics_line
from stageward_proto.phases import Phase
from stageward_proto.programs import entries_of
from stageward_proto.transport import MAX_TIMELINE_OPS, MAX_TIMELINE_RANKS
from stageward_worker.rank.comm.backends.base import Backend
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck
from stageward_worker.rank.monitoring.progress import Progress
from stageward_worker.rank.monitoring.replays import ReplayCheck, tolerance_for
from stageward_worker.rank.monitoring.reporter import Reporter
from stageward_worker.rank.monitoring.step_times import StepTimes
from stageward_worker.rank.pipeline import audit
from stageward_worker.rank.pipeline.commit import DeviceTotals, Vote, agree
from stageward_worker.rank.pipeline.connections import Connections
from stageward_worker.rank.pipeline.executor import Executor
from stageward_worker.rank.pipeline.forecast import ForecastFailed
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.rank.pipeline.order import check_order
from stageward_worker.rank.state import checkpoints
from stageward_worker.rank.state.export import export_model
from stageward_worker.rank.state.output import Metrics, Output
from stageward_worker.rank.state.saver import Saver
from stageward_worker.rank.state.snapshots import Snapshots

_FIRST_TIMELINE_STEP, _TIMELINE_EVERY_S = 3, 10
WATCHED_STEPS = 2
"""How many of the first steps are searched for host synchronisations."""


@dataclass
class RankState:
    """What a rank carries from one attempt to the next."""

    job_id: str
    snapshots: Snapshots
    model: Model | None = None
    restored: bool = False
    """Whether the model holds the job's state, and not just its initial weights."""
    metrics: Metrics | None = None
    stop: bool = False
    """Whether this rank has been asked to save and stop at the next commit."""
    step_ended_at: float = 0.0
    """When the last step ended, by `time.perf_counter`. The next step's duration counts from there."""
    result: pb.StepResult | None = None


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
        assert self._job.output
        self._output = Output(Path(self._job.output), kept.job_id, order.attempt)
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
        job, state, context = self._job, self._state, self._model.context
        self._resume()
        if state.committed.step == 0:
            self._audit()
        if self._kept.metrics and Check.REPLAY not in job.waive:
            tolerance = tolerance_for(context.device.type, job.precision)
            self._replays = ReplayCheck(self._kept.metrics.after(state.committed.step), tolerance)
        self._progress.note(resumed_step=state.committed.step)
        self._reporter.hurry()
        # The last attempt may have been aborted in `_after_step`. Its checkpoint comes last, so a step that has one is
        # complete.
        if state.committed.step > self._saver.last_step:
            self._model.replay.undo_evaluation()
            self._after_step()
        while state.committed.step < job.steps and not state.committed.stop:
            if self._train_step(state.committed.step + 1):
                self._after_step()
        self._progress.phase = Phase.SAVING
        self._saver.finish()
        if state.committed.step == job.steps:
            self._progress.phase = Phase.EXPORTING
            self._connections.drain()
            export_model(state, context.workload, context.tensor_group, self._output, self._hosts)

    def _resume(self) -> None:
        """Bring the state to the step that the attempt goes on from, and wait until all ranks have done so.

        A rank that lags behind the order's commit rolls forward with the gradients that it kept. Any unfinished step is
        dropped. Then the order's snapshot is restored, if it names one, and the newest checkpoint, if that is later
        still. A snapshot is taken before its step's evaluation, so a checkpoint of the same step can be later.
        """
        kept, state, order, output = self._kept, self._state, self._order, self._output
        self._progress.phase = Phase.STARTING
        newest = self._hosts.gather_json("opening the output", self._open_output())[0]
        output.check_shared()
        saved_step = checkpoints.step_of(Path(newest)) if newest else 0
        if order.commit.step > state.committed.step:
            self._update(order.commit)
        self._model.discard_step()
        if order.HasField("snapshot_step"):
            kept.restored = False
            self._model.replay.forget()
            kept.snapshots.restore(state, order.snapshot_step)
        kept.snapshots.forget_after(state.committed.step)
        misses_evaluation = order.HasField("snapshot_step") and self._evaluates(state.committed.step)
        if saved_step > state.committed.step or (saved_step == state.committed.step and misses_evaluation):
            kept.restored = False
            self._model.replay.forget()
            checkpoints.load_checkpoint(state, Path(newest), self._model.context.workload.num_layers)
        kept.restored = True
        kept.step_ended_at = kept.step_ended_at or time.perf_counter()
        self._saver = Saver(output, self._hosts, self._progress, self._job.checkpoint.keep, saved_step)
        self._hosts.gather("restoring the state", torch.zeros(1))

    def _open_output(self) -> str | None:
        """On rank 0, claim the output folder and return the path of the newest checkpoint, if there is one."""
        if self._hosts.rank != 0:
            return None
        kept, output = self._kept, self._output
        output.claim()
        if kept.metrics is None:
            kept.metrics = Metrics(output)
            output.publish_text("plan.json", self._order.plan_json)
        self._progress.note(recorded_step=kept.metrics.last_step)
        if own := checkpoints.whole_checkpoints(output.folder):
            return str(own[-1])
        return str(checkpoints.find_checkpoint(Path(self._job.resume))) if self._job.resume else None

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
        watch = self._host_syncs if step <= WATCHED_STEPS else None
        self._training.issue(
            self._connections.batch(step, self._order.program.microbatches, training=True, watch=watch)
        )
        if watch:
            progress.note(warnings=watch.warnings.values())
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
            timeline=step >= min(_FIRST_TIMELINE_STEP, self._job.steps) and time.monotonic() > self._timeline_due_at,
            checkpoint_part=self._saver.part,
            idle_share=max(0.0, 1 - times.compute_s / (time.perf_counter() - began)),
            peak_memory_bytes=peak_memory_bytes,
            sent_bytes=sent_bytes,
            trusts_layouts=trusts_layouts,
            void=bool(forecast and forecast.void),
        )
        commit, votes = agree(model, self._hosts, step, vote, totals.norms.squares(), times.waited_s)
        agreed_at = time.perf_counter()
        if forecast:
            forecast.settle(all_voted=all(b.trusts_layouts for b in votes), any_void=commit is None)
        if commit is None:
            model.discard_step()
            return False
        self._times = times
        if mismatch := self._replays.mismatch(commit):
            progress.note(replay_mismatch=mismatch)
            self._reporter.hurry()
        self._update(commit)
        progress.phase = Phase.SAVING
        self._saver.settle([vote.checkpoint_part for vote in votes])
        if commit.timeline:
            self._show_timeline(step, times.spans(), agreed_at)
        if step in self._job.trace.steps:
            self._write_trace(step, times.spans(), agreed_at)
        return True

    def _update(self, commit: pb.Commit) -> None:
        kept = self._kept
        self._progress.phase = Phase.UPDATING
        kept.restored = False  # If the update is cut short, the state belongs to no step.
        self._model.apply(commit)
        kept.restored = True
        if commit.snapshot:
            self._progress.phase = Phase.SNAPSHOTTING
            kept.snapshots.take(self._state, self._backend)

    def _after_step(self) -> None:
        """Audit, evaluate, record the metrics and begin a checkpoint, as far as each is due for the last commit.

        All of this is safe to do again, which an attempt does for the step that it resumes after.
        """
        job, kept, commit = self._job, self._kept, self._state.committed
        self._progress.enter_step(commit.step)
        self._audit()
        eval_loss = self._evaluate(commit.step) if self._evaluates(commit.step) else None
        now = time.perf_counter()
        result = pb.StepResult(
            commit=commit,
            seconds=now - kept.step_ended_at,
            eval_loss=eval_loss,
        )
        if self._times:
            result.compute_s, result.longest_op_s = self._times.compute_s, self._times.longest_op_s
            kept.result = result
            self._progress.note(result=result)
        if kept.metrics and kept.metrics.last_step < commit.step:
            kept.metrics.append(metrics_line(result))
            kept.step_ended_at = now
            self._reporter.history.append(result)
        elif not kept.metrics:
            kept.step_ended_at = now

        is_last = commit.stop or commit.step == job.steps
        due = commit.step if is_last else commit.step - commit.step % job.checkpoint.every_steps
        if self._saver.last_step < due:
            self._progress.phase = Phase.SAVING
            self._connections.drain()
            self._saver.begin(self._state)

    def _audit(self) -> None:
        if audit.is_due(self._model, self._state.committed.step):
            audit.audit(self._model, self._hosts)

    def _evaluates(self, step: int) -> bool:
        job = self._job
        return bool(job.eval and (step % job.eval.every_steps == 0 or step == job.steps))

    def _evaluate(self, step: int) -> float | None:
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
            losses = torch.tensor([float(value) for value in self._model.losses()], dtype=torch.float64)
        total, count = self._hosts.gather("the evaluation's loss", losses).sum(dim=0).tolist()
        return total / count if count and math.isfinite(total) else None

    def _show_timeline(self, step: int, spans: list[Span], agreed_at: float) -> None:
        self._timeline_due_at = time.monotonic() + _TIMELINE_EVERY_S
        pipeline, replica = divmod(self._hosts.rank, self._job.topology.replicas)
        if replica == 0 and pipeline < MAX_TIMELINE_RANKS:
            rows = [
                (pipeline, str(op), stream, round(a - agreed_at, 6), round(b - agreed_at, 6))
                for _, op, stream, a, b in spans
            ]
            self._reporter.timeline_json = json.dumps([step, rows[:MAX_TIMELINE_OPS]])

    def _write_trace(self, step: int, spans: list[Span], agreed_at: float) -> None:
        """Write all ranks' spans to one file. Times count from the commit, which all ranks leave together."""
        rows = [(rank, str(op), stream, start - agreed_at, end - agreed_at) for rank, op, stream, start, end in spans]
        gathered = self._hosts.gather_json("gathering the trace", rows)
        if self._hosts.rank == 0:
            timeline = [Span(rank, parse_op(op) or op, *rest) for rows in gathered for rank, op, *rest in rows]
            self._output.publish_text(
                f"trace-step-{step}.json", json.dumps(perfetto_trace(timeline, 1e6, self._job.topology.replicas))
            )
