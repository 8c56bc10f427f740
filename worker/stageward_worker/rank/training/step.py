"""Runs the plan of one training step: the forwards, the backwards and the sums of gradients."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stageward.spec.checks import Check
from stageward_proto.phases import Phase
from stageward_proto.programs import entries_of
from stageward_worker.rank.monitoring.host_syncs import HostSyncCheck
from stageward_worker.rank.monitoring.step_times import StepTimes
from stageward_worker.rank.pipeline.commit import DeviceTotals
from stageward_worker.rank.speed.trusted_shapes import ShapePolicy
from stageward_worker.rank.state.objects import refuse_stand_ins
from stageward_worker.rank.training.audit import Audit
from stageward_worker.rank.training.context import AttemptContext
from stageward_worker.rank.training.late_changes import Occasion
from stageward_worker.rank.training.late_writes import IgnoredWrites
from stageward_worker.rank.training.second_runs import SingleRuns

_WATCHED_STEPS = 2
"""How many of the job's first steps are searched for host synchronisations."""


class StepOutcome(NamedTuple):
    """What this rank has to say of a step whose gradients are complete."""

    step: int
    began_at: float
    """By `time.perf_counter`."""
    totals: DeviceTotals
    times: StepTimes
    peak_memory_bytes: int
    sent_bytes: int
    trusts_shapes: bool


class StepRunner:
    """Takes a step from its start to complete gradients. No optimizer steps, so it can still be discarded."""

    def __init__(self, attempt: AttemptContext, shapes: ShapePolicy, audit: Audit, late_writes: IgnoredWrites) -> None:
        self._job = attempt.job
        self._model = attempt.model
        self._backend = attempt.backend
        self._connections = attempt.connections
        self._progress = attempt.progress
        self._shapes = shapes
        self._audit = audit
        program = attempt.order.program
        self._microbatch_count = program.microbatches
        entries = entries_of(program.training)
        self._executor = shapes.executor(entries, self._model, self._connections, self._backend, self._progress)
        self._host_syncs = HostSyncCheck()
        self._late_writes = late_writes

    def run_plan(self, step: int, runs: SingleRuns) -> StepOutcome:
        """Run this rank's op list, sum the gradients with the other ranks, and wait for the device."""
        model = self._model
        began_at = self._begin(step, runs)
        with model.data_uses.watching():  # A layer may write to a weight through its `.data`.
            self._issue_ops(step)
        # `presence` will tell which parameters have got no gradient on any rank.
        presence, sparse_rows = self._connections.finish_gradients()
        self._connections.merge_changes(model.context.findings.changed_in_forward)
        totals = DeviceTotals(model)
        trusts_shapes = self._shapes.can_be_trusted()
        peak_memory_bytes = self._backend.peak_memory_bytes()
        sent_bytes = self._executor.sent_bytes()

        # An ordinary step waits for the device only here, and that then idles until the update. So add no work in
        # between that could be done before or after.
        self._backend.drain()
        self._progress.phase = Phase.COMMITTING
        model.drop_gradients(presence.absent())
        sparse_rows.make_sparse()
        times = StepTimes(self._backend.rank, began_at, self._executor.spans(), self._progress.take_collectives())
        return StepOutcome(step, began_at, totals, times, peak_memory_bytes, sent_bytes, trusts_shapes)

    def _begin(self, step: int, runs: SingleRuns) -> float:
        """Save what a replay would need, seed the generators and start the replicas' sync. Return when it began."""
        self._progress.enter_step(step)
        self._progress.phase = Phase.TRAINING
        began_at = time.perf_counter()
        replay = self._model.replay
        if replay.weights_changed_in_forward:
            # Some layers change their own weights. Those are copied now, so the replicas' sync of them has to be over.
            self._connections.drain()
        replay.begin_step()
        self._late_writes.begin(Occasion(step, is_training=True))
        self._model.checksums.is_thorough = runs.is_thorough(step)
        self._shapes.begin_step(step)
        self._model.context.seeds.all_for("step", step, self._job.topology.data(self._backend.rank))
        # Discard the collectives of a parameter sync that was drained for a save. They are no part of this step.
        self._progress.take_collectives()
        self._connections.start_sync()
        return began_at

    def _issue_ops(self, step: int) -> None:
        is_watched = step <= _WATCHED_STEPS and not self._job.compile
        watches_data = self._model.checksums.is_thorough or bool(self._model.context.findings.written)
        batch = replace(
            self._connections.batch(step, self._microbatch_count, training=True),
            audited=self._audit.is_due(step),
            watch=self._host_syncs if is_watched else nullcontext(),
            after_layer=self._model.checksums.follow,
            read=partial(self._read, step) if watches_data else None,
        )
        self._executor.issue(self._late_writes.watching(batch))
        self._late_writes.look()
        self._check_hooks()
        warnings = self._host_syncs.warnings.values()
        if is_watched and warnings:
            self._progress.note(warnings=list(dict.fromkeys([*self._progress.results.warnings, *warnings])))

    def _check_hooks(self) -> None:
        model = self._model
        lacking = model.late.hooks.layers_that_lack_some() if model.late and not self._shapes.is_abandoned else []
        for index in lacking:
            self._job.refuse(
                Check.STATE,
                f"workload: {model.context.workload.describe_layer(index)} had added a hook in training, which cannot "
                "be saved, and has not added it again. Register it when the layer is built, and let it test a flag.",
            )

    def _read(self, step: int, microbatch: int) -> tuple[Any, Any]:
        with self._model.stale_in_data:
            data = self._model.context.workload.microbatch(step, microbatch)
        refuse_stand_ins(data, reader="microbatch()")
        if self._model.checksums.is_thorough:  # Data that changes must not be taken for a device's error.
            self._model.checksums.note_data(microbatch, data)
        return data
