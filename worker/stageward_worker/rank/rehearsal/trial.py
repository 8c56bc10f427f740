"""Runs forwards and backwards on one layer, through the code that training uses, and puts all its state back."""

import copy
import pickle
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from stageward.spec.checks import Check
from stageward_worker.private_torch import data_of, version_of
from stageward_worker.rank.comm.messages import Buffer, Message, put_together
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.pipeline.checksums import StepChecksums, Work
from stageward_worker.rank.pipeline.commit import Sums, as_numbers
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.pipeline.model.model import evaluation_mode
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.pipeline.stages.stage import Stage
from stageward_worker.rank.profiling.layer_probe import copied, packed
from stageward_worker.rank.speed.in_place_gradients.modules import adding_gradients_in_place
from stageward_worker.rank.speed.model import FastStage
from stageward_worker.rank.state.data_uses import DataUses
from stageward_worker.rank.state.objects import Change, Saved, SavedHooks, save_layer, save_outside_state
from stageward_worker.rank.state.training_state import has_extra_state
from stageward_worker.tensors.fingerprints import Fingerprint, differ, distance, fingerprint, fingerprints

NO_GRADIENT = [0.0, 0.0, 0.0]
"""The fingerprint of a gradient that is missing or zero."""
_MOST_NAMED = 4


@dataclass
class TrialResult:
    """The outputs, gradients and changes of state from one trial run of a layer."""

    outputs: dict[int, list[Fingerprint]] = field(default_factory=dict)
    messages: dict[int, Buffer] = field(default_factory=dict)
    """The outputs themselves, which are the next layer's inputs. Both go by micro-batch."""
    gradients: dict[str, Fingerprint] = field(default_factory=dict)
    """Those of the parameters by name, and those of the inputs."""
    sparse: dict[str, int] = field(default_factory=dict)
    """For each parameter with a sparse gradient, how many of its dimensions are sparse."""
    sums: Sums = field(default_factory=dict)
    """The total and the count of the loss, and of each metric, if this is the last layer."""
    is_random_in_backward: bool = False
    checksums: StepChecksums | None = None
    """Thorough ones of the outputs and the gradients, if they were asked for."""
    layer_changes: list[Change] = field(default_factory=list)
    outside_changes: list[Change] = field(default_factory=list)
    """A change to an object that both the layer and the outside state refer to is in both lists."""
    weights: dict[str, Fingerprint] = field(default_factory=dict)
    """The parameters that may have been changed."""

    def state(self) -> list[Fingerprint]:
        """Return fingerprints of the new values of all that has changed."""
        values = [change.new for change in (*self.layer_changes, *self.outside_changes)]
        return fingerprints([values, self.weights])

    def changed_state_name(self) -> str | None:
        """Name the first few things that have changed, if anything has."""
        names = [*self.weights, *map(str, self.layer_changes), *map(str, self.outside_changes)]
        distinct = list(dict.fromkeys(names))
        return " or ".join(distinct[:_MOST_NAMED]) or None

    def gradient_norms(self) -> list[float]:
        return [norm for norm, *_ in self.gradients.values()]


class Variation(NamedTuple):
    """Makes another micro-batch out of the usual one."""

    transform: Callable[[Any], Any] = lambda values: values
    """A function to apply to the layer's inputs, and to the target."""
    changes: Sequence[Change] = ()
    """Changes to make after those of `microbatch`."""


