"""A rank's part of the model: its stages, their parameters, and the optimizer that updates them."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import nn

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.parallel.sharding import Sharding
from stageward_worker.rank.pipeline.checksums import StepChecksums
from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model import gradients
from stageward_worker.rank.pipeline.model.building import build_layers
from stageward_worker.rank.pipeline.model.scheduler_reads import SchedulerReads
from stageward_worker.rank.pipeline.model.tracking import track_late_state, track_state
from stageward_worker.rank.pipeline.stages.stage import Stage
from stageward_worker.rank.state.data_uses import DataUses
from stageward_worker.rank.state.objects import StaleState, outside_objects, refuse_stand_ins
from stageward_worker.rank.state.replay import Replay
from stageward_worker.workloads.optimizers import members_of

# A step with no terms, and a resumed schedule, step the scheduler alone on purpose.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


class Model:
    """Builds a rank's layers and their optimizer, and ends each step: by an update, or by going back to its start."""

    def __init__(self, context: RankContext, layers_per_stage: Sequence[int], stages: Sequence[int]) -> None:
        """`layers_per_stage` is the cut of the whole model, and `stages` are those that this rank holds."""
        self.context = context
        workload = context.workload
        findings = context.findings
        bounds = list(pairwise(accumulate(layers_per_stage, initial=0)))
        layers_of = {stage: range(*bounds[stage]) for stage in stages}
        self.common_objects = None if workload.is_built_in else outside_objects(workload.source)
        """The outside objects that are there before any layer is, and so are alike on all ranks."""
        self.layers, splits = build_layers(context, [index for stage in stages for index in layers_of[stage]])
        self._modules = [module for layer in self.layers.values() for module in layer.modules()]
        self.stages = {stage: self._make_stage({i: self.layers[i] for i in layers_of[stage]}) for stage in stages}
        self.sharding = Sharding(
            context.job, context.rank, self.layers, layers_of, workload.tied, splits, findings.sparse
        )

        context.seeds.all_for("optimizer")
        updated = {name: shard.parameter for name, shard in self.sharding.shards.items()}
        self.optimizer = workload.optimizer(updated) if updated else None
        self.scheduler = workload.scheduler(self.optimizer) if self.optimizer else None

        tracked = [*self._modules, *members_of(self.optimizer), *members_of(self.scheduler)]
        self.late = track_late_state(context, self.layers, tracked, self.sharding)
        self.untracked = self.late.untracked if self.late else None
        """The Python state that `replay` does not follow."""
        self.state = track_state(
            context, self.layers, self.sharding, self.optimizer, self.scheduler, self.late, self.common_objects
        )
        self._stale_in_update = StaleState(self.late.unsent if self.late else (), self.layers, workload.source)
        self._scheduler_reads = None
        if self.late and self.state.schedule and context.job.pipeline.ranks > 1:
            all_stages = [range(*pair) for pair in bounds]
            self._scheduler_reads = SchedulerReads(
                self.state.schedule, self.late, context, all_stages, self.optimizer_settings
            )
        with_data = [*range(*bounds[0]), *range(*bounds[-1])]
        self.stale_in_data = StaleState(findings.written, self.layers, workload.source, beside=with_data)
        """For `microbatch`. If it depends on what the first or the last stage sets, the audit sees those two differ."""
        self.data_uses = DataUses(before_use=self._stash_weight)
        self.replay = Replay(self.state, self.data_uses, findings.changed_in_forward, findings.changed_in_evaluation)
        self.checksums = StepChecksums()
        self.holds_gradients = False
        """Whether the next step's gradients are complete, and await only the commit."""

    @classmethod
    def of_program(cls, context: RankContext, program: pb.Program) -> Self:
        """Build the stages that the plan gives this rank."""
        pipeline_rank = context.job.topology.pipeline(context.rank)
        stages = [stage for stage, rank in enumerate(program.rank_of_stage) if rank == pipeline_rank]
        return cls(context, program.layers_per_stage, stages)

    @property
    def step(self) -> int:
        """The last step that has been committed and applied."""
        return self.state.committed.step

    def discard_step(self) -> None:
        """Go back to the last commit."""
        self._undo_step()
        self._clear_step()

    def can_repeat_step(self) -> bool:
        """Whether all that the step under way is seen to have changed can be undone."""
        return not (self.replay.irreversible_in_step() or (self.untracked and self.untracked.has_lost()))

    def apply(self, commit: pb.Commit) -> None:
        """End a step as the ranks have agreed: update the weights, unless it is skipped, and advance the scheduler."""
        if commit.skips:
            self._undo_step()
        self.replay.forget()
        if self.optimizer and commit.count:
            self._update(commit)
        if self._scheduler_reads:
            self._scheduler_reads.step()
        elif self.scheduler:
            self.scheduler.step()
        if self.late:
            self.late.hooks.commit()
        self.state.committed = commit
        self._clear_step()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluate within this. If that is cut short, only `replay.undo_evaluation` brings the layers back."""
        self.replay.begin_evaluation()
        with self.data_uses.watching(), evaluation_mode(self.layers.values()):
            yield
        self.replay.end_evaluation()
        self._clear_step()

    def losses(self) -> tuple[Any, Any]:
        """Return the total of the loss's sums and that of its counts, as numbers or tensors.

        Both are 0 except on tensor rank 0 of the last stage, so that a sum over all ranks counts each term once.
        """
        stage = self._stage_that_reports()
        return (stage.loss_sum, stage.loss_terms) if stage else (0, 0)

    def metrics(self) -> dict[str, tuple[Any, Any]]:
        """Return the same for each of the workload's own metrics."""
        stage = self._stage_that_reports()
        return stage.metrics if stage else {}

    def learning_rate(self) -> float:
        """Return the highest rate of the coming update, or NaN if this rank has none."""
        groups = getattr(self.optimizer, "param_groups", ())
        rates = [group.get("lr") for group in groups if group["params"]]
        return max((float(rate) for rate in rates if isinstance(rate, int | float | torch.Tensor)), default=math.nan)

    def optimizer_settings(self) -> list[Any]:
        groups = getattr(self.optimizer, "param_groups", ())
        return [value for group in groups for key, value in group.items() if key != "params"]

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.sharding.shards:
                self.sharding.shards[name].parameter.grad = None

    def has_finite_weights(self) -> bool:
        """Whether all the weights that this rank updates are finite. On a GPU the host waits for the answer."""
        return all(bool(shard.parameter.isfinite().all()) for shard in self.sharding.shards.values())

    def _undo_step(self) -> None:
        self.replay.undo_step()
        if self.late:
            self.late.undo_step()

    def _update(self, commit: pb.Commit) -> None:
        assert self.optimizer
        self._prepare_gradients(commit)
        self.context.seeds.all_for("update", commit.step)
        with self._stale_in_update:
            self.optimizer.step()
        if self.late and self.late.unsent:
            refuse_stand_ins(self.optimizer_settings(), reader="the optimizer")

    def _make_stage(self, layers: Mapping[int, nn.Module]) -> Stage:
        return Stage(layers, self.context)

    def _stash_weight(self, parameter: nn.Parameter) -> None:
        for stage in self.stages.values():
            stage.weight_stash.before_data_use(parameter)

    def _prepare_gradients(self, commit: pb.Commit) -> None:
        """Turn the summed gradients into their clipped mean."""
        job = self.context.job
        clip = 1.0
        if job.clip_grad_norm:
            clip = min(1.0, job.clip_grad_norm / (commit.grad_norm + 1e-6))  # As `clip_grad_norm_` does.
        gradients.scale(list(self.sharding.gradients().values()), clip / commit.count)

        # The replicas' sums lie in memory that the next step uses again. Only torch's optimizers are known to keep no
        # view of a gradient.
        are_torchs = all(type(member).__module__.startswith("torch.") for member in members_of(self.optimizer))
        if job.data_parallel.ranks > 1 and not are_torchs:
            for shard in self.sharding.shards.values():
                if shard.parameter.grad is not None:
                    shard.parameter.grad = shard.parameter.grad.clone()

    def _stage_that_reports(self) -> Stage | None:
        for stage in self.stages.values():
            if stage.has_loss and self.context.tensor_group.index == 0:
                return stage
        return None

    def _clear_step(self) -> None:
        self.holds_gradients = False
        self.checksums.clear()
        for parameter in self.sharding.trainable.values():
            parameter.grad = None
        for shard in self.sharding.shards.values():
            shard.parameter.grad = None
        for stage in self.stages.values():
            stage.reset()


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
