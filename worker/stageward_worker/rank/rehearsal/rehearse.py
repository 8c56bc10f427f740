"""Runs the whole rehearsal. Rank 0 does most of it, while rank 1 does what needs another process."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from stageward.spec.checks import Check
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.comm.messages import Buffer
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.pipeline.model.tracking import reach_of_layer
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.profiling.layer_probe import left_as_found
from stageward_worker.rank.rehearsal import building
from stageward_worker.rank.rehearsal.auxiliary_loss import is_scaled_as_sum
from stageward_worker.rank.rehearsal.chunking import check_chunking
from stageward_worker.rank.rehearsal.data import Sample, fingerprint_microbatches
from stageward_worker.rank.rehearsal.dummy_training import ParameterSpec
from stageward_worker.rank.rehearsal.layers import LayerCheck
from stageward_worker.rank.rehearsal.optimizer import OptimizerCheck
from stageward_worker.rank.rehearsal.side_channels import SideChannels, needed_change
from stageward_worker.rank.rehearsal.trial import LayerTrial, TrialResult, layer_name
from stageward_worker.rank.rehearsal.whole_model.find import find_layers
from stageward_worker.rank.state.objects import Reach, may_read, restoring_outside_state, save_outside_state
from stageward_worker.tensors.fingerprints import Fingerprint, differ
from stageward_worker.workloads.contract import layer_of
from stageward_worker.workloads.whole.outline import Outline
from stageward_worker.workloads.whole.workload import WholeModelWorkload


def rehearse(
    context: RankContext,
    upload: Callable[[Any], Any],
    hosts: HostGroup,
    cancellation: Cancellation,
    meanwhile: Callable[[Batch], None],
    *,
    split: bool,
) -> tuple[Findings, Batch]:
    """Return the findings, and a batch of fixed data for the rest of the probe. `split` is as for `LayerCheck`.

    Each rank calls `meanwhile` when it has done its own part, before it waits for the others.
    """
    workload = context.workload
    data_in_other_order = fingerprint_microbatches(context, backwards=True) if hosts.rank == 1 else {}
    sample = Sample(context)
    batch = Batch(step=1, training=True, upload=upload, read=sample.read)
    changed_by_data = {change.location for change in sample.changes}
    findings = Findings(made_again=[], changed_by_data=sorted(changed_by_data), data_digest=sample.digest())
    if Check.CORRUPTION not in context.job.waive:
        findings.inexact_forwards = []
        findings.inexact_backwards = []
    if isinstance(workload, WholeModelWorkload):
        _agree_on_layers(workload, context, batch, hosts, findings)

    layer_fingerprints: list[Fingerprint] = []
    with restoring_outside_state(workload.source):
        if hosts.rank == 0:
            try:
                rehearsal = _Rehearsal(replace(context, findings=findings), sample, batch, cancellation)
                layer_fingerprints = rehearsal.run(split=split)
            except Exception:
                workload.self_check()  # Its refusal tells the cause better, and rank 1 may not have got that far.
                raise
        elif hosts.rank == 1:
            layer_fingerprints = building.fingerprints_backwards(context)
    if hosts.rank == 1 or hosts.size == 1:
        findings.warnings += workload.self_check()
    if hosts.size == 1 and sample.changes and sample.is_checked:
        _check_data_of_new_workload(context, sample)
    meanwhile(batch)

    report = {"findings": findings.model_dump(mode="json"), "layers": layer_fingerprints, "data": data_in_other_order}
    reports = hosts.gather_json("the rehearsal", report)
    findings = Findings.model_validate(reports[0]["findings"])
    if hosts.size > 1:
        findings.warnings += reports[1]["findings"]["warnings"]
        findings.builds_in_order = differ(reports[0]["layers"], reports[1]["layers"], 1e-6)
        if hosts.rank == 0:
            sample.compare(reports[1]["data"], "on another rank, which asked in another order")
    return findings, batch


def _agree_on_layers(
    workload: WholeModelWorkload, context: RankContext, batch: Batch, hosts: HostGroup, findings: Findings
) -> None:
    """Rank 0 finds the layers of a whole model, and the others take them on."""
    outline = None
    if hosts.rank == 0:
        outline, warnings = find_layers(workload, context, batch)
        findings.warnings += warnings
    reports = hosts.gather_json("finding the layers", outline and outline.model_dump(mode="json"))
    findings.outline = Outline.model_validate(reports[0])
    if hosts.rank != 0:
        workload.adopt(findings.outline)


def _check_data_of_new_workload(context: RankContext, sample: Sample) -> None:
    """Ask a second workload object for the data in another order, as rank 1 would if the job had one."""
    context.seeds.all_for("workload")
    new_context = replace(context, workload=context.workload.built_again())
    sample.compare(fingerprint_microbatches(new_context, backwards=True), "when a new process asks for it out of turn")


class _Rehearsal:
    """Rank 0's part. It holds one layer at a time, and fills in the context's findings."""

    def __init__(self, context: RankContext, sample: Sample, batch: Batch, cancellation: Cancellation) -> None:
        self._context = context
        self._workload = context.workload
        self._findings = context.findings
        self._sample = sample
        self._batch = batch
        self._cancellation = cancellation
        self._channels = SideChannels(context, self._findings)
        self._trainable: dict[str, ParameterSpec] = {}
        self._with_auxiliary_loss: set[int] = set()
        self._plain_makeups: set[Hashable] = set()
        self._loss_counts: list[float] = []
        """What the loss has counted in the two micro-batches."""
        self._with_dense_gradient: set[str] = set()
        self._layer_fingerprints: list[Fingerprint] = []
        self._fingerprinted_layers: set[int] = set()

    def run(self, *, split: bool) -> list[Fingerprint]:
        """Return the fingerprints of the layers as they were built."""
        num_layers = self._workload.num_layers
        self._visit_layers(num_layers, partial(self._check_layer, split=split))

        may_read_later = [index for index in range(num_layers) if self._channels.writes_of_later_layers(index)]
        self._visit_layers(len(may_read_later), lambda trial: [self._channels.check_reads_of_later(trial)])

        if self._with_auxiliary_loss:
            self._visit_layers(max(self._with_auxiliary_loss) + 1, self._check_auxiliary_loss)
        self._drop_sparse_tied_to_dense()
        self._check_data_after_layers()
        if self._trainable and not self._workload.is_built_in:
            self._check_optimizer()
        return self._layer_fingerprints

    def _visit_layers(self, count: int, visit: Callable[[LayerTrial], Sequence[TrialResult]]) -> None:
        """Visit the first layers in turn. A visit's results, one for each micro-batch, have the next inputs."""
        sources: list[Buffer | None] = [None, None]
        for index in range(count):
            self._cancellation.check()
            with self._trial(index, sources) as trial:
                sources = [result.messages.get(microbatch) for microbatch, result in enumerate(visit(trial))]
            del trial  # So that two layers are never held at once.

    @contextmanager
    def _trial(self, index: int, sources: list[Buffer | None]) -> Iterator[LayerTrial]:
        layer = building.build(self._context, index)
        if index not in self._fingerprinted_layers:
            self._fingerprinted_layers.add(index)
            self._layer_fingerprints += building.layer_fingerprints(self._context, layer)
        as_if_trained = nullcontext() if self._workload.is_built_in else building.as_if_trained(layer)
        with left_as_found(layer), as_if_trained:
            yield LayerTrial(index, layer, sources, self._context, self._batch, self._sample.changes)

    def _check_layer(self, trial: LayerTrial, *, split: bool) -> list[TrialResult]:
        is_last = trial.index == self._workload.num_layers - 1
        if self._sample.changes:
            self._note_reader_of_data(reach_of_layer(self._workload, trial.saved_layer.reach))
        self._channels.begin_layer(trial)
        if is_last:
            _, target = self._sample.read(0)
            check_chunking(trial, target, self._channels.writes, self._findings)

        check = LayerCheck(trial, self._findings, split=split)
        check.run(self._plain_makeups)
        if check.has_auxiliary_loss:
            self._with_auxiliary_loss.add(trial.index)
        results = [check.first, check.second]
        if is_last:
            self._loss_counts = [count for _, count in (check.first.sums["loss"], check.second.sums["loss"])]

        self._sample.check_reader(trial, check.first)
        if trial.index == 0 or is_last:
            self._sample.check_changes_in_place(trial)
        self._channels.end_layer(trial, check.first)
        self._note_parameters(trial, check.first)
        return results

    def _note_parameters(self, trial: LayerTrial, result: TrialResult) -> None:
        tied = self._workload.tied
        self._findings.sparse |= result.sparse
        self._with_dense_gradient |= {tied.get(name, name) for name in result.gradients.keys() - result.sparse.keys()}
        for name, parameter in trial.layer.named_parameters(str(trial.index)):
            if parameter.requires_grad and tied.get(name, name) == name:
                self._trainable[name] = ParameterSpec.of(parameter)

    def _drop_sparse_tied_to_dense(self) -> None:
        """Count a tied parameter as dense if any of its uses gives it a dense gradient."""
        for name in list(self._findings.sparse):
            if self._workload.tied.get(name, name) in self._with_dense_gradient:
                del self._findings.sparse[name]

    def _check_auxiliary_loss(self, trial: LayerTrial) -> list[TrialResult]:
        needed = self._channels.needed_by(trial.index)
        if trial.index in self._with_auxiliary_loss:
            # Where the loss counts one term for each micro-batch, a mean over the micro-batch is a sum of its terms.
            if self._loss_counts != [1, 1] and not is_scaled_as_sum(trial, self._loss_counts[0], needed):
                name = layer_name(self._context, trial.index)
                raise Check.BACKWARD.refusal(
                    f"workload: {name} adds a gradient of its own in the backward, which does not grow with the "
                    "micro-batch, as that of a mean does not. It would be divided by the step's count, and nearly "
                    "vanish. Multiply that loss by the count that loss() returns, worked out from the layer's input."
                )
            self._findings.warn(
                trial.index,
                "adds a gradient of its own in the backward. That counts as part of the loss's sum, and is divided by "
                "the step's count.",
            )
        return [trial.run("F0", given=needed)]

    def _note_reader_of_data(self, reach: Reach) -> None:
        """Code that can reach what `microbatch` changes may read it in any step, even if it does not in the first."""
        if not self._sample.is_checked:
            return
        if any(may_read(reach, change, self._workload.source) for change in self._sample.changes):
            self._findings.every_stage_asks = True

    def _check_data_after_layers(self) -> None:
        """Refuse a `microbatch` that reads what the layers or the loss write."""
        if not (self._channels.writes and self._sample.is_checked):
            return
        saved = save_outside_state(self._workload.source)
        for change in self._channels.writes:
            change.redo()
        data = fingerprint_microbatches(self._context, backwards=True)
        saved.put_back()
        self._sample.compare(data, "once the layers and the loss have run")

    def _check_optimizer(self) -> None:
        job = self._context.job
        self._findings.untrained = sorted(set(range(self._workload.num_layers)) - set(map(layer_of, self._trainable)))
        check = OptimizerCheck(self._context, self._trainable, self._findings)
        check.run()
        self._note_reader_of_data(check.reach)
        writes = self._channels.writes
        if writes and job.world_size > 1 and not check.is_same_with(writes):
            read = needed_change(writes, lambda given: not check.is_same_with(given)) or writes[0]
            job.refuse(
                Check.SIDE_CHANNELS,
                f"workload: the optimizer or its scheduler reads {read}, which {self._channels.name_writer(read)} "
                "sets, but other ranks would not see that. Let the update depend on the step and the gradients alone.",
            )
