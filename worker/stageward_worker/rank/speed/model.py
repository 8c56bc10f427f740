"""The model and the stage that training uses: the plain ones, with the speed-ups that the rehearsal has allowed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stageward_worker.rank.pipeline.context import RankContext
from stageward_worker.rank.pipeline.model.model import Model
from stageward_worker.rank.pipeline.stages.batch import Batch
from stageward_worker.rank.pipeline.stages.stage import Stage, as_arguments
from stageward_worker.rank.speed.casts import WeightCasts
from stageward_worker.rank.speed.chunks import in_chunks
from stageward_worker.rank.speed.layers import shares_casts, speed_up


class FastModel(Model):
    """A model whose layers add their gradients in place, and are compiled or else share their casts."""

    def __init__(self, context: RankContext, layers_per_stage: Sequence[int], stages: Sequence[int]) -> None:
        self._casts = WeightCasts(context.device)
        super().__init__(context, layers_per_stage, stages)

    def _make_stage(self, layers: Mapping[int, nn.Module]) -> Stage:
        for index, layer in layers.items():
            speed_up(index, layer, self.context)
            if shares_casts(layer, self.context):
                self._casts.share_in(layer)
        return FastStage(layers, self.context, before_layers=lambda: self._casts.drop_stale(self.data_uses))

    def _clear_step(self) -> None:
        super()._clear_step()
        self._casts.clear()


class FastStage(Stage):
    """A stage that runs the model's last layer and the loss in chunks, if the rehearsal has found that it may."""

    def __init__(
        self, layers: Mapping[int, nn.Module], context: RankContext, before_layers: Callable[[], None] = lambda: None
    ) -> None:
        """`before_layers` is called in each forward, between reading the data and running the first layer."""
        super().__init__(layers, context)
        self._before_layers = before_layers
        self._chunk_tokens = context.findings.loss_chunk_tokens if self.has_loss else 0
        if self._chunk_tokens:
            self.layer_done_in_forward = self._last

    def _run_layers(self, batch: Batch, microbatch: int, value: Any) -> Any:
        self._before_layers()
        return super()._run_layers(batch, microbatch, value)

    def _run_layer(self, batch: Batch, microbatch: int, index: int, value: Any) -> Any:
        if index == self.layer_done_in_forward:
            return value  # `_run_loss` runs it.
        return super()._run_layer(batch, microbatch, index, value)

    def _run_loss(self, batch: Batch, microbatch: int, value: Any, target: Any) -> list[torch.Tensor]:
        if not self._chunk_tokens:
            return super()._run_loss(batch, microbatch, value, target)

        run_layer = super()._run_layer
        run_loss = super()._run_loss

        def run_chunk(arguments: tuple[Any, ...], chunk_target: Any) -> None:
            output = run_layer(batch, microbatch, self._last, arguments)
            (loss,) = run_loss(batch, microbatch, output, chunk_target)
            if loss.requires_grad:
                with torch.autocast(self._context.device.type, enabled=False):
                    loss.backward()
                self._unshare_gradients(())

        return in_chunks(run_chunk, as_arguments(value), target, self._chunk_tokens)
