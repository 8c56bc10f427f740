"""Tells which layers of a built-in workload are the same code on the same shapes, so that one's trials hold for all.

Such layers are rehearsed with random weights, so they differ in nothing that a trial could find. A user's layers have
their own weights, and hooks that no forward shows, so none of them counts as another's twin.
"""

from collections.abc import Hashable

from stageward_worker.rank.profiling.meter import Meter
from stageward_worker.rank.rehearsal.trial import LayerTrial, TrialResult


def makeup_of(trial: LayerTrial, first: TrialResult, second: TrialResult) -> tuple[Hashable, ...] | None:
    """Return what a layer has in common with its twins alone, or None if it can have none.

    That is its modules' classes, the ops of its forward with their shapes, and which tensors get gradients.
    """
    workload = trial.context.workload
    is_block = workload.is_built_in and 0 < trial.index < workload.num_layers - 1
    if not is_block or first.changed_state_name() or second.changed_state_name() or first.is_random_in_backward:
        return None
    meter = Meter()
    try:
        trial.run("F0", watch=meter)
    except Exception:  # Some ops cannot be followed, such as `torch.cond`.
        return None
    classes: list[type] = [type(module) for module in trial.layer.modules()]
    with_gradient = [name.removeprefix(f"{trial.index}.") for name in first.gradients]
    return (*classes, *meter.ops, *with_gradient)
