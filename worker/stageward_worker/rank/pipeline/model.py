"""A rank's part of the model: its stages, their parameters, and the optimizer that updates them."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward.spec.checks import Check
from stageward_proto import control_pb2 as pb
from stageward_worker.private_torch import own_parameters
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.rank.parallel.tensor import Splits, split_layer
from stageward_worker.rank.pipeline import gradients
from stageward_worker.rank.pipeline.casts import WeightCasts
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.non_finite import LayerSums
from stageward_worker.rank.pipeline.speed_ups import speed_up
from stageward_worker.rank.pipeline.stage import Stage
from stageward_worker.rank.state.attributes import STATEFUL_BYTES, STATELESS_BYTES, outside_roots, track_layer
from stageward_worker.rank.state.objects import Attribute
from stageward_worker.rank.state.optimizers import OptimizerState
from stageward_worker.rank.state.replay import Replay
from stageward_worker.rank.state.trackers import Tracker
from stageward_worker.rank.state.training_state import TrainingState
from stageward_worker.rank.state.untracked import UntrackedState
from stageward_worker.workloads.contract import layer_of

# A step with no terms, and a resumed schedule, step the scheduler alone on purpose.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


class Model:
    """Builds a rank's layers and their optimizer, and ends each step: by an update, or by going back to its start."""

    def __init__(self, context: RankContext, layers_per_stage: Sequence[int], stages: Sequence[int]) -> None:
        """`layers_per_stage` is the cut of the whole model, and `stages` are those that this rank holds."""
        self.context = context
        job, workload, findings = context.job, context.workload, context.findings
        bounds = list(pairwise(accumulate(layers_per_stage, initial=0)))
        indices = {stage: range(*bounds[stage]) for stage in stages}
        self._splits = Splits()
        self.layers = self._build_all([index for stage in stages for index in indices[stage]])
        self._modules = [module for layer in self.layers.values() for module in layer.modules()]
        self._casts = WeightCasts(self._modules if job.precision == "bf16" else ())
        self.stages = {
            stage: Stage({index: self.layers[index] for index in indices[stage]}, context, self._casts.begin_forward)
            for stage in stages
        }
        self.sharding = Sharding(job, context.rank, self.layers, indices, workload.tied, self._splits, findings.sparse)

        context.seeds.all_for("optimizer")
        updated = {name: shard.parameter for name, shard in self.sharding.shards.items()}
        self.optimizer = workload.optimizer(updated) if updated else None
        self._scheduler = workload.scheduler(self.optimizer) if self.optimizer else None
        self.state = self._track_state(updated)
        self.replay = Replay(self.state, findings.changed_in_forward, findings.changed_in_evaluation)
        # Summed gradients lie in memory that the next step uses again, and only torch's optimizers are known to copy.
        is_torchs = type(self.optimizer).__module__.startswith("torch.")
        self._copies_gradients = job.data_parallel.ranks > 1 and not is_torchs
        self.sums = LayerSums()
        self.holds_gradients = False
        """Whether the next step's gradients are complete, and await only the commit."""

    @classmethod
    def of_program(cls, context: RankContext, program: pb.Program) -> "Model":
        pipeline = context.job.topology.pipeline(context.rank)
        stages = [stage for stage, rank in enumerate(program.rank_of_stage) if rank == pipeline]
        return cls(context, program.layers_per_stage, stages)

    def discard_step(self) -> None:
        """Go back to the last commit."""
        self.replay.undo_step()
        self._clear_step()

    def apply(self, commit: pb.Commit) -> None:
        """Turn the summed gradients into the clipped mean, and update the weights."""
        if commit.skips:
            self.replay.undo_step()
        self.replay.forget()
        if self.optimizer and commit.count:
            limit = self.context.job.clip_grad_norm
            clip = min(1.0, limit / (commit.grad_norm + 1e-6)) if limit else 1.0  # As `clip_grad_norm_` does.
            gradients.scale(list(self.sharding.gradients().values()), clip / commit.count)
            for shard, _ in self.sharding.shards.values() if self._copies_gradients else ():
                shard.grad = None if shard.grad is None else shard.grad.clone()
            self.context.seeds.all_for("update", commit.step)
            self.optimizer.step()
        if self._scheduler:
            self._scheduler.step()
        self.state.committed = commit
        self._clear_step()

    def untracked_state(self) -> UntrackedState | None:
        """Begin to follow what `replay` does not. A built-in workload has nothing of the kind."""
        workload = self.context.workload
        if workload.is_built_in:
            return None
        leave = [*self._modules, self.optimizer, self._scheduler]
        parameters = self.sharding.parameters.values()
        return UntrackedState(workload.source, leave, parameters, self.context.findings.changed_by_data)

    def losses(self) -> tuple[Any, Any]:
        """Return the total of the loss's sums and that of its counts, as numbers or tensors.

        Both are 0 except on tensor rank 0 of the last stage, so that a sum over all ranks counts each term once.
        """
        return next(((stage.loss_sum, stage.loss_terms) for stage in self._stages_that_count()), (0, 0))

    def metrics(self) -> dict[str, tuple[Any, Any]]:
        """Return the same for each of the workload's own metrics."""
        return next((stage.metrics for stage in self._stages_that_count()), {})

    def learning_rate(self) -> float:
        """Return the highest rate of the coming update, or NaN if this rank has none."""
        groups = getattr(self.optimizer, "param_groups", ())
        rates = [group.get("lr") for group in groups if group["params"]]
        return max((float(rate) for rate in rates if isinstance(rate, int | float | torch.Tensor)), default=math.nan)

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.sharding.shards:
                self.sharding.shards[name].parameter.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluate within this. If that is cut short, only `replay.undo_evaluation` brings the layers back."""
        self.replay.begin_evaluation()
        with evaluation_mode(self.layers.values()):
            yield
        self.replay.end_evaluation()
        self._clear_step()

    def _stages_that_count(self) -> Iterator[Stage]:
        return (stage for stage in self.stages.values() if stage.has_loss and self.context.tensor_group.index == 0)

    def _clear_step(self) -> None:
        self.holds_gradients = False
        self._casts.clear()
        self.sums.clear()
        for parameter in (*self.sharding.trainable.values(), *(s.parameter for s in self.sharding.shards.values())):
            parameter.grad = None
        for stage in self.stages.values():
            stage.reset()

    def _track_state(self, updated: Mapping[str, nn.Parameter]) -> TrainingState:
        workload, findings, device = self.context.workload, self.context.findings, self.context.device
        trackers = {
            index: track_layer(
                layer,
                workload.source,
                findings.outside.get(index, ()),
                device,
                STATEFUL_BYTES if index in findings.stateful else STATELESS_BYTES,
                partial(self.context.may_lose, check=Check.STATE),
            )
            for index, layer in self.layers.items()
        }
        optimizer = None
        if not self.optimizer:
            self._check_needs_no_optimizer(trackers)
        else:
            leave = set(map(id, [workload.source, *self._modules]))
            outside = outside_roots(workload.source, findings.outside_of_optimizer)
            may_lose = partial(self.context.may_lose, check=Check.OPTIMIZER)
            optimizer = OptimizerState(self.optimizer, self._scheduler, updated, device, leave, outside, may_lose)
        return TrainingState(self.layers, self.sharding, trackers, optimizer, self._scheduler, workload, device)

    def _check_needs_no_optimizer(self, trackers: Mapping[int, Tracker]) -> None:
        """A rank with nothing to update has no optimizer and no scheduler, and misses whatever else those change."""
        context = self.context
        for name, root in outside_roots(context.workload.source, context.findings.shared_by_optimizer).items():
            owner = root.owner if isinstance(root, Attribute) else root
            for index, tracker in trackers.items():
                reach = tracker.birth.paths
                if id(owner) in reach or id(context.workload.source) in reach or not name.startswith("workload."):
                    context.job.refuse(
                        Check.SIDE_CHANNELS,
                        f"workload: the optimizer or its scheduler changes {name.rstrip('.')}, which layer {index} can "
                        f"read, but rank {context.rank} has no parameter to update, and so has neither of them. Work "
                        "it out from the step, or give a pipeline.layers_per_stage with a trained layer on each rank.",
                    )

    def _build_all(self, own: Sequence[int]) -> dict[int, nn.Module]:
        """Build this rank's layers. A tied name gets the parameter of its list's first, wherever that layer belongs."""
        workload = self.context.workload
        tied = {name: first for name, first in workload.tied.items() if layer_of(name) in own}
        needed = {*own, *map(layer_of, tied.values())}
        layers: dict[int, nn.Module] = {}
        originals: dict[str, nn.Parameter] = {}
        for index in range(max(needed) + 1) if self.context.findings.builds_in_order else sorted(needed):
            self.context.seeds.all_for("layer", index)
            layer = workload.layer(index)
            if index in needed:
                layer = self._place(index, layer)
                originals |= {
                    first: tied_parameter(layer, first) for first in tied.values() if layer_of(first) == index
                }
            if index in own:
                layers[index] = layer
        for name, first in tied.items():
            replaced = tied_parameter(layers[layer_of(name)], name)
            for module in layers[layer_of(name)].modules():
                for key, parameter in own_parameters(module).items():
                    if parameter is replaced:
                        setattr(module, key, originals[first])
        return {index: layers[index] for index in own}

    def _place(self, index: int, layer: nn.Module) -> nn.Module:
        splits = split_layer(index, layer, self.context.workload.tensor_parallel, self.context.tensor_group)
        self._splits.dimensions |= splits.dimensions
        self._splits.partial |= splits.partial
        speed_up(index, layer, self.context)
        return layer.to(self.context.device)


@contextmanager
def evaluation_mode(layers: Collection[nn.Module]) -> Iterator[None]:
    """Switch to evaluation without gradients, and back to the mode that each module had.

    Both go through `train`, which a module may override to do more, such as merging an adapter into its weight.
    """
    modes = [(module, module.training) for layer in layers for module in layer.modules()]
    for layer in layers:
        layer.eval()
    with torch.no_grad():
        yield
    for module, mode in modes:  # A parent comes before its children.
        if module.training != mode or module in layers:
            module.train(mode)


def tied_parameter(layer: nn.Module, name: str) -> nn.Parameter:
    index, _, local = name.partition(".")
    parameters = dict(layer.named_parameters(remove_duplicate=False))
    if local not in parameters:
        known = [f"{index}.{known}" for known in parameters]
        cure = suggest(name, known) if known else f"Layer {index} has no parameters."
        raise BadInput(f"workload: tied names '{name}', which is no parameter. {cure}")
    return parameters[local]