class LayerTrial:
    """One layer as a stage of its own, with its inputs for micro-batches 0 and 1."""

    saved_layer: Saved
    saved_outside: Saved
    """These two have the state that each run starts from."""

    def __init__(
        self,
        index: int,
        layer: nn.Module,
        sources: Sequence[Buffer | None],
        context: RankContext,
        batch: Batch,
        ignored: Iterable[Change],
    ) -> None:
        """`sources` are its inputs. Changes to the same places as the `ignored` ones are not the layer's doing."""
        self.index = index
        self.layer = layer
        self.context = context
        self._sources = sources
        self._batch = batch
        self._ignored_places = {change.place for change in ignored}
        self.parameters = dict(layer.named_parameters(str(index), remove_duplicate=False))
        self._initial_weights = {id(parameter): data_of(parameter).clone() for parameter in layer.parameters()}
        self._data_uses = DataUses()
        self.written: set[str] = set()
        """The parameters that are known to have been written to, and not only to have had their `.data` used."""
        self._written_ids: set[int] = set()
        has_16_bit_weights = any(parameter.itemsize == 2 for parameter in layer.parameters())
        self.tolerance = tolerance_for(context.device.type, "bf16" if has_16_bit_weights else context.job.precision)
        self.start_from(())

    def start_from(self, changes: Iterable[Change]) -> None:
        """Make these changes part of the state that each run starts from."""
        for change in changes:
            change.redo()
        source = self.context.workload.source
        self.saved_layer = save_layer(self.index, self.layer, skip=[source, *self.parameters.values()])
        self.saved_outside = save_outside_state(source, skip=self.parameters.values())
        with_extra_state = filter(has_extra_state, self.layer.modules())
        self._extra_states = [(module, copy.deepcopy(module.get_extra_state())) for module in with_extra_state]

    def run(
        self,
        ops: str,
        *,
        given: Iterable[Change] = (),
        scale: float = 1.0,
        split: bool = False,
        recompute: bool = False,
        watch: AbstractContextManager[object] | None = None,
        compare_all_weights: bool = False,
        with_checksums: bool = False,
        in_place_gradients: bool = False,
        chunk_tokens: int | None = None,
        variation: Variation | None = None,
        calls: Iterable[Callable[[], object]] = (),
    ) -> TrialResult:
        """Run ops such as "F0 F1 B0 B1". "E" switches to evaluation and back, and "C" makes the next of the `calls`.

        The `given` changes are made first. The outputs' gradients are random, times `scale`. With
        `compare_all_weights`, each parameter is compared with its copy, and not only those with signs of a change.
        """
        stage = self._make_stage(recompute=recompute, chunk_tokens=chunk_tokens)
        batch = replace(self._batch, watch=watch or nullcontext(), loss_scale=scale)
        sources = self._sources
        if variation:
            batch = replace(batch, read=partial(self._read_varied, variation))
            sources = [self._varied(source, variation) if source else None for source in sources]
        calls = iter(calls)
        versions = {name: version_of(parameter) for name, parameter in self.parameters.items()}
        self._data_uses.clear()
        hooks = SavedHooks(self.layer)
        result = TrialResult()
        if with_checksums:
            result.checksums = StepChecksums(is_thorough=True)
            batch = replace(batch, after_layer=result.checksums.follow)
        try:
            for change in given:
                change.redo()
            speed_up = adding_gradients_in_place(self.layer) if in_place_gradients else nullcontext()
            with speed_up, self._data_uses.watching():
                for op in ops.split():
                    if op.startswith("F"):
                        microbatch = int(op[1])
                        self._forward(stage, batch, microbatch, sources[microbatch], result)
                    elif op.startswith("B"):
                        self._backward(stage, int(op[1]), scale, result, split=split)
                    elif op == "C":
                        next(calls)()
                    else:
                        with evaluation_mode([self.layer]):
                            pass
            self._record_parameters(result, versions, compare_all_weights=compare_all_weights)
            result.layer_changes = self._changes_since(self.saved_layer)
            result.outside_changes = self._changes_since(self.saved_outside)
        finally:
            hooks.put_back()
            self._put_back(versions)
        return result

    def values_in_reach(self) -> list[Change]:
        """Return the attributes of the layer and of the outside state, as the forward of micro-batch 0 finds them."""
        assert self._batch.read
        self._batch.read(0)
        values = [*self.saved_layer.values(), *self.saved_outside.values()]
        self.saved_outside.put_back(compare=True)
        return values

    def is_unrepeatable(self, given: Sequence[Change] = ()) -> bool:
        """Whether two equal runs differ, so that comparing others tells nothing. Only a waiver admits such a layer."""
        if Check.STATE not in self.context.job.waive:
            return False
        return self.outputs_differ(self.run("F0", given=given), self.run("F0", given=given))

    def outputs_differ(self, one: TrialResult, other: TrialResult) -> bool:
        """Whether the outputs differ for any micro-batch that both runs have had."""
        common = one.outputs.keys() & other.outputs.keys()
        return any(differ(one.outputs[microbatch], other.outputs[microbatch], self.tolerance) for microbatch in common)

    def differing_gradient(self, one: TrialResult, other: TrialResult, scale: float = 1.0) -> str | None:
        """Name a gradient of `other` that is not `scale` times that of `one`."""
        # Some gradients are zero but for rounding, so each is judged against the largest too.
        floor = 1e-2 * scale * max(one.gradient_norms(), default=0)
        for name in reversed(one.gradients | other.gradients):
            expected = [scale * value for value in one.gradients.get(name, NO_GRADIENT)]
            actual = other.gradients.get(name, NO_GRADIENT)
            if not distance(expected, actual, floor) <= 10 * self.tolerance:  # A NaN differs too.
                return name
        return None

    def _make_stage(self, *, recompute: bool, chunk_tokens: int | None) -> Stage:
        job = self.context.job.model_copy(update={"recompute": recompute})
        findings = Findings(loss_chunk_tokens=chunk_tokens or self.context.findings.loss_chunk_tokens)
        return FastStage({self.index: self.layer}, replace(self.context, job=job, findings=findings))

    def _read_varied(self, variation: Variation, microbatch: int) -> tuple[Any, Any]:
        assert self._batch.read
        inputs, target = self._batch.read(microbatch)
        for change in variation.changes:
            change.redo()
        return variation.transform(inputs), variation.transform(target)

    def _varied(self, source: Buffer, variation: Variation) -> Buffer:
        slots = zip(source.views, source.layout.slots, strict=True)
        tensors = (view.detach().requires_grad_(slot.requires_grad) for view, slot in slots)
        values = variation.transform(put_together(source.layout.structure, tensors))
        return packed(Message.of(values, self.context.device), self.context.device)

    def _forward(self, stage: Stage, batch: Batch, microbatch: int, source: Buffer | None, result: TrialResult) -> None:
        assert batch.read
        batch.read(microbatch)  # Whatever the workload's `microbatch` leaves in outside state is there for every layer.
        stage.loss_sum = 0
        stage.loss_terms = 0
        message = stage.forward(batch, microbatch, copied(source) if source else None)
        if message:
            result.messages[microbatch] = packed(message, self.context.device)
            result.outputs[microbatch] = fingerprints([repr(message.layout.structure), message.tensors])
        else:
            result.outputs[microbatch] = fingerprints([stage.loss_sum, torch.as_tensor(stage.loss_terms)])
            result.sums = as_numbers({"loss": (stage.loss_sum, stage.loss_terms), **stage.metrics})

    def _backward(self, stage: Stage, microbatch: int, scale: float, result: TrialResult, *, split: bool) -> None:
        context = self.context
        context.seeds.all_for("probe", microbatch)
        outputs = stage.awaiting_gradients(microbatch)
        if stage.has_loss:  # The batch's `loss_scale` is applied to it.
            gradients = tuple(torch.ones_like(output) for output in outputs)
        else:
            gradients = tuple(torch.randn_like(output) * scale for output in outputs)
        generators_before = generator_states(context)
        message = stage.backward(microbatch, packed(Message.of(gradients, context.device), context.device), split=split)
        if split:
            stage.backward_weights(microbatch)
        result.is_random_in_backward |= generator_states(context) != generators_before
        suffix = " in the second micro-batch" if microbatch else ""
        for position, gradient in enumerate(message.tensors):
            result.gradients[f"its input {position}{suffix}"] = fingerprint(gradient)
            if result.checksums:
                result.checksums.note_gradients(Work.GRADIENT, {f"{self.index}.its input {position}": gradient})

    def _record_parameters(self, result: TrialResult, versions: dict[str, int], *, compare_all_weights: bool) -> None:
        """Note the parameters' gradients, and which of the parameters have changed since they had these versions."""
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                result.gradients[name] = fingerprint(parameter.grad)
                if result.checksums:
                    result.checksums.note_gradients(Work.GRADIENT, {name: parameter.grad})
                if parameter.grad.is_sparse:
                    result.sparse[name] = parameter.grad.sparse_dim()
            is_suspect = self._may_change_unversioned(parameter)
            is_written = version_of(parameter) != versions[name]
            if not is_written and (compare_all_weights or is_suspect):
                is_written = not torch.equal(parameter, self._initial_weights[id(parameter)])
            if is_written:
                self.written.add(name)
                self._written_ids.add(id(parameter))
            if is_suspect or name in self.written:
                result.weights[name] = fingerprint(parameter)

    def _may_change_unversioned(self, parameter: nn.Parameter) -> bool:
        """Whether this run has used the parameter's `.data`, or an earlier one has written to it."""
        return parameter in self._data_uses or id(parameter) in self._written_ids

    def _changes_since(self, saved: Saved) -> list[Change]:
        return [change.frozen() for change in saved.changes() if change.place not in self._ignored_places]

    def _put_back(self, versions: dict[str, int]) -> None:
        for change in [*self.saved_layer.changes(), *self.saved_outside.changes()]:
            change.undo()
        for module, state in self._extra_states:
            module.set_extra_state(copy.deepcopy(state))
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if version_of(parameter) != versions[name] or self._may_change_unversioned(parameter):
                data_of(parameter).copy_(self._initial_weights[id(parameter)])


def generator_states(context: RankContext) -> Hashable:
    """Return a value that changes whenever a global random generator is drawn from."""
    torch_states = tuple(generator.get_state().numpy().tobytes() for generator in context.seeds.generators)
    return torch_states, random.getstate(), pickle.dumps(numpy.random.get_state())


def layer_name(context: RankContext, index: int) -> str:
    """Name a layer in a message. The loss runs with the last layer, so no check can tell the two apart."""
    name = context.workload.describe_layer(index)
    return f"{name} or the loss" if index == context.workload.num_layers - 1 else name
