"""Groups what a model's forward uses into layers, in the order in which it does."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stageward_worker.rank.rehearsal.whole_model.blocks import CONTAINERS, Blocks, lineage
from stageward_worker.rank.rehearsal.whole_model.recording import ModuleCall, Recording
from stageward_worker.workloads.whole.outline import layer_for, parent_of

_MOST_REPEATS = 4
"""A module that is called more often, as in a loop over time, begins a layer only with its first call."""


class Step(NamedTuple):
    """A moment at which a forward uses a module or a tensor, or at which a module returns."""

    moment: int
    name: str
    sources: int = 0
    checkpoint: int = 0
    may_begin_layer: bool = False
    moves_on: bool = False
    """Whether a forward would go on to a later layer for it. Otherwise the current one has to hold it."""
    is_return: bool = False


@dataclass
class DraftLayer:
    """The modules and tensors of one layer."""

    names: list[str] = field(default_factory=list)
    ends_after: str | None = None
    modules: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)
    """These two have all that lies within the `names`."""


class LayerMoments(NamedTuple):
    """The moments of one recording at which each layer begins."""

    beginnings: list[int]

    def layer_at(self, moment: int) -> int:
        return bisect_right(self.beginnings, moment) - 1


class Draft:
    """The layers while they are being worked out. The first recording decides where they begin."""

    def __init__(self, blocks: Blocks, recordings: Sequence[Recording]) -> None:
        self._blocks = blocks
        self._recordings = recordings
        self._steps = [sorted(self._steps_of(recording)) for recording in recordings]
        self.layers = [DraftLayer()]
        self._begin_layers()
        self._add_skipped_blocks()

    def used_names(self) -> set[str]:
        """Return the modules and the tensors for which a forward goes on to a later layer."""
        return {step.name for steps in self._steps for step in steps if step.moves_on}

    def holders(self, name: str) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if name in layer.modules or name in layer.tensors]

    def add(self, layer: DraftLayer, name: str) -> None:
        if name in layer.modules or name in layer.tensors:
            return
        layer.names.append(name)
        module = self._blocks.modules.get(name)
        if module is None:
            layer.tensors.add(name)
        else:
            layer.modules |= {inner for inner, _ in module.named_modules(prefix=name)}
            layer.tensors |= self._blocks.tensors_in[name]

    def merge(self, first: int, last: int) -> None:
        merged = DraftLayer(ends_after=self.layers[last].ends_after)
        for layer in self.layers[first : last + 1]:
            for name in layer.names:
                self.add(merged, name)
        self.layers[first : last + 1] = [merged]

    def timelines(self) -> list[LayerMoments]:
        """Follow each recording through the layers as a stage would, and give each layer what it turns out to lack."""
        while True:
            names_before = sum(len(layer.names) for layer in self.layers)
            timelines = list(map(self._follow, self._recordings, self._steps))
            if names_before == sum(len(layer.names) for layer in self.layers):
                return timelines

    def place_unused(self, name: str, timelines: Sequence[LayerMoments]) -> None:
        """Give a layer to what no recording has used, where a branch that was not taken would most likely use it."""
        parent = parent_of(name)
        layers: set[int] = set()
        if not isinstance(self._blocks.modules[parent], CONTAINERS):
            for recording, timeline in zip(self._recordings, timelines, strict=True):
                reads = [read for read in recording.reads if read.moment < recording.forward_ended]
                layers |= {timeline.layer_at(read.moment) for read in reads if read.call.name == parent}
        for index in layers or {self._layer_of_neighbour(name)}:
            self.add(self.layers[index], name)

    def _layer_of_neighbour(self, name: str) -> int:
        """Return the layer of the nearest module that the model declares before it, or else of the nearest after."""
        order = list(self._blocks.modules)
        position = order.index(name if name in self._blocks.modules else parent_of(name))
        near = [*reversed(order[:position]), *order[position:]]
        for within in [*lineage(parent_of(name)), ""]:
            for other in near:
                if other.startswith(within) and self._blocks.tensors_in[other] and self.holders(other):
                    return self.holders(other)[0]
        return 0

    def _steps_of(self, recording: Recording) -> Iterator[Step]:
        blocks = self._blocks
        for call in recording.calls:
            if not (call.caller and blocks.is_outer(call.caller)) or blocks.is_divided(call):
                continue
            is_in_forward = call.began < recording.forward_ended
            moves_on = is_in_forward and bool(blocks.tensors_in[call.name])
            may_begin = moves_on and blocks.is_divided(call.caller)
            yield Step(call.began, call.name, call.sources, call.checkpoint, may_begin, moves_on)
            yield Step(call.ended, call.name, is_return=True)
        for use in recording.tensor_uses:
            is_computed = use.sources is not None and use.moment < recording.forward_ended
            moves_on = is_computed and blocks.is_outer(use.call)
            may_begin = moves_on and blocks.is_divided(use.call)
            yield Step(use.moment, use.name, use.sources or 0, may_begin_layer=may_begin, moves_on=moves_on)

    def _begin_layers(self) -> None:
        counts = [_counts_of(recording.calls) for recording in self._recordings]
        seen = set()
        previous = Step(0, "")
        for step in self._steps[0]:
            if step.is_return or step.moment >= self._recordings[0].forward_ended:
                continue
            calls = {count.get(step.name, 0) for count in counts}
            is_regular = step.name not in seen or (len(calls) == 1 and 0 < max(calls) <= _MOST_REPEATS)
            is_in_same_checkpoint = step.checkpoint and step.checkpoint == previous.checkpoint
            if step.may_begin_layer and is_regular and not is_in_same_checkpoint and self._begins_layer(step):
                if step.checkpoint:  # That has saved the generators' states, so they have to be seeded before it.
                    self.layers[-1].ends_after = previous.name
                self.layers.append(DraftLayer())
            self.add(self.layers[-1], step.name)
            seen.add(step.name)
            if step.may_begin_layer and step.name in self._blocks.modules:
                previous = step

    def _begins_layer(self, step: Step) -> bool:
        """A block is a layer. Smaller things are together, until a matrix is applied to the result of another."""
        blocks = self._blocks
        layer = self.layers[-1]
        if step.name in layer.modules or step.name in layer.tensors or not blocks.parameters_in(step.name):
            return False
        if not any(step.sources & blocks.bits_of(name) for name in layer.names):
            return False
        if any(map(blocks.is_composite, layer.names)):
            return True
        is_heavy = blocks.is_composite(step.name) or blocks.has_matrix(step.name)
        return is_heavy and any(map(blocks.has_matrix, layer.names))

    def _add_skipped_blocks(self) -> None:
        """Give a layer of its own to a block that the first recording has passed over, as under layer drop."""
        blocks = self._blocks
        called = {name for call in self._recordings[0].calls for name in lineage(call.name)}
        for stack in sorted(blocks.stacks):
            members = blocks.children(stack)
            placed = [self.holders(member) for member in members if member in called]
            if not placed or not all(placed):  # It is passed over as a whole, or is divided further.
                continue
            position = placed[0][0]
            for member in members:
                if member in called:
                    position = self.holders(member)[0] + 1
                elif blocks.is_composite(member) and not self.holders(member):
                    self.layers.insert(position, DraftLayer())
                    self.add(self.layers[position], member)
                    position += 1

    def _follow(self, recording: Recording, steps: Sequence[Step]) -> LayerMoments:
        beginnings = [-1]
        last = len(self.layers) - 1
        for step in steps:
            current = len(beginnings) - 1
            if step.moment >= recording.forward_ended:
                beginnings += [recording.forward_ended] * (last - current)
            elif step.is_return and self.layers[current].ends_after == step.name:
                beginnings.append(step.moment)
            elif step.moves_on:
                later = layer_for(self.holders(step.name), current) or current
                beginnings += [step.moment] * (later - current)
            if not step.is_return:
                self.add(self.layers[len(beginnings) - 1], step.name)
        return LayerMoments(beginnings + [recording.forward_ended] * (last + 1 - len(beginnings)))


def _counts_of(calls: Sequence[ModuleCall]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for call in calls:
        counts[call.name] = counts.get(call.name, 0) + 1
    return counts
