"""Plays forwards and backwards on one layer, through the code that training uses, and puts all its state back."""

import copy
import pickle
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from stageward.spec.checks import Check
from stageward_worker.private_torch import data_of, version_of
from stageward_worker.rank.comm.messages import Buffer, Message, put_together
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.pipeline.batch import Batch
from stageward_worker.rank.pipeline.commit import Sums, as_numbers
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.findings import Findings
from stageward_worker.rank.pipeline.model import evaluation_mode
from stageward_worker.rank.pipeline.stage import Stage
from stageward_worker.rank.profiling.layer_probe import copied, packed
from stageward_worker.rank.speed.in_place_gradients.modules import adding_gradients_in_place
from stageward_worker.rank.speed.model import FastStage
from stageward_worker.rank.state.attributes import STATEFUL_BYTES, save_surroundings
from stageward_worker.rank.state.data_uses import DataUses
from stageward_worker.rank.state.objects import Change
from stageward_worker.rank.state.trackers import Tracker
from stageward_worker.rank.state.training_state import has_extra_state
from stageward_worker.tensors.fingerprints import Fingerprint, differ, distance, fingerprint, fingerprints

_ABSENT_GRADIENT = [0.0, 0.0, 0.0]
_MOST_NAMED = 4


@dataclass
class Play:
    """What one play gave."""

    outputs: dict[int, list[Fingerprint]] = field(default_factory=dict)
    messages: dict[int, Buffer] = field(default_factory=dict)
    """The outputs themselves, which are the next layer's sources. Both go by micro-batch."""
    gradients: dict[str, Fingerprint] = field(default_factory=dict)
    """Those of the parameters by name, and those of the inputs."""
    sparse: dict[str, int] = field(default_factory=dict)
    sums: Sums = field(default_factory=dict)
    """The total and the count of the loss, and of each metric, if this is the last layer."""
    draws_in_backward: bool = False
    own: list[Change] = field(default_factory=list)
    around: list[Change] = field(default_factory=list)
    """The changes within reach of the layer, and within reach of the surroundings. One may be in both lists."""
    weights: dict[str, Fingerprint] = field(default_factory=dict)
    """The parameters that may have been changed."""

    def state(self) -> list[Fingerprint]:
        return fingerprints([[change.new for change in (*self.own, *self.around)], self.weights])

    def carrier(self) -> str | None:
        """Name the first few things that have changed."""
        names = dict.fromkeys(chain(self.weights, map(str, self.own), map(str, self.around)))
        return " or ".join(list(names)[:_MOST_NAMED]) or None


class Variation(NamedTuple):
    """Makes another micro-batch of the usual one."""

    of_values: Callable[[Any], Any] = lambda values: values
    """Is applied to the layer's inputs, and to the target."""
    changes: Sequence[Change] = ()
    """Are made after those of `microbatch`."""


