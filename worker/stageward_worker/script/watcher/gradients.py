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

_MOST_NAMED = 64


@dataclass
class DdpModel:
    """A model that DDP wraps."""

    ddp: weakref.ref[Any]
    group: str
    parameters: list[str]
    """Their names, in the reducer's order."""
    step: int = 0
    """The step of its last forward whose gradients are to be reduced, as the journal numbers it."""
    times_before: list[int] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def expect_backward(self, step: int) -> None:
        self.step = step
        self.times_before = self._times()
        self.unused = []

    def has_begun_backward(self) -> bool:
        return self._times() != self.times_before

    def find_unused(self) -> None:
        """Note the parameters that the last backward has missed. No backward may be under way."""
        times = self._times()
        if times != self.times_before:
            self.unused = list(compress(self.parameters, map(eq, times, self.times_before)))

    def _times(self) -> list[int]:
        ddp = self.ddp()
        return self.times_before if ddp is None else private_torch.gradient_times(ddp)


class DdpModels:
    """The script's DDP models, by the ids of their reducers."""

    def __init__(self) -> None:
        self.by_reducer: dict[int, DdpModel] = {}

    def add(self, ddp: Any, parameters: Sequence[Any]) -> None:
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        in_order = [private_torch.without_wrappers(ddp.module, names[id(parameter)]) for parameter in parameters]
        living = {key: model for key, model in self.by_reducer.items() if model.ddp() is not None}
        living[id(ddp.reducer)] = DdpModel(weakref.ref(ddp), ddp.process_group.group_name, in_order)
        self.by_reducer = living

    def reduces_in(self, group: str) -> bool:
        return any(model.group == group and model.times_before for model in self.by_reducer.values())

    def find_unused(self) -> None:
        for model in self.by_reducer.values():
            if model.times_before:
                model.find_unused()

    def unused_as_json(self, first_step: int) -> dict[str, Any] | None:
        """Return an `UnusedParameters` message, if a model has any."""
        for model in self.by_reducer.values():
            unused = model.unused
            if unused:
                return {
                    "step": model.step or first_step,
                    "names": unused[:_MOST_NAMED],
                    "count": len(unused),
                    "owners": owners_of(dict.fromkeys(unused), model.parameters)[:_MOST_NAMED],
                }
        return None
