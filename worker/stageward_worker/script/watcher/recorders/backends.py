"""Chooses the reader for each back end that the script uses."""

from typing import Any

from stageward_worker.script.watcher.groups import FIRST_NCCL, Groups
from stageward_worker.script.watcher.recorders.first_nccl import FirstNcclReader
from stageward_worker.script.watcher.recorders.flight import GLOO, FlightReader, HookReader, RecordedOp, Status


class Recorders:
    """The readers of the back ends that the script uses, by their names."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._c10d: Any = None
        self.readers: dict[str, FlightReader] = {}

    def install(self, torch: Any) -> None:
        self._c10d = torch._C._distributed_c10d
        dump = self._c10d._dump_fr_trace_json
        self.readers[GLOO] = FlightReader(lambda with_entries: dump(with_entries, False))

    def add(self, backend: str) -> None:
        """A back end that this torch does not record gets no reader."""
        c10d = self._c10d
        if backend in self.readers or not c10d:
            return
        if backend == FIRST_NCCL and hasattr(c10d, "_dump_nccl_trace_json"):
            self.readers[backend] = FirstNcclReader(c10d, self._groups)
        elif hasattr(c10d, "FlightRecorderHook"):
            self.readers[backend] = HookReader(c10d, backend)

    def statuses(self) -> dict[str, Status]:
        return {backend: reader.status() for backend, reader in list(self.readers.items())}

    def entries(self) -> dict[str, list[RecordedOp]]:
        """Each back end's entries of the current generation of groups."""
        since_ns = self._groups.generation_ns
        return {
            backend: [entry for entry in reader.entries() if not 0 < entry.created_ns < since_ns]
            for backend, reader in list(self.readers.items())
        }
