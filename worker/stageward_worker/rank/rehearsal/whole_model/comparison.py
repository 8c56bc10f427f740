"""Holds a model's layers, each as a stage of its own, against the model's own forward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from stageward.spec.checks import Check
from stageward_worker.private_torch import has_accumulation_hooks
from stageward_worker.rank.comm.messages import Buffer
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.own_forward.walk import LayerWalk, watched_modules
from stageward_worker.rank.pipeline.stages.stage import Stage, autocast_for
from stageward_worker.rank.profiling.layer_probe import copied, left_as_found, packed
from stageward_worker.rank.rehearsal.whole_model.carry_over import within_parts
from stageward_worker.rank.rehearsal.whole_model.copies import check_copies
from stageward_worker.rank.rehearsal.whole_model.runs import Case, ModelRuns, in_mode_of
from stageward_worker.rank.rehearsal.whole_model.streaming import StreamedModel
from stageward_worker.rank.state.objects import Change
from stageward_worker.tensors.fingerprints import Fingerprint, distance, fingerprint, sum_of


class _Result(NamedTuple):
    """The losses of some micro-batches in turn, and by parameter the terms of the first one's gradient."""

    losses: list[float]
    gradients: dict[str, list[Fingerprint]]
    changes: list[list[Change]]
    """What the model has left, or what each layer has."""


class _Forwards(NamedTuple):
    """Some micro-batches' way through the layers, with what each layer has got for the first one."""

    losses: list[float]
    changes: list[list[Change]]
    sources: list[Buffer | None]


def difference(runs: ModelRuns, cases: Sequence[Case]) -> str | None:
    """Say what the layers compute differently from the model, if anything. A later case finds what the first leaves."""
    expected = _own_result(runs, cases)
    actual = _layers_result(runs, cases)
    tolerance = _tolerance_of(runs)
    check_copies(runs, expected.changes[0], actual.changes, tolerance)
    for case, own, loss in zip(cases, expected.losses, actual.losses, strict=True):
        if distance(fingerprint(torch.tensor(own)), fingerprint(torch.tensor(loss))) > tolerance:
            occasion = f"for micro-batch {case.microbatch}" if case.batch.training else "in evaluation mode"
            return f"its loss is {loss:.6g} {occasion}, where the model's own is {own:.6g}"
    # Some gradients are zero but for rounding, so each is judged against the largest too.
    floor = 1e-2 * max((norm for terms in expected.gradients.values() for norm, *_ in terms), default=0)
    for name, original in reversed(runs.workload.tensors.originals.items()):
        if has_accumulation_hooks(original):  # They run for leaves only, and the model's own forward has had none.
            continue
        norm, *projections = sum_of(expected.gradients.get(name, []))
        other_norm, *others = sum_of(actual.gradients.get(name, []))
        larger = max(norm, other_norm)
        if distance([larger, *projections], [larger, *others], floor) > 10 * tolerance:
            return f"the gradient of {name} is not the model's own"
    return None


def depends_on_order(runs: ModelRuns, first: Case, second: Case) -> bool:
    """Whether the model's own loss for the second case is another if the first has come before."""
    losses = [_own_result(runs, cases).losses[-1] for cases in ([first, second], [second])]
    after_first, alone = (fingerprint(torch.tensor(loss)) for loss in losses)
    return distance(after_first, alone) > _tolerance_of(runs)


def _tolerance_of(runs: ModelRuns) -> float:
    has_16_bit_weights = any(tensor.itemsize == 2 for tensor in runs.workload.tensors.originals.values())
    return tolerance_for(runs.context.device.type, "bf16" if has_16_bit_weights else runs.context.job.precision)


