"""What layers cost, and what that makes of stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Literal

from pydantic import Field

from stageward.ops import Op
from stageward.schema import Amount, Positive, Section

MAX_LAYERS = 4096


class LayerCost(Section):
    forward: Amount
    backward_input: Amount
    backward_weight: Amount
    memory: Amount
    backward: Amount | None = None
    """An unsplit backward, where that is cheaper than its two halves."""
    update: Amount = 0
    """The layer's share of the optimizer step."""

    @property
    def whole_backward(self) -> float:
        return self.backward_input + self.backward_weight if self.backward is None else self.backward


class Costs(Section):
    """The costs file, which is also what a job's probe measures."""

    version: Literal[1] = 1
    layers: Annotated[tuple[LayerCost, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    transfer: Amount = 0
    memory_limit: Positive | None = None
    op_overhead: Amount = 0
    """What a rank spends on each compute op besides its layers: the price of more stages."""
    commit: Amount = 0
    """From the end of the last op to the optimizer step: tied gradients, and the agreement."""

    def of_stages(self, layers_per_stage: Sequence[int]) -> "StageCosts":
        stages = [self.layers[start:end] for start, end in pairwise(accumulate(layers_per_stage, initial=0))]
        fields = {"F": "forward", "B": "whole_backward", "I": "backward_input", "W": "backward_weight"}
        return StageCosts(
            {
                action: [self.op_overhead + sum(getattr(layer, field) for layer in stage) for stage in stages]
                for action, field in fields.items()
            },
            memory=[sum(layer.memory for layer in stage) for stage in stages],
            update=[sum(layer.update for layer in stage) for stage in stages],
            transfer=self.transfer,
            commit=self.commit,
        )


@dataclass(frozen=True)
class StageCosts:
    times: dict[str, list[float]]
    """By action, then by stage."""
    memory: list[float]
    update: list[float]
    transfer: float
    commit: float

    def time(self, op: Op) -> float:
        return self.times[op.action][op.stage]


def unit_costs(layers: int) -> Costs:
    """Equal layers and a free link, for when nothing was measured."""
    return Costs(layers=(LayerCost(forward=1, backward_input=1, backward_weight=1, memory=1),) * layers)
