"""Reads the Flight Recorder of `ProcessGroupNCCL`, the back end of torch up to 2.14."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from stageward_worker.script.watcher import private_torch
from stageward_worker.script.watcher.groups import Groups
from stageward_worker.script.watcher.marks import spare_captures
from stageward_worker.script.watcher.recorders.flight import UNNAMED, Entry, FlightReader, RecordedOp, Status

_DRIVER_S = 0.4


class FirstNcclReader(FlightReader):
    """A reader that does not wait for the GPU's driver, which a full launch queue may block.

    The recorder's dump queries CUDA events, so a thread of its own makes it, without the GIL.
    Whatever the entries lack is then still known from each group's count of collectives.
    """

    def __init__(self, dump: private_torch.JsonDump, groups: Groups) -> None:
        super().__init__(dump)
        self._groups = groups
        self._requests: queue.SimpleQueue[Future[list[Entry]]] = queue.SimpleQueue()
        self._last_request: Future[list[Entry]] | None = None
        read_entries = private_torch.first_nccl_entries_without_the_gil()
        threading.Thread(target=self._serve, args=[read_entries], name="stageward recorder", daemon=True).start()

    def status(self) -> Status:
        """Add each group's count of collectives, since a group has no status before it has connected."""
        status = super().status()
        counts = tuple(group.collectives_issued() for group in self._groups.on_gpu().values())
        return status._replace(issued=status.issued + counts, finished=status.finished + counts)

    def entries(self) -> list[RecordedOp]:
        recorded = self._recorded()
        if recorded is None:
            return list(self._counted([], is_driver_blocked=True))
        entries = list(map(self._entry, recorded, _are_finished(recorded)))
        return [*entries, *self._counted(entries, is_driver_blocked=False)]

    def _recorded(self) -> list[Entry] | None:
        """Return the recorder's entries, or None while the driver is blocked."""
        if self._last_request and not self._last_request.done():
            return None
        request = self._last_request = Future()
        self._requests.put(request)
        is_done = wait([request], _DRIVER_S).done
        return request.result() if is_done else None

    def _counted(self, entries: list[RecordedOp], *, is_driver_blocked: bool) -> Iterator[RecordedOp]:
        """Yield each group's newest collective if it has no entry: it is connecting, or the entries cannot be read."""
        statuses = self._statuses()
        recorded = {(entry.group, entry.number) for entry in entries}
        for name, group in self._groups.on_gpu().items():
            number = group.collectives_issued()
            if not number or (name, number) in recorded:
                continue
            backend_id = str(getattr(group.on_gpu(), "uid", ""))
            status = statuses.get(backend_id)
            if status:
                issued, finished = status
                yield RecordedOp(name, UNNAMED, number, is_finished=issued == finished or not is_driver_blocked)
            elif number == 1:
                yield RecordedOp(name, UNNAMED, number, is_finished=False, is_connecting=True)
            else:
                yield RecordedOp(name, UNNAMED, number, is_finished=None)

    def _serve(self, read_entries: Callable[[], list[Entry]]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They have to wake the main thread.
        while request := self._requests.get():
            try:
                spare_captures()
                request.set_result(read_entries())
            except Exception as error:
                request.set_exception(error)


def _are_finished(entries: list[Entry]) -> list[bool]:
    """Return whether each has finished. Those of a batch are never updated, and end with its `coalesced` entry.

    An entry's `state` is no use: it comes from an event that may not have been recorded yet, or be another op's by now.
    """
    states: list[bool] = []
    batches: dict[object, bool] = {}
    for entry in reversed(entries):
        batch = entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]
        is_finished = bool(entry["retired"])
        if entry["profiling_name"] == "nccl:coalesced":
            batches[batch] = is_finished
        states.append(batches.get(batch, is_finished))
    return states[::-1]
