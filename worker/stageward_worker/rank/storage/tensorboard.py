"""Writes the metrics as TensorBoard's events.

The library's own writers use a thread, which would lose the last steps of a killed rank and hide a full disk.
"""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from stageward_worker.extras import require
from stageward_worker.rank.storage.output import write_whole


def check_tensorboard() -> None:
    require("tensorboard", "'tensorboard: true'", "tensorboard")


class EventFile:
    """One process's file of events. What finds no room on the disk waits for the next `write`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._unwritten = io.BytesIO()
        self._last_step = 0

    def add(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Turn lines of the metrics into events for the next `write`. Steps that were added before are left out."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        lines = [line for line in lines if line["step"] > self._last_step]
        if not lines:
            return
        self._last_step = lines[-1]["step"]
        events = [{"step": line["step"], "summary": {"value": list(_scalars(line))}} for line in lines]
        is_start_of_file = self._file is None and self._unwritten.tell() == 0
        if is_start_of_file:
            # A start makes TensorBoard drop what an earlier job has recorded of this step and later ones.
            start = {"step": lines[0]["step"], "session_log": {"status": "START"}}
            events = [{"file_version": "brain.Event:2"}, start, *events]
        for event in events:
            RecordWriter(self._unwritten).write(Event(wall_time=time.time(), **event).SerializeToString())

    def write(self) -> None:
        data = self._unwritten.getvalue()
        if not data:
            return
        self._folder.mkdir(exist_ok=True)
        if self._file is None:
            path = self._folder / f"events.out.tfevents.{time.time():.6f}"
            self._file = path.open("ab", buffering=0)
        write_whole(self._file, data)
        self._unwritten = io.BytesIO()


def _scalars(line: Mapping[str, Any], prefix: str = "") -> Iterator[dict[str, Any]]:
    for key, value in line.items():
        if isinstance(value, Mapping):
            yield from _scalars(value, f"{key}/")
        elif value is not None and key != "step":
            yield {"tag": prefix + key, "simple_value": value}
