"""Lets each backward see the weights that it would in a plain loop, though layers write to them through `.data`.

In a plain loop a backward follows its own forward. Here later forwards may come between, and autograd cannot notice
what they write through `.data`. The rehearsal finds the layers that do so from the start, but one may begin later.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stageward_worker.private_torch import data_of

_Copies = dict[nn.Parameter, torch.Tensor]


class WeightStash:
    """A stage's copies of the weights whose `.data` has been used since a micro-batch's forward, usually none."""

    def __init__(self, parameters: Iterable[nn.Parameter], recomputed: Iterable[nn.Parameter]) -> None:
        """The `recomputed` parameters are those of layers that run their forward again, and so repeat its writes."""
        self._parameters = set(parameters)
        self._recomputed = set(recomputed)
        self._by_slot: dict[int, _Copies] = {}
        """For each micro-batch that awaits its backward, the values which that needs."""
        self._of_running_forward: _Copies = {}
        self._newest: _Copies | None = None
        """During a backward, the values to put back after it."""

    def before_data_use(self, parameter: nn.Parameter) -> None:
        """Copy the weight for the backwards to come, since it may be about to change."""
        if parameter not in self._parameters:
            return
        if self._newest is None:
            also_this_forward = [self._of_running_forward] if parameter in self._recomputed else []
            _copy_into([*self._by_slot.values(), *also_this_forward], parameter)
        elif parameter not in self._recomputed:  # What a backward itself writes has to last.
            self._parameters.remove(parameter)
            if parameter in self._newest:
                data_of(parameter).copy_(self._newest.pop(parameter))

    def end_forward(self, slot: int) -> None:
        self._by_slot[slot] = self._of_running_forward
        self._of_running_forward = {}

    @contextmanager
    def backward(self, slot: int, *, is_last: bool) -> Iterator[None]:
        """Within this, the weights are as the micro-batch needs them. `is_last` is false for half a split backward."""
        copies = self._by_slot.pop(slot)
        newest = self._newest = {}
        for parameter in copies.keys() & self._parameters:
            newest[parameter] = data_of(parameter).clone()
            _copy_into(self._by_slot.values(), parameter)
            data_of(parameter).copy_(copies[parameter])
        try:
            yield
        finally:
            self._newest = None
            for parameter, value in newest.items():
                data_of(parameter).copy_(value)
        if not is_last:
            self._by_slot[slot] = copies


def _copy_into(stashes: Iterable[_Copies], parameter: nn.Parameter) -> None:
    """Give the weight's present value to those of the stashes that have no earlier one."""
    lacking = [copies for copies in stashes if parameter not in copies]
    if lacking:
        value = data_of(parameter).clone()
        for copies in lacking:
            copies[parameter] = value
