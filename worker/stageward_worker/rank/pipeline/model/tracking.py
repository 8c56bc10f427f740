"""Puts together a rank's `TrainingState`, from its model and what the rehearsal has seen that model change."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from stageward.spec.checks import Check
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.state.objects import (
    AddedHooks,
    LateState,
    OptimizerState,
    Reach,
    Saved,
    SchedulerState,
    Tracker,
    UntrackedState,
    possible_readers,
    save_model,
    track_layer,
)
from stageward_worker.rank.state.schedule import RateSchedule
from stageward_worker.rank.state.training_state import TrainingState
from stageward_worker.workloads.contract import CheckedWorkload
from stageward_worker.workloads.whole.workload import WholeModelWorkload


def track_state(
    context: RankContext,
    layers: Mapping[int, nn.Module],
    sharding: Sharding,
    optimizer: Any,
    scheduler: Any,
    late: LateState | None,
    common_objects: Saved | None,
) -> TrainingState:
    """Begin to follow the state. A rank with nothing to update has None for its optimizer and its scheduler."""
    workload = context.workload
    trackers = {index: _track_layer(context, index, layer) for index, layer in layers.items()}
    optimizer_state = None
    schedule = None
    if optimizer:
        updated = {name: shard.parameter for name, shard in sharding.shards.items()}
        modules = [module for layer in layers.values() for module in layer.modules()]
        may_lose = partial(context.may_lose, check=Check.OPTIMIZER)
        optimizer_state = OptimizerState(
            optimizer,
            scheduler,
            updated,
            context.device,
            source=workload.source,
            outside=context.findings.outside_of_optimizer,
            may_lose=may_lose,
            skip=modules,
        )
        if scheduler:
            state = None
            if common_objects:
                skip = [*modules, *common_objects.objects()]
                state = SchedulerState(optimizer, scheduler, updated, context.device, skip=skip, may_lose=may_lose)
            schedule = RateSchedule(scheduler, state, optimizer_state, workload)
    else:
        _check_needs_no_optimizer(context, trackers)
    return TrainingState(layers, sharding, trackers, late, optimizer_state, schedule, workload, context.device)


def track_late_state(
    context: RankContext, layers: Mapping[int, nn.Module], tracked: Sequence[object], sharding: Sharding
) -> LateState | None:
    """Begin to look out for changes in all but the `tracked` objects. A built-in workload makes none."""
    workload = context.workload
    if workload.is_built_in:
        return None
    findings = context.findings
    parameters = sharding.parameters.values()
    untracked = UntrackedState(workload.source, tracked, parameters, findings.changed_by_data)
    return LateState(
        workload.source,
        [*tracked, *parameters],
        untracked,
        AddedHooks(layers),
        findings.written,
        context.device,
        may_lose=partial(context.may_lose, check=Check.STATE),
    )


def reach_of_layer(workload: CheckedWorkload, own: Reach) -> Reach:
    """Return what a layer's code can get at. A whole model's forward, which each of its layers runs, has all of it."""
    if isinstance(workload, WholeModelWorkload):
        return save_model(workload.model, [workload.source], copies_tensors=False).reach
    return own


def reach_of_layers(workload: CheckedWorkload, layers: Iterable[nn.Module]) -> Reach:
    return reach_of_layer(workload, save_model(tuple(layers), [workload.source], copies_tensors=False).reach)


def _track_layer(context: RankContext, index: int, layer: nn.Module) -> Tracker:
    findings = context.findings
    return track_layer(
        layer,
        context.workload.source,
        findings.outside.get(index, ()),
        context.device,
        is_stateful=index in findings.stateful,
        may_lose=partial(context.may_lose, check=Check.STATE),
    )


def _check_needs_no_optimizer(context: RankContext, trackers: Mapping[int, Tracker]) -> None:
    """Refuse the job if one of these layers can read something that the optimizer or the scheduler changes."""
    reach_by_layer = {index: reach_of_layer(context.workload, tracker.reach) for index, tracker in trackers.items()}
    for name, index in possible_readers(context.findings.shared_by_optimizer, reach_by_layer, context.workload.source):
        context.job.refuse(
            Check.SIDE_CHANNELS,
            f"workload: the optimizer or its scheduler changes {name}, which layer {index} can "
            f"read, but rank {context.rank} has no parameter to update, and so has neither of them. Work "
            "it out from the step, or give a pipeline.layers_per_stage with a trained layer on each rank.",
        )
