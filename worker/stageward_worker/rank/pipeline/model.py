"""A rank's part of the model: its stages, their parameters, and the optimizer that updates them."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from stageward.errors import BadInput
from stageward.schema import suggest
from stageward_proto import control_pb2 as pb
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.rank.parallel.tensor import Splits, split_layer
from stageward_worker.rank.pipeline import gradients
from stageward_worker.rank.pipeline.casts import WeightCasts
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.stage import Stage
from stageward_worker.rank.state.replay import Replay
from stageward_worker.rank.state.training_state import TrainingState
from stageward_worker.workloads.contract import layer_of

# A step with no terms, and a resumed schedule, step the scheduler alone on purpose.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


class Model:
    """Builds a rank's layers and their optimizer, and ends each step: by an update, or by going back to its start."""

    def __init__(self, context: RankContext, layers_per_stage: Sequence[int], stages: Sequence[int]) -> None:
        """`layers_per_stage` is the cut of the whole model, and `stages` are those that this rank holds."""
        self.context = context
        job, workload = context.job, context.workload
        bounds = list(pairwise(accumulate(layers_per_stage, initial=0)))
        indices = {stage: range(*bounds[stage]) for stage in stages}
        self._splits = Splits()
        self.layers = {index: self._build(index) for stage in stages for index in indices[stage]}
        self._tie()
        self._modules = [module for layer in self.layers.values() for module in layer.modules()]
        self._casts = WeightCasts(self._modules if job.precision == "bf16" else ())
        self.stages = {
            stage: Stage({index: self.layers[index] for index in indices[stage]}, context, self._casts.begin_forward)
            for stage in stages
        }
        self.sharding = Sharding(job, context.rank, self.layers, indices, workload.tied, self._splits)

        context.seeds.all_for("optimizer")
        updated = {name: shard.parameter for name, shard in self.sharding.shards.items()}
        self.optimizer = workload.optimizer(updated) if updated else None
        self._scheduler = workload.scheduler(self.optimizer) if self.optimizer else None
        self.state = TrainingState(self.layers, self.sharding, self.optimizer, self._scheduler, context.device)
        self.replay = Replay(self.state)
        self.holds_gradients = False
        """Whether the next step's gradients are complete, and await only the commit."""

    def discard_step(self) -> None:
        """Go back to the last commit."""
        self.replay.undo_step()
        self._clear_step()

    def apply(self, commit: pb.Commit) -> None:
        """Turn the summed gradients into the clipped mean, and update the weights."""
        if self.optimizer and commit.count:
            limit = self.context.job.clip_grad_norm
            clip = min(1.0, limit / (commit.grad_norm + 1e-6)) if limit else 1.0  # As `clip_grad_norm_` does.
            gradients.scale(list(self.sharding.gradients().values()), clip / commit.count)
            self.context.seeds.torch_for("update", commit.step)
            self.optimizer.step()
        if self._scheduler:
            self._scheduler.step()
        self.state.committed = commit
        self.replay.end_step()
        self._clear_step()

    def losses(self) -> tuple[Any, Any]:
        """Return the total of the loss's sums and that of its counts, as numbers or tensors.

        Both are 0 except on tensor rank 0 of the last stage, so that a sum over all ranks counts each term once.
        """
        for stage in self.stages.values():
            if stage.has_loss and self.context.tensor_group.index == 0:
                return stage.loss_sum, stage.loss_terms
        return 0, 0

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.sharding.shards:
                self.sharding.shards[name].parameter.grad = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to evaluation without gradients. Afterwards each module has its own mode and its state back."""
        modes = [module.training for module in self._modules]
        self.replay.begin_step()
        try:
            for layer in self.layers.values():
                layer.eval()
            with torch.no_grad():
                yield
        finally:
            for module, mode in zip(self._modules, modes, strict=True):
                module.training = mode
            self.discard_step()

    def _clear_step(self) -> None:
        self.holds_gradients = False
        self._casts.clear()
        for parameter in (*self.sharding.trainable.values(), *(s.parameter for s in self.sharding.shards.values())):
            parameter.grad = None
        for stage in self.stages.values():
            stage.reset()

    def _build(self, index: int) -> nn.Module:
        self.context.seeds.all_for("layer", index)
        layer = self.context.workload.layer(index)
        splits = split_layer(index, layer, self.context.workload.tensor_parallel, self.context.tensor_group)
        self._splits.dimensions |= splits.dimensions
        self._splits.partial |= splits.partial
        return layer.to(self.context.device)

    def _tie(self) -> None:
        """Give each tied name the parameter of its list's first, building that layer if another rank has it."""
        originals: dict[str, nn.Parameter] = {}
        for name, first in self.context.workload.tied.items():
            if (layer := self.layers.get(layer_of(name))) is None:
                continue
            if first not in originals:
                home = self.layers[layer_of(first)] if layer_of(first) in self.layers else self._build(layer_of(first))
                originals[first] = tied_parameter(home, first)
            replaced = tied_parameter(layer, name)
            for module in layer.modules():
                for key, parameter in module._parameters.items():
                    if parameter is replaced:
                        setattr(module, key, originals[first])


def tied_parameter(layer: nn.Module, name: str) -> nn.Parameter:
    index, _, local = name.partition(".")
    parameters = dict(layer.named_parameters(remove_duplicate=False))
    if local not in parameters:
        known = [f"{index}.{known}" for known in parameters]
        cure = suggest(name, known) if known else f"Layer {index} has no parameters."
        raise BadInput(f"workload: tied names '{name}', which is no parameter. {cure}")
    return parameters[local]
