"""Chooses the reader for each back end that the script uses."""

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.groups import FIRST_NCCL, Groups
from stageward_worker.script.watcher.recorders.first_nccl import FirstNcclReader
from stageward_worker.script.watcher.recorders.flight import GLOO, FlightReader, HookReader, RecordedOp, Status


class Recorders:
    """The readers of the back ends that the script uses, by their names."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.readers: dict[str, FlightReader] = {}

    def install(self) -> None:
        self.readers[GLOO] = FlightReader(private_torch.gloo_dump())

    def add(self, backend: str) -> None:
        """Add the reader for a back end on GPUs. One that this torch does not record gets none."""
        is_installed = GLOO in self.readers
        if backend in self.readers or not is_installed:
            return
        own_dump = private_torch.first_nccl_dump() if backend == FIRST_NCCL else None
        hooked_dump = private_torch.hooked_dump(backend)
        if own_dump:
            self.readers[backend] = FirstNcclReader(own_dump, self._groups)
        elif hooked_dump:
            self.readers[backend] = HookReader(hooked_dump, backend)

    def statuses(self) -> dict[str, Status]:
        return {backend: reader.status() for backend, reader in list(self.readers.items())}

    def entries(self) -> dict[str, list[RecordedOp]]:
        """Return each back end's entries of the current generation of groups."""
        since_ns = self._groups.generation_ns
        return {
            backend: [entry for entry in reader.entries() if not 0 < entry.created_ns < since_ns]
            for backend, reader in list(self.readers.items())
        }
