"""Follows DDP's backward passes, which run in C++: whether one has taken place, and which parameters it has missed.

DDP's reducer notes for each parameter how many nanoseconds into the backward its gradient came. A time that is still
the one from before the forward means that none has come. So no hook has to run for each parameter.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import eq
from typing import Any

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.module_names import owners_of
from stageward_worker.script.watcher.origins import OpOrigin
from stageward_worker.script.watcher.purposes import OpPurpose

_MOST_NAMED = 64


@dataclass(slots=True)
class DdpModel:
    """A model that DDP wraps."""

    ddp: weakref.ref[Any]
    reduction: OpOrigin
    """The event that stands for its backward."""
    parameters: list[str]
    """Their names, in the reducer's order."""
    step: int = 0
    """The step of its last forward whose gradients are to be reduced, as the journal numbers it."""
    is_awaiting_backward: bool = False
    is_settled: bool = False
    """Whether the optimizer has stepped since that forward, so that `times_after` is from after the whole backward."""
    times_before: list[int] = field(default_factory=list)
    times_after: list[int] = field(default_factory=list)
    """As last seen. They outlive the model, which may be gone by the time that its rank has left."""

    def expect_backward(self, step: int) -> None:
        if not self.is_settled:
            self.look()
        self.step = step
        self.times_before = self.times_after
        self.is_awaiting_backward = True
        self.is_settled = False

    def look(self) -> None:
        ddp = self.ddp()
        if ddp is not None:
            self.times_after = private_torch.gradient_times(ddp)

    def unused(self) -> list[str]:
        """Return the parameters that the last backward had missed at the last look, if there has been one."""
        if self.times_after == self.times_before:
            return []
        return list(compress(self.parameters, map(eq, self.times_after, self.times_before)))


class DdpModels:
    """The script's DDP models, by the ids of their reducers."""

    def __init__(self) -> None:
        self.by_reducer: dict[int, DdpModel] = {}

    def add(self, ddp: Any, parameters: Sequence[Any]) -> None:
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        in_order = [private_torch.without_wrappers(ddp.module, names[id(parameter)]) for parameter in parameters]
        living = {key: model for key, model in self.by_reducer.items() if model.ddp() is not None}
        reduction = OpOrigin(ddp.process_group.group_name, "all_reduce", OpPurpose.DDP_GRADIENTS)
        living[id(ddp.reducer)] = DdpModel(weakref.ref(ddp), reduction, in_order)
        self.by_reducer = living

    def reduces_in(self, group: str) -> bool:
        return any(model.reduction.group == group and model.times_before for model in self.by_reducer.values())

    def unused_as_json(self, first_step: int) -> dict[str, Any] | None:
        """Return an `UnusedParameters` message, if a model has any. No backward may be under way."""
        for model in self.by_reducer.values():
            model.look()
            unused = model.unused() if model.ddp() is not None or model.is_settled else []
            if unused:
                return {
                    "step": model.step or first_step,
                    "names": unused[:_MOST_NAMED],
                    "count": len(unused),
                    "owners": owners_of(dict.fromkeys(unused), model.parameters)[:_MOST_NAMED],
                }
        return None
