"""What a workload is given besides its job file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from stageward_proto.phases import Phase


@dataclass(frozen=True)
class Start:
    """What a rank knows when it builds a workload. The defaults are for inspecting one outside of any job."""

    uploaded: Path = Path()
    """The folder of the job's uploaded code."""
    position: Mapping[str, Any] = field(default_factory=dict)
    """The `data_position` of the checkpoint that the job goes on from, if there is one."""
    shared: Path | None = None
    """A folder for what all of the job's processes have to agree on. It may not exist yet."""
    tell: Callable[[Phase, float | None], None] = lambda phase, share: None
    """Reports progress. Long work calls it with the share that is done at each advance, and with None at its end."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
