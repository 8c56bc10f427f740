"""Notices when a layer uses a parameter's `.data`, by which it can change weights without raising their version.

Two things are right only while weights stay as they are within a step: running the step again, and sharing their casts.
"""

from contextlib import AbstractContextManager

from stageward_worker.private_torch import noting_data_uses


class DataUses:
    """The parameters whose `.data` has been read or set while this was watching, since it was last cleared."""

    def __init__(self) -> None:
        self.parameter_ids: set[int] = set()

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self.parameter_ids

    def watching(self) -> AbstractContextManager[None]:
        """Enter this around the workload's forwards and backwards."""
        return noting_data_uses(self.parameter_ids)

    def clear(self) -> None:
        self.parameter_ids.clear()
