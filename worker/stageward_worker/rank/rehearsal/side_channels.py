"""Finds values that pass between layers other than through their outputs, and so would not cross between ranks.

A layer may leave something in a shared object, a global or an attribute, for another layer, the loss, `microbatch` or
the optimizer to read. Leaving it does no harm. So each reader runs with and without it, and the results are compared.
A read that has no effect yet is left to `idle_reads` and `stale_reads`.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from weakref import WeakValueDictionary

import torch
from torch import nn

from stageward.plans.builtin_schedules import stage_count
from stageward.spec.checks import Check
from stageward.spec.job import Job, is_csv
from stageward.spec.sizes import fixed_cut
from stageward_worker.private_torch import tree_leaves
from stageward_worker.rank.comm.messages import shares_memory
from stageward_worker.rank.pipeline.blame import raise_if_internal
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.rehearsal.idle_reads import MOST_SUSPECTS, IdleReads
from stageward_worker.rank.rehearsal.layers import note_order_dependence
from stageward_worker.rank.rehearsal.stale_reads import StaleReads
from stageward_worker.rank.rehearsal.trial import LayerTrial, TrialResult, layer_name
from stageward_worker.rank.rehearsal.used_parameters import UsedParameters
from stageward_worker.rank.state.objects import Change
from stageward_worker.workloads.contract import layer_of

_TOGETHER = "or give a pipeline.layers_per_stage that keeps the two in one stage"


class SideChannels:
    """Follows what each layer writes to the outside state, while the layers are rehearsed in order."""

    def __init__(self, context: RankContext, findings: Findings) -> None:
        self._context = context
        self._job = context.job
        self._findings = findings
        self.writes: list[Change] = []
        """What the layers so far have written in one micro-batch. It is undone between their trials."""
        self._writers: dict[Hashable, list[int]] = {}
        """For each `Change.place`, the layers that write to it."""
        self._written_objects: list[object] = []
        """The owners of those places. If one were freed, a later layer's buffer could get its id."""
        self._needed: dict[int, list[Change]] = {}
        """For each layer that may read what earlier ones write, those writes."""
        self._writes_after_layer: list[Change] = []
        """The writes of the earlier layers and the present one together."""
        self._parameters: WeakValueDictionary[str, nn.Parameter] = WeakValueDictionary()
        """Those of the earlier layers that something still refers to."""
        self._borrowed: list[tuple[int, torch.Tensor]] = []
        """Each layer that uses a parameter which is not its own, with that parameter."""
        self._stale_reads = StaleReads(context, findings.written, partial(_in_one_stage, self._job))

    def begin_layer(self, trial: LayerTrial) -> None:
        """Look for what this layer reads of the earlier ones. If it may, that stays in place until `end_layer`."""
        self._writes_after_layer = []
        if self.writes and not trial.is_unrepeatable(self.writes):
            self._check_reads_of_earlier(trial)
        self._note_borrowed_parameters(trial)
        earlier_parameters = dict(self._parameters)
        for name, parameter in trial.parameters.items():
            if parameter.requires_grad:
                self._parameters[name] = parameter
        self._check_borrowed_parameters()
        self._check_shared_memory(trial, earlier_parameters)

    def end_layer(self, trial: LayerTrial, result: TrialResult) -> None:
        """Add what this layer has written in its run of micro-batch 0."""
        if Check.SIDE_CHANNELS not in self._job.waive:
            self._note_writes(trial, result)
            self._stale_reads.check(trial, result)
        for change in self.needed_by(trial.index):
            change.undo()
        buffer_names = {id(buffer): name for name, buffer in trial.layer.named_buffers(str(trial.index))}
        self._written_objects += [change.owner for change in (*result.outside_changes, *self._writes_after_layer)]
        for change in result.outside_changes:
            writers = self._writers.setdefault(change.place, [])
            buffer_name = buffer_names.get(id(change.owner))
            if writers and buffer_name and not _in_one_stage(self._job, writers[0], trial.index):
                self._refuse(f"layers {writers[0]} and {trial.index} both update {buffer_name}", "Copy it")
            writers.append(trial.index)
        for change in self._writes_after_layer:
            self._writers.setdefault(change.place, [trial.index])
        by_place = {change.place: change for change in (*result.outside_changes, *self._writes_after_layer)}
        self.writes = list(by_place.values())
        self._stale_reads.note_undone(self.writes, after=trial.index)

    def needed_by(self, index: int) -> list[Change]:
        """Return what the earlier layers write, if this one may read it."""
        return self._needed.get(index, [])

    def writes_of_later_layers(self, index: int) -> list[Change]:
        return [change for change in self.writes if self._last_writer(change) > index]

    def check_reads_of_later(self, trial: LayerTrial) -> TrialResult:
        """Look for what this layer reads of the later ones, in the next micro-batch. Return its usual result."""
        needed = self.needed_by(trial.index)
        later = self.writes_of_later_layers(trial.index)
        usual = trial.run("F0", given=needed)
        read = None if trial.is_unrepeatable(needed) else _read_of_later(trial, later, needed, usual)
        if read is None:
            self._stale_reads.check(trial, usual, needed)
            return usual
        self._check_read(trial.index, read)
        note_order_dependence(trial, self._findings, str(read))
        return usual

    def name_writer(self, change: Change) -> str:
        return layer_name(self._context, self._last_writer(change))

    def _last_writer(self, change: Change) -> int:
        return max(self._writers[change.place])

    def _note_writes(self, trial: LayerTrial, first: TrialResult) -> None:
        changes = list(first.outside_changes)
        if trial.index in self._findings.stateful:
            changes += trial.run("F1").outside_changes
        self._written_objects += [change.owner for change in changes]
        self._stale_reads.note_writes(trial, changes)

    def _check_reads_of_earlier(self, trial: LayerTrial) -> None:
        expected = trial.run("F0", given=self.writes)
        self._writes_after_layer = expected.outside_changes
        read = needed_change(self.writes, lambda given: _gives(trial, given, expected))
        if read is None:
            idle = IdleReads(trial, self.writes, expected, alone=trial.run("F0"))
            read = idle.among_others_tensors(self.writes) or idle.among_joint(self.writes)
        if read is None:
            return
        self._check_read(trial.index, read)
        self._needed[trial.index] = self.writes
        self._findings.not_recomputed.append(trial.index)
        trial.start_from(self.writes)

    def _check_read(self, reader: int, read: Change) -> None:
        """Refuse a value that carries a gradient, or whose reader and writer may be in different stages."""
        writer = self._last_writer(read)
        what = f"{layer_name(self._context, reader)} reads {read}, which {self.name_writer(read)} sets"
        if any(torch.is_tensor(leaf) and leaf.grad_fn for leaf in tree_leaves(read.new)):
            cure = "Return it with the layer's output, and pass it on from layer to layer."
            self._job.refuse(Check.SIDE_CHANNELS, f"workload: {what}, and which carries a gradient. {cure}")
        if not _in_one_stage(self._job, reader, writer):
            cure = "Pass it on with the layers' outputs" if writer < reader else "Work it out from the step"
            self._refuse(what, cure)

    def _note_borrowed_parameters(self, trial: LayerTrial) -> None:
        own_ids = {id(parameter) for parameter in trial.parameters.values()}
        in_reach = (*trial.saved_layer.objects(), *trial.saved_outside.objects())
        if not any(isinstance(value, nn.Parameter) and id(value) not in own_ids for value in in_reach):
            return
        used = UsedParameters()
        trial.run("F0", watch=used)
        self._borrowed += [(trial.index, parameter) for key, parameter in used.by_id.items() if key not in own_ids]

    def _check_borrowed_parameters(self) -> None:
        """Refuse a layer that uses another's parameter, now that the owner of that may have been built."""
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for index, parameter in self._borrowed:
            name = names.get(id(parameter))
            if name and not _in_one_stage(self._job, index, layer_of(name)):
                user = layer_name(self._context, index)
                self._refuse(f"{user} uses {name}", "Make it a parameter of both, named in 'tied'")

    def _check_shared_memory(self, trial: LayerTrial, earlier_parameters: dict[str, nn.Parameter]) -> None:
        """Refuse a tensor that lies in the memory of an earlier layer's parameter, without `tied` saying so."""
        tied = self._context.workload.tied
        for name, tensor in (*trial.parameters.items(), *trial.layer.named_buffers(str(trial.index))):
            for other, parameter in earlier_parameters.items():
                if parameter is tensor or tied.get(name, name) == tied.get(other, other):
                    continue
                if shares_memory(tensor, parameter) and not _in_one_stage(self._job, trial.index, layer_of(other)):
                    self._refuse(f"{other} and {name} share memory", "Make them one parameter, named in 'tied'")

    def _refuse(self, what: str, cure: str) -> None:
        self._job.refuse(Check.SIDE_CHANNELS, f"workload: {what}, but they may be on two ranks. {cure}, {_TOGETHER}.")