def _own_result(runs: ModelRuns, cases: Sequence[Case]) -> _Result:
    """Nothing is taped, stopped or undone here. The walk only seeds the generators as the layers do."""
    workload = runs.workload
    seeds = runs.context.seeds
    streamed = StreamedModel(workload.model, workload.tensors)
    losses = []
    with runs.undoing(), streamed.in_place():
        for case in cases:
            inputs, target = runs.data(case)
            seed = partial(seeds.all_for, "forward", case.batch.step, case.microbatch)
            with in_mode_of(case, workload.model):
                with autocast_for(runs.context):
                    output = LayerWalk(workload.chain, watched_modules(workload.chain), seed).run(inputs)
                    seeds.all_for("loss", case.batch.step, case.microbatch)
                    loss, *_ = workload.loss(output, target)
                if case is cases[0] and loss.requires_grad:
                    loss.backward()
            losses.append(loss.item())
    return _Result(losses, streamed.gradients, [runs.state.changes])


def _layers_forwards(runs: ModelRuns, cases: Sequence[Case]) -> _Forwards:
    device = runs.context.device
    newest: list[Buffer | None] = [None] * len(cases)
    changes = []
    sources = []
    losses = []
    for index in range(runs.workload.num_layers):
        sources.append(newest[0])
        with _stage(runs, index) as (stage, layer):
            for number, (case, source) in enumerate(zip(cases, newest, strict=True)):
                stage.reset()
                runs.data(case)  # What `microbatch` leaves in the workload is there for every layer.
                with in_mode_of(case, layer):
                    message = stage.forward(case.batch, case.microbatch, copied(source) if source else None)
                newest[number] = packed(message, device) if message else None
                if stage.has_loss:
                    losses.append(float(stage.loss_sum))
        _note_what_was_left(runs)
        changes.append(runs.state.changes)
    return _Forwards(losses, changes, sources)


def _layers_result(runs: ModelRuns, cases: Sequence[Case]) -> _Result:
    """Only one layer is held at a time, so each runs its forward once more for its backward."""
    device = runs.context.device
    losses, changes, sources = _layers_forwards(runs, cases)
    gradients: dict[str, list[Fingerprint]] = {}
    case = cases[0]
    if not case.batch.training:
        return _Result(losses, gradients, changes)

    output_gradients = None
    for index in reversed(range(runs.workload.num_layers)):
        with _stage(runs, index) as (stage, layer), in_mode_of(case, layer):
            runs.data(case)
            stage.forward(case.batch, case.microbatch, sources.pop())
            output_gradients = packed(stage.backward(case.microbatch, output_gradients, split=False), device)
            for name, parameter in layer.named_parameters():
                if parameter.grad is not None:
                    gradients.setdefault(runs.workload.tensors.first_name[name], []).append(fingerprint(parameter.grad))
    return _Result(losses, gradients, changes)


def _note_what_was_left(runs: ModelRuns) -> None:
    """A later layer may set it to the value that its own copy has, which only a watch on it can see."""
    outline = runs.workload.chain.outline
    if outline.harmless_uses is None:
        outline.left_by_layers = sorted({*outline.left_by_layers, *within_parts(outline, runs.state.changes)})


@contextmanager
def _stage(runs: ModelRuns, index: int) -> Iterator[tuple[Stage, nn.Module]]:
    """Yield a layer as a stage that finds nothing of what other layers have left, as on a rank of its own."""
    layer = runs.workload.layer(index).to(runs.context.device)
    weights = {name for name, _ in layer.named_parameters(str(index))}
    with left_as_found(layer, weights, index), runs.undoing():
        tied = {name: p for name, p in layer.named_parameters(str(index)) if name in runs.workload.tied}
        before = {name: fingerprint(parameter) for name, parameter in tied.items()}
        yield Stage({index: layer}, runs.context), layer
        for name, parameter in tied.items():
            if fingerprint(parameter) != before[name]:
                raise Check.MODEL.refusal(
                    f"workload: the forward changes {name.partition('.')[2]} in {runs.workload.describe_layer(index)}, "
                    "but another layer uses it too, whose copy would not follow. Make the change after the optimizer's "
                    "step, with register_step_post_hook."
                )
