"""Turns recordings of a model's forward into its `Outline`: the layers, and what has to cross between them."""

from collections.abc import Iterator, Sequence

from stageward.errors import BadInput
from stageward.plans.costs import MAX_LAYERS
from stageward.wording import first_few
from stageward_worker.rank.own_forward.calls import site
from stageward_worker.rank.own_forward.stage_walk import in_a_function
from stageward_worker.rank.rehearsal.whole_model.blocks import Blocks
from stageward_worker.rank.rehearsal.whole_model.drafting import Draft, DraftLayer, LayerMoments
from stageward_worker.rank.rehearsal.whole_model.recording import (
    FROM_INPUTS,
    REPLACES_VALUES,
    TAKES_ADDRESS,
    Producer,
    Recording,
    Value,
)
from stageward_worker.workloads.whole.outline import Outline, OutlinedLayer, is_within

_REFUSED = {
    TAKES_ADDRESS: "takes a tensor's address between the model's blocks, as the launch of a kernel does, but later "
    "stages run that code without the tensor. Move it into a module of its own.",
    REPLACES_VALUES: "sets a parameter's data between the model's blocks, which other stages would not "
    "follow. Make the change after the optimizer's step, with register_step_post_hook.",
}


def outline_of(blocks: Blocks, recordings: Sequence[Recording]) -> Outline:
    draft = Draft(blocks, recordings)
    called = {call.name for recording in recordings for call in recording.calls if blocks.is_part(call)}
    opened = {call.name for recording in recordings for call in recording.calls if blocks.is_outer(call)}
    unused_modules = list(blocks.unused_modules(called | opened | draft.used_names()))
    unused_tensors = _place_unused(draft, blocks, unused_modules)
    timelines = _merge_what_cannot_be_cut(draft, blocks, recordings)
    if len(draft.layers) > MAX_LAYERS:
        raise BadInput(f"workload: the model has {len(draft.layers)} layers, and the limit is {MAX_LAYERS}.")

    last_uses: dict[str, int] = {}
    for recording, timeline in zip(recordings, timelines, strict=True):
        _check_can_be_followed(recording, timeline, blocks)
        for value, last_layer in _last_layers(recording, timeline, blocks).items():
            for producer in _outer_producers(value, blocks):
                key = site(timeline.layer_at(producer.moment), producer.place, producer.position)
                last_uses[key] = max(last_uses.get(key, 0), last_layer)

    with_values = [name for name in unused_modules if blocks.tensors_in[name]]
    return Outline(
        layers=[_outlined(layer, blocks) for layer in draft.layers],
        parts=sorted(called | set(unused_modules)),
        holders={name: draft.holders(name) for name in sorted({*draft.used_names(), *with_values, *unused_tensors})},
        last_uses=last_uses,
    )


def _place_unused(draft: Draft, blocks: Blocks, unused_modules: Sequence[str]) -> list[str]:
    """Give a layer to all that none holds yet, since it has to be saved too. Return the tensors among that."""
    timelines = draft.timelines()
    for name in unused_modules:
        has_new_tensors = not all(map(draft.holders, blocks.tensors_in[name]))
        if has_new_tensors and not draft.holders(name):
            draft.place_unused(name, timelines)
    unused_tensors = [name for name in sorted(blocks.tensors_in[""]) if not draft.holders(name)]
    for name in unused_tensors:
        draft.place_unused(name, timelines)
    return unused_tensors


def _merge_what_cannot_be_cut(draft: Draft, blocks: Blocks, recordings: Sequence[Recording]) -> list[LayerMoments]:
    while True:
        timelines = draft.timelines()
        spans = [span for pair in zip(recordings, timelines, strict=True) for span in _spans(draft, blocks, *pair)]
        too_wide = [(first, last) for first, last in spans if first < last]
        if not too_wide:
            return timelines
        draft.merge(*too_wide[0])


def _spans(draft: Draft, blocks: Blocks, recording: Recording, timeline: LayerMoments) -> Iterator[tuple[int, int]]:
    """Yield the first and the last layer that use something of which there must be no second copy."""
    for name in recording.written_buffers:
        holders = draft.holders(name)
        yield holders[0], holders[-1]
    for value in recording.values:
        first, *_ = value.producers
        is_applied_by_outer_code = value.is_custom and blocks.is_outer(first.call)
        if _outer_producers(value, blocks) and (is_applied_by_outer_code or not value.can_cross):
            yield timeline.layer_at(first.moment), timeline.layer_at(value.last_use)


def _last_layers(recording: Recording, timeline: LayerMoments, blocks: Blocks) -> dict[Value, int]:
    """Return the last layer that needs each value, or that might on a branch which the recording has not taken.

    Such a branch may use all that is alive where it begins. And what it depends on, such as a mask that hides nothing
    this time, may then be used anywhere.
    """
    last_layers = {value: timeline.layer_at(value.last_use) for value in recording.values}
    deciding: list[Value] = []
    for read in recording.reads:
        if blocks.is_outer(read.call) and read.moment < recording.forward_ended:
            deciding += read.read
            for value in read.alive:
                last_layers[value] = max(last_layers[value], timeline.layer_at(read.moment))
    while deciding:
        value = deciding.pop()
        if value.sources == FROM_INPUTS and last_layers[value] < MAX_LAYERS:
            last_layers[value] = MAX_LAYERS
            deciding += value.parents
    return last_layers


def _outer_producers(value: Value, blocks: Blocks) -> list[Producer]:
    """Return the calls from which the outer code has got a value."""
    return [
        producer
        for producer in value.producers
        if (blocks.is_part(producer.call) if producer.is_returned_by_module else blocks.is_outer(producer.call))
    ]


def _check_can_be_followed(recording: Recording, timeline: LayerMoments, blocks: Blocks) -> None:
    """Refuse outer code that could not run on placeholders, or be stopped half way."""
    for call in recording.calls:
        if call.reentrant_checkpoint and call.caller and blocks.is_outer(call.caller):
            raise in_a_function(call.reentrant_checkpoint, call.name)
    for function, call, moment, line in recording.deeds:
        if function in _REFUSED and blocks.is_outer(call) and moment < timeline.beginnings[-1]:
            raise BadInput(f"workload: {line} {_REFUSED[function]}")


def _outlined(layer: DraftLayer, blocks: Blocks) -> OutlinedLayer:
    modules = [name for name in layer.names if name in blocks.modules]
    outermost = [name for name in modules if not any(other != name and is_within(name, other) for other in modules)]
    in_modules = {tensor for name in outermost for tensor in blocks.tensors_in[name]}
    tensors = [name for name in layer.names if name not in blocks.modules and name not in in_modules]
    trained = [name for name in layer.names if name in (*outermost, *tensors) and blocks.parameters_in(name)]
    return OutlinedLayer(
        name=first_few(trained or layer.names) or "the model",
        modules=outermost,
        tensors=tensors,
        ends_after=layer.ends_after,
    )
