"""Checks what a workload's `optimizer` and `scheduler` return, and presents several of either as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stageward.errors import BadInput


class SeveralOptimizers(Optimizer):
    """Steps optimizers in order, each of which has its own parameters. It has no state apart from theirs."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = tuple(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        merged: dict[Any, Any] = {}
        for member in self.members:
            merged.update(getattr(member, "state", {}))
        return merged

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()


class SeveralSchedulers(LRScheduler):
    """Steps the schedulers of several optimizers in order."""

    def __init__(self, members: Sequence[LRScheduler], unscheduled: Sequence[Optimizer]) -> None:
        self.members = tuple(members)
        self.unscheduled = tuple(unscheduled)
        """The optimizers that have no scheduler."""

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()


def members_of(value: Any) -> tuple[Any, ...]:
    """Return the workload's own optimizers or schedulers that this one stands for. None stands for none."""
    if isinstance(value, SeveralOptimizers | SeveralSchedulers):
        return value.members
    return () if value is None else (value,)


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def one_optimizer(returned: object, names: dict[int, str]) -> Optimizer:
    """Check what `optimizer()` has returned, and make one optimizer of it. `names` has the parameters' names by id."""
    if not isinstance(returned, list | tuple):
        return _checked_optimizer(returned, type(returned).__name__)
    members = []
    for entry in returned:
        if entry is not None:
            members.append(_checked_optimizer(entry, f"a list with {type(entry).__name__} in it"))
    _check_disjoint(members, names)
    return SeveralOptimizers(members)


def one_scheduler(optimizer: Optimizer, source: Any) -> LRScheduler | None:
    """Call the workload's `scheduler` for each of the optimizer's members, and make one scheduler of the results."""
    if not hasattr(source, "scheduler"):
        return None
    if not isinstance(optimizer, SeveralOptimizers):
        return _checked_scheduler(source.scheduler(optimizer))
    schedulers = []
    unscheduled = []
    for member in optimizer.members:
        scheduler = _checked_scheduler(source.scheduler(member))
        if not scheduler:
            unscheduled.append(member)
            continue
        scheduled = getattr(scheduler, "optimizer", member)
        if scheduled is not member and scheduled in optimizer.members:
            raise BadInput(
                f"workload: scheduler() is called once for each optimizer, but for {type(member).__name__} it returns "
                "a scheduler of another. Return one for the optimizer that it is given, or None."
            )
        schedulers.append(scheduler)
    return SeveralSchedulers(schedulers, unscheduled)


def _checked_optimizer(optimizer: object, returned: str) -> Optimizer:
    """`returned` describes the whole result of `optimizer()`."""
    if not isinstance(optimizer, Optimizer):
        raise BadInput(f"workload: optimizer() should return an Optimizer or a list of them, not {returned}.")
    if isinstance(optimizer, LBFGS):
        raise BadInput("workload: LBFGS evaluates the loss again itself, which a pipeline cannot. Use another.")
    return optimizer


def _checked_scheduler(scheduler: LRScheduler | None) -> LRScheduler | None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise BadInput("workload: scheduler() is stepped with no metric, so it cannot be ReduceLROnPlateau.")
    if scheduler and not hasattr(scheduler, "step"):
        raise BadInput(
            f"workload: scheduler() should return one scheduler or None, not {type(scheduler).__name__}. It is called "
            "once for each optimizer."
        )
    return scheduler


def _check_disjoint(members: Sequence[Optimizer], names: dict[int, str]) -> None:
    owners: dict[int, Optimizer] = {}
    for member in members:
        for parameter_id in map(id, parameters_of(member)):
            if parameter_id in owners and parameter_id in names:
                raise BadInput(
                    f"workload: optimizer() gives {names[parameter_id]} to both {type(owners[parameter_id]).__name__} "
                    f"and {type(member).__name__}, so it would be updated twice. Give each parameter to one of them."
                )
        owners |= dict.fromkeys(map(id, parameters_of(member)), member)
