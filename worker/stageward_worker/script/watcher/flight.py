"""Reads PyTorch's Flight Recorder, which sees the collectives that C++ code issues too, such as DDP's.

gloo and NCCL each have a recorder. Its status is cheap to read. All its entries take some 80 ms, and hold the GIL.
"""

import json
from collections.abc import Callable
from typing import Any

Entry = dict[str, Any]
Status = dict[tuple[str, str], tuple[int, int, int]]
"""For each back end and group id: the numbers of the last op to be issued, to have started, and to have finished."""

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_STAGES = ("enqueued", "started", "completed")


class FlightRecorder:
    """Both recorders of this process."""

    def __init__(self, torch: Any) -> None:
        c10d = torch._C._distributed_c10d
        backends = ["gloo", *["nccl"] * torch.distributed.is_nccl_available()]
        self._dumps: dict[str, Callable[..., bytes]] = {name: getattr(c10d, _DUMPS[name]) for name in backends}

    def status(self) -> Status:
        status = {}
        for backend, dump in self._dumps.items():
            for id, numbers in json.loads(dump(False, False))["pg_status"].items():
                issued, started, finished = (int(numbers[f"last_{stage}_collective"]) for stage in _STAGES)
                status[backend, id] = issued, started, finished
        return status

    def entries(self) -> dict[str, list[Entry]]:
        """Each back end's entries, oldest first."""
        return {backend: json.loads(dump(True, False)).get("entries", []) for backend, dump in self._dumps.items()}


def has_pending(status: Status, backend: str | None = None) -> bool:
    return any(issued != finished for (its, _), (issued, _, finished) in status.items() if backend in (None, its))