def needed_change(changes: Sequence[Change], is_same_with: Callable[[Sequence[Change]], bool]) -> Change | None:
    """Return a change without which a result is not the same as with all of them, if there is one."""
    if is_same_with(()):
        return None
    for suspect in changes[-MOST_SUSPECTS:]:
        if not is_same_with([change for change in changes if change is not suspect]):
            return suspect
    return changes[0]


def _in_one_stage(job: Job, one: int, other: int) -> bool:
    """Whether two layers are sure to be in one stage, before the job has been planned."""
    layers_per_stage = fixed_cut(job)
    if layers_per_stage:
        return not any(min(one, other) < bound <= max(one, other) for bound in accumulate(layers_per_stage))
    if one == other:
        return True
    pipeline = job.pipeline
    if pipeline.plan or is_csv(pipeline.schedule):
        return False
    return stage_count(pipeline.schedule, pipeline.ranks, pipeline.chunks) == 1


def _read_of_later(
    trial: LayerTrial, later: Sequence[Change], needed: Sequence[Change], usual: TrialResult
) -> Change | None:
    given = [*later, *needed]
    if not _gives(trial, given, usual):
        return next((one for one in later[:MOST_SUSPECTS] if not _gives(trial, [one, *needed], usual)), later[0])
    return IdleReads(trial, given, trial.run("F0", given=given), alone=usual).among_joint(later)


def _gives(trial: LayerTrial, given: Sequence[Change], expected: TrialResult) -> bool:
    """Whether the layer gives the expected output after only these changes."""
    try:
        return not trial.outputs_differ(trial.run("F0", given=given), expected)
    except Exception as error:  # It has missed what it wanted to read.
        raise_if_internal(error)
        return False