class LayerTrial:
    """One layer as a stage of its own, with its inputs for micro-batches 0 and 1."""

    def __init__(
        self,
        index: int,
        layer: nn.Module,
        sources: Sequence[Buffer | None],
        context: RankContext,
        batch: Batch,
        ignored: Iterable[Change],
    ) -> None:
        """Changes to the same places as the `ignored` ones are not the layer's doing."""
        self.index, self.layer, self.context = index, layer, context
        self._sources, self._batch, self._ignored = sources, batch, {change.place for change in ignored}
        self.parameters = dict(layer.named_parameters(str(index), remove_duplicate=False))
        self._weights = {id(parameter): data_of(parameter).clone() for parameter in layer.parameters()}
        self._changing: set[int] = set()
        self._data_uses = DataUses()
        self.written: set[str] = set()
        """The parameters that are known to have been written to, and not only to have had their `.data` used."""
        is_coarse = any(parameter.itemsize == 2 for parameter in layer.parameters())
        self.tolerance = tolerance_for(context.device.type, "bf16" if is_coarse else context.job.precision)
        self.start_from(())

    def start_from(self, changes: Iterable[Change]) -> None:
        """Make these changes part of the state that each play starts from."""
        for change in changes:
            change.redo()
        source, leave = self.context.workload.source, set(self._weights)
        self.own = Tracker({str(self.index): self.layer}, self.context.device, leave | {id(source)}, STATEFUL_BYTES)
        self.around = save_surroundings(source, leave)
        self._extra = [(m, copy.deepcopy(m.get_extra_state())) for m in self.layer.modules() if has_extra_state(m)]

    def play(
        self,
        ops: str,
        *,
        given: Iterable[Change] = (),
        scale: float = 1.0,
        split: bool = False,
        recompute: bool = False,
        watch: AbstractContextManager[object] | None = None,
        thorough: bool = False,
        in_place_gradients: bool = False,
        chunk_tokens: int | None = None,
        variation: Variation | None = None,
        calls: Iterable[Callable[[], object]] = (),
    ) -> Play:
        """Run ops such as "F0 F1 B0 B1". "E" switches to evaluation and back, and "C" makes the next of the `calls`.

        The `given` changes are made first. The outputs' gradients are random, times `scale`. A `thorough` play compares
        every parameter with its copy, where others go by the signs of a change.
        """
        job = self.context.job.model_copy(update={"recompute": recompute})
        findings = Findings(loss_chunk_tokens=chunk_tokens or self.context.findings.loss_chunk_tokens)
        stage = FastStage({self.index: self.layer}, replace(self.context, job=job, findings=findings))
        batch, outcome = replace(self._batch, watch=watch or nullcontext(), loss_scale=scale), Play()
        sources = self._sources
        if variation:
            batch = replace(batch, read=partial(self._read_varied, variation))
            sources = [source and self._varied(source, variation) for source in sources]
        calls = iter(calls)
        versions = {name: version_of(parameter) for name, parameter in self.parameters.items()}
        self._data_uses.clear()
        try:
            for change in given:
                change.redo()
            with (
                adding_gradients_in_place(self.layer) if in_place_gradients else nullcontext(),
                self._data_uses.watching(),
            ):
                for op in ops.split():
                    if op[0] == "F":
                        self._forward(stage, batch, int(op[1]), sources[int(op[1])], outcome)
                    elif op[0] == "B":
                        self._backward(stage, int(op[1]), scale, outcome, split=split)
                    elif op == "C":
                        next(calls)()
                    else:
                        with evaluation_mode([self.layer]):
                            pass
            self._observe(outcome, versions, thorough=thorough)
        finally:
            self._put_back(versions)
        return outcome

    def values_in_reach(self) -> list[Change]:
        """Return the attributes of the layer and of the surroundings, as the forward of micro-batch 0 finds them."""
        assert self._batch.read
        self._batch.read(0)
        values = [*self.own.birth.values(), *self.around.values()]
        for change in list(self.around.changes()):
            change.undo()
        return values

    def is_erratic(self, given: Sequence[Change] = ()) -> bool:
        """Whether two equal plays differ, so that comparing others tells nothing. Only a waiver admits such a layer."""
        is_admitted = Check.STATE in self.context.job.waive
        return is_admitted and self.outputs_differ(self.play("F0", given=given), self.play("F0", given=given))

    def outputs_differ(self, one: Play, other: Play) -> bool:
        both = one.outputs.keys() & other.outputs.keys()
        return any(differ(one.outputs[number], other.outputs[number], self.tolerance) for number in both)

    def differing_gradient(self, one: Play, other: Play, scale: float = 1.0) -> str | None:
        """Name a gradient of `other` that is not `scale` times that of `one`."""
        # Some gradients are zero but for rounding, so each is judged against the largest too.
        floor = 1e-2 * scale * max((norm for norm, *_ in one.gradients.values()), default=0)
        for name in reversed(one.gradients | other.gradients):
            expected = [scale * value for value in one.gradients.get(name, _ABSENT_GRADIENT)]
            if not distance(expected, other.gradients.get(name, _ABSENT_GRADIENT), floor) <= 10 * self.tolerance:
                return name
        return None

    def _read_varied(self, variation: Variation, number: int) -> tuple[Any, Any]:
        assert self._batch.read
        inputs, target = self._batch.read(number)
        for change in variation.changes:
            change.redo()
        return variation.of_values(inputs), variation.of_values(target)

    def _varied(self, source: Buffer, variation: Variation) -> Buffer:
        slots = zip(source.views, source.layout.slots, strict=True)
        tensors = (view.detach().requires_grad_(slot.requires_grad) for view, slot in slots)
        values = variation.of_values(put_together(source.layout.structure, tensors))
        return packed(Message.of(values, self.context.device), self.context.device)

    def _forward(self, stage: Stage, batch: Batch, number: int, source: Buffer | None, outcome: Play) -> None:
        assert batch.read
        batch.read(number)  # Whatever `microbatch` leaves in the surroundings is there for every layer.
        stage.loss_sum = stage.loss_terms = 0
        if message := stage.forward(batch, number, copied(source) if source else None):
            outcome.messages[number] = packed(message, self.context.device)
            outcome.outputs[number] = fingerprints([repr(message.layout.structure), message.tensors])
        else:
            outcome.outputs[number] = fingerprints([stage.loss_sum, torch.as_tensor(stage.loss_terms)])
            outcome.sums = as_numbers({"loss": (stage.loss_sum, stage.loss_terms), **stage.metrics})

    def _backward(self, stage: Stage, number: int, scale: float, outcome: Play, *, split: bool) -> None:
        context = self.context
        context.seeds.all_for("probe", number)
        outputs = stage.awaiting_gradients(number)
        gradients = tuple(torch.ones_like(o) if stage.has_loss else torch.randn_like(o) * scale for o in outputs)
        before = generator_states(context)
        message = stage.backward(number, packed(Message.of(gradients, context.device), context.device), split=split)
        if split:
            stage.backward_weights(number)
        outcome.draws_in_backward |= generator_states(context) != before
        for position, gradient in enumerate(message.tensors):
            outcome.gradients[f"its input {position}" + " in the second micro-batch" * number] = fingerprint(gradient)

    def _observe(self, outcome: Play, versions: dict[str, int], *, thorough: bool) -> None:
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                outcome.gradients[name] = fingerprint(parameter.grad)
                if parameter.grad.is_sparse:
                    outcome.sparse[name] = parameter.grad.sparse_dim()
            is_suspect = parameter in self._data_uses or id(parameter) in self._changing
            if version_of(parameter) != versions[name] or ((thorough or is_suspect) and self._has_changed(parameter)):
                self.written.add(name)
                self._changing.add(id(parameter))
            if is_suspect or name in self.written:
                outcome.weights[name] = fingerprint(parameter)
        for found, saved in ((outcome.own, self.own.birth), (outcome.around, self.around)):
            found.extend(change.frozen() for change in saved.changes() if change.place not in self._ignored)

    def _has_changed(self, parameter: nn.Parameter) -> bool:
        return not torch.equal(parameter, self._weights[id(parameter)])

    def _put_back(self, versions: dict[str, int]) -> None:
        for change in [*self.own.birth.changes(), *self.around.changes()]:
            change.undo()
        for module, state in self._extra:
            module.set_extra_state(copy.deepcopy(state))
        for name, parameter in self.parameters.items():
            parameter.grad = None
            if (
                version_of(parameter) != versions[name]
                or parameter in self._data_uses
                or id(parameter) in self._changing
            ):
                data_of(parameter).copy_(self._weights[id(parameter)])


def generator_states(context: RankContext) -> Hashable:
    """Return a value that changes whenever a global random generator is drawn from."""
    torchs = tuple(generator.get_state().numpy().tobytes() for generator in context.seeds.generators)
    return torchs, random.getstate(), pickle.dumps(numpy.random.get_state())
