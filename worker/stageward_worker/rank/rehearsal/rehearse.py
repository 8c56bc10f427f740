"""Runs the whole rehearsal. Rank 0 does most of it, while a second rank does what needs another process."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from stageward.spec.checks import Check
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.comm.messages import Buffer
from stageward_worker.rank.pipeline.batch import Batch
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.profiling.layer_probe import left_as_found
from stageward_worker.rank.rehearsal import building
from stageward_worker.rank.rehearsal.chunking import check_chunking
from stageward_worker.rank.rehearsal.data import Sample, ask_all
from stageward_worker.rank.rehearsal.injected import is_scaled_as_sum
from stageward_worker.rank.rehearsal.layers import LayerCheck
from stageward_worker.rank.rehearsal.optimizer import OptimizerCheck
from stageward_worker.rank.rehearsal.side_channels import SideChannels, needed_change
from stageward_worker.rank.rehearsal.stand_ins import ParameterForm
from stageward_worker.rank.rehearsal.trial import LayerTrial, Play
from stageward_worker.rank.state.attributes import save_surroundings, surroundings_put_back
from stageward_worker.tensors.fingerprints import Fingerprint, differ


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
    is_second = hosts.rank == 1
    theirs = ask_all(context, backwards=True) if is_second else {}
    sample = Sample(context)
    batch = Batch(step=1, training=True, upload=upload, read=sample.read)
    changed_by_data = {(*change.path, change.attribute) for change in sample.changes}
    findings = Findings(made_again=[], changed_by_data=sorted(changed_by_data), data_digest=sample.digest())
    prints: list[Fingerprint] = []
    with surroundings_put_back(workload.source):
        if hosts.rank == 0:
            try:
                prints = _Rehearsal(replace(context, findings=findings), sample, batch, cancellation).run(split=split)
            except Exception:
                workload.self_check()  # Its refusal tells the cause better, and rank 1 may not have got that far.
                raise
        elif is_second:
            prints = building.fingerprints_backwards(context)
    if hosts.rank == min(1, hosts.size - 1):
        findings.warnings += workload.self_check()
    if hosts.size == 1 and sample.changes and sample.answers:
        context.seeds.all_for("workload")
        twin = replace(context, workload=workload.built_again())
        sample.compare(ask_all(twin, backwards=True), "when a new process asks for it out of turn")
    meanwhile(batch)

    first, *others = hosts.gather_json("the rehearsal", [findings.model_dump(mode="json"), prints, theirs])
    findings = Findings.model_validate(first[0])
    for second, their_prints, their_answers in others[:1]:
        findings.warnings += second["warnings"]
        findings.builds_in_order = differ(first[1], their_prints, 1e-6)
        if hosts.rank == 0:
            sample.compare(their_answers, "on another rank, which asked in another order")
    return findings, batch


class _Rehearsal:
    """Rank 0's part. It holds one layer at a time, and fills in the context's findings."""

    def __init__(self, context: RankContext, sample: Sample, batch: Batch, cancellation: Cancellation) -> None:
        self._context, self._sample, self._batch, self._cancellation = context, sample, batch, cancellation
        self._job, self._workload, self._findings = context.job, context.workload, context.findings
        self._channels = SideChannels(context, self._findings)
        self._forms: dict[str, ParameterForm] = {}
        self._injecting: dict[int, str] = {}
        """The layers that add a gradient of their own, each with its name."""
        self._counts: list[float] = []
        """What the loss has counted in the two micro-batches."""
        self._dense: set[str] = set()
        self._prints: dict[int, list[Fingerprint]] = {}

    def run(self, *, split: bool) -> list[Fingerprint]:
        """Return the fingerprints of the layers as they were built."""
        self._sweep(self._workload.num_layers, partial(self._rehearse_layer, split=split))
        readers = [index for index in range(self._workload.num_layers) if self._channels.from_later(index)]
        self._sweep(len(readers), lambda trial: [self._channels.enter_again(trial)])
        self._sweep(max(self._injecting, default=-1) + 1, self._check_injection)
        tied, findings = self._workload.tied, self._findings
        findings.sparse = {name: n for name, n in findings.sparse.items() if tied.get(name, name) not in self._dense}
        self._check_data_reads()
        if self._forms and not self._workload.is_built_in:
            self._rehearse_optimizer()
        return [each for layer in self._prints.values() for each in layer]

    def _sweep(self, layers: int, visit: Callable[[LayerTrial], Sequence[Play]]) -> None:
        """Visit the first layers in turn. The outcomes of each visit hold the next layer's sources."""
        sources: list[Buffer | None] = [None, None]
        for index in range(layers):
            self._cancellation.check()
            with self._trial(index, sources) as trial:
                sources = [outcome.messages.get(number) for number, outcome in enumerate(visit(trial))]
            del trial  # So that two layers are never held at once.

    @contextmanager
    def _trial(self, index: int, sources: list[Buffer | None]) -> Iterator[LayerTrial]:
        layer = building.build(self._context, index)
        if index not in self._prints:
            self._prints[index] = building.layer_fingerprints(self._context, layer)
        with left_as_found(layer), nullcontext() if self._workload.is_built_in else building.as_if_trained(layer):
            yield LayerTrial(index, layer, sources, self._context, self._batch, self._sample.changes)

    def _rehearse_layer(self, trial: LayerTrial, *, split: bool) -> list[Play]:
        self._note_readers_of_data(trial.own.birth.paths)
        self._channels.enter(trial)
        if trial.index == self._workload.num_layers - 1:
            check_chunking(trial, self._sample.read(0)[1], self._channels.left, self._findings)
        check = LayerCheck(trial, self._findings, split=split)
        check.run()
        if check.injects:
            self._injecting[trial.index] = check.name
        self._counts = [play.sums["loss"][1] for play in (check.first, check.second) if play.sums]
        self._sample.check_reader(check.name, trial, check.first)
        if trial.index in (0, self._workload.num_layers - 1):
            self._sample.check_kept(check.name, partial(trial.play, "F0"))
        self._channels.leave(trial, check.first)

        tied, sparse = self._workload.tied, check.first.sparse
        self._findings.sparse |= sparse
        self._dense |= {tied.get(name, name) for name in check.first.gradients.keys() - sparse.keys()}
        for name, parameter in trial.layer.named_parameters(str(trial.index)):
            if parameter.requires_grad and tied.get(name, name) == name:
                self._forms[name] = ParameterForm.of(parameter)
        return [check.first, check.second]

    def _check_injection(self, trial: LayerTrial) -> list[Play]:
        """Where the loss counts one term for each micro-batch, a mean over the micro-batch is a sum of its terms."""
        needed = self._channels.needed_by(trial.index)
        if name := self._injecting.get(trial.index):
            if self._counts != [1, 1] and not is_scaled_as_sum(trial, self._counts[0], needed):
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
        return [trial.play("F0", given=needed)]

    def _note_readers_of_data(self, reach: Collection[int]) -> None:
        """Code that can reach what `microbatch` changes may read it in any step, even if it does not in the first."""
        for change in self._sample.changes if self._sample.answers else ():
            if change.path[0] != "workload" or id(self._workload.source) in reach or id(change.owner) in reach:
                self._findings.every_stage_asks = True

    def _check_data_reads(self) -> None:
        if self._channels.left and self._sample.answers:
            usual = save_surroundings(self._workload.source)
            for change in self._channels.left:
                change.redo()
            answers = ask_all(self._context, backwards=True)
            usual.put_back()
            self._sample.compare(answers, "once the layers and the loss have run")

    def _rehearse_optimizer(self) -> None:
        check, left = OptimizerCheck(self._context, self._forms, self._findings), self._channels.left
        check.run()
        self._note_readers_of_data(check.reach)
        if left and self._job.world_size > 1 and not check.is_same_with(left):
            read = needed_change(left, lambda given: not check.is_same_with(given)) or left[0]
            self._job.refuse(
                Check.SIDE_CHANNELS,
                f"workload: the optimizer or its scheduler reads {read}, which {self._channels.name_writer(read)} "
                "sets, but other ranks would not see that. Let the update depend on the step and the gradients alone.",
            )
