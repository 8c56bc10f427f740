"""Notices when a layer uses a parameter's `.data`, by which it can change weights without raising their version.

Three things are right only while weights stay as they are within a step: running the step again, sharing their casts,
and running a forward before the last backward.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import nn

from stageward_worker.private_torch import noting_data_uses


class DataUses:
    """The parameters whose `.data` has been read or set while this was watching, since it was last cleared."""

    def __init__(self, before_use: Callable[[nn.Parameter], None] = lambda parameter: None) -> None:
        self.parameter_ids: set[int] = set()
        self._before_use = before_use

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self.parameter_ids

    def watching(self) -> AbstractContextManager[None]:
        """Enter this around the workload's forwards and backwards."""
        return noting_data_uses(self._note)

    def clear(self) -> None:
        self.parameter_ids.clear()

    def _note(self, parameter: nn.Parameter) -> None:
        self.parameter_ids.add(id(parameter))
        self._before_use(parameter)
