"""What a workload is given besides its job file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stageward_proto.phases import Phase


@dataclass(frozen=True)
class Start:
    """The defaults are for a workload that is only looked at, outside of any job."""

    uploaded: Path = Path()
    """The folder of the job's uploaded code."""
    position: Mapping[str, Any] = field(default_factory=dict)
    """The `data_position` of the checkpoint that the job goes on from, if there is one."""
    shared: Path | None = None
    """A folder for what all of the job's processes have to agree on. It may not exist yet."""
    tell: Callable[[Phase, float | None], None] = lambda phase, share: None
    """Is called at each advance of long work with the share that is done, and with None at its end."""
