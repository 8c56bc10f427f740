"""From a user's wishes and the layers' costs to a plan, with the reason for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stageward.costs import Costs
from stageward.cuts import balanced_cut
from stageward.errors import BadInput
from stageward.schedule import Schedule


@dataclass(frozen=True)
class Choice:
    name: str
    schedule: Schedule
    layers_per_stage: Sequence[int]
    reason: str = ""


def cut_for(name: str, schedule: Schedule, costs: Costs, given: Sequence[int] | None = None) -> Choice:
    """A fixed schedule, with the user's cut or else one balanced by cost."""
    check_cut(schedule.stages, len(costs.layers), given)
    if given:
        return Choice(name, schedule, given)
    cut = balanced_cut(costs.weights(schedule.microbatches), schedule.placement)
    return Choice(name, schedule, cut, "The cut is balanced by cost.")


def check_cut(stages: int, layers: int | None, given: Sequence[int] | None) -> None:
    """`layers` is None until the workload has been probed."""
    if given and len(given) != stages:
        raise BadInput(
            f"pipeline.layers_per_stage: it has {len(given)} counts, but the schedule has {stages} stages. "
            "Give one for each stage, or leave it out."
        )
    if layers is not None and stages > layers:
        raise BadInput(
            f"pipeline.ranks: there are {stages} stages, but the model has only {layers} layers. "
            "Use fewer ranks, or a schedule with fewer stages on each."
        )
    if given and layers is not None and sum(given) != layers:
        raise BadInput(
            f"pipeline.layers_per_stage: the counts add up to {sum(given)}, but the model has {layers} layers. "
            "Mend them, or leave them out."
        )
