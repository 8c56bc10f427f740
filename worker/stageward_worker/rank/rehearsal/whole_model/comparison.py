"""Holds a model's layers, each as a stage of its own, against the model's own forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from stageward_worker.rank.comm.messages import Buffer
from stageward_worker.rank.monitoring.replays import tolerance_for
from stageward_worker.rank.own_forward.walk import LayerWalk, watched_modules
from stageward_worker.rank.pipeline.stages.stage import Stage, autocast_for
from stageward_worker.rank.profiling.layer_probe import copied, left_as_found, packed
from stageward_worker.rank.rehearsal.whole_model.runs import Case, ModelRuns, in_mode_of
from stageward_worker.rank.rehearsal.whole_model.streaming import StreamedModel
from stageward_worker.tensors.fingerprints import Fingerprint, distance, fingerprint, sum_of


class _Result(NamedTuple):
    """A micro-batch's loss, and by parameter the terms of its gradient."""

    loss: float
    gradients: dict[str, list[Fingerprint]]


def difference(runs: ModelRuns, case: Case) -> str | None:
    """Say what the layers compute differently from the model, if anything."""
    expected = _own_result(runs, case)
    actual = _layers_result(runs, case)
    has_16_bit_weights = any(tensor.itemsize == 2 for tensor in runs.workload.tensors.originals.values())
    tolerance = tolerance_for(runs.context.device.type, "bf16" if has_16_bit_weights else runs.context.job.precision)
    if distance(fingerprint(torch.tensor(expected.loss)), fingerprint(torch.tensor(actual.loss))) > tolerance:
        kind = "loss" if case.batch.training else "loss in evaluation mode"
        return f"its {kind} is {actual.loss:.6g}, where the model's own is {expected.loss:.6g}"
    # Some gradients are zero but for rounding, so each is judged against the largest too.
    floor = 1e-2 * max((norm for terms in expected.gradients.values() for norm, *_ in terms), default=0)
    for name in reversed(runs.workload.tensors.originals):
        norm, *projections = sum_of(expected.gradients.get(name, []))
        other_norm, *others = sum_of(actual.gradients.get(name, []))
        larger = max(norm, other_norm)
        if distance([larger, *projections], [larger, *others], floor) > 10 * tolerance:
            return f"the gradient of {name} is not the model's own"
    return None


def _own_result(runs: ModelRuns, case: Case) -> _Result:
    """Nothing is taped or stopped here. The walk only seeds the generators as the layers do."""
    workload = runs.workload
    seeds = runs.context.seeds
    streamed = StreamedModel(workload.model, workload.tensors)
    with runs.undoing(), streamed.in_place(), in_mode_of(case, workload.model):
        inputs, target = runs.data(case)
        seed = partial(seeds.all_for, "forward", case.batch.step, case.microbatch)
        with autocast_for(runs.context):
            output = LayerWalk(workload.chain, watched_modules(workload.chain), seed).run(inputs)
            seeds.all_for("loss", case.batch.step, case.microbatch)
            loss, *_ = workload.loss(output, target)
        if loss.requires_grad:
            loss.backward()
    return _Result(loss.item(), streamed.gradients)


def _layers_result(runs: ModelRuns, case: Case) -> _Result:
    """Only one layer is held at a time, so each runs its forward a second time for its backward."""
    device = runs.context.device
    indices = range(runs.workload.num_layers)
    sources: list[Buffer | None] = [None]
    loss = 0.0
    for index in indices:
        with _stage(runs, case, index) as (stage, _):
            source = sources[index]
            message = stage.forward(case.batch, case.microbatch, copied(source) if source else None)
            sources.append(packed(message, device) if message else None)
            loss = float(stage.loss_sum)
    gradients: dict[str, list[Fingerprint]] = {}
    if not case.batch.training:
        return _Result(loss, gradients)

    output_gradients = None
    for index in reversed(indices):
        with _stage(runs, case, index) as (stage, layer):
            stage.forward(case.batch, case.microbatch, sources[index])
            output_gradients = packed(stage.backward(case.microbatch, output_gradients, split=False), device)
            for name, parameter in layer.named_parameters():
                if parameter.grad is not None:
                    gradients.setdefault(runs.workload.tensors.first_name[name], []).append(fingerprint(parameter.grad))
        sources.pop()
    return _Result(loss, gradients)


@contextmanager
def _stage(runs: ModelRuns, case: Case, index: int) -> Iterator[tuple[Stage, nn.Module]]:
    """Yield a layer as a stage that finds nothing of what other layers have left, as on a rank of its own."""
    layer = runs.workload.layer(index).to(runs.context.device)
    weights = {name for name, _ in layer.named_parameters(str(index))}
    with left_as_found(layer, weights, index), runs.undoing(), in_mode_of(case, layer):
        yield Stage({index: layer}, runs.context), layer
