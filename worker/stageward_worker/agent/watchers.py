"""The agent's end of the socket on which the watchers below one rank of a script report."""

import asyncio
import json
import mmap
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stageward_worker.entry_points import STEP_MARKER_SUFFIX

_MOST_REPORT_BYTES = 64 << 20


class WatcherSocket:
    """Lies in a folder that only this user can enter.

    A rank may be a shell with several Pythons below it. The one that has a process group speaks for it, or else the
    first.
    """

    def __init__(self, scratch: Path, on_message: Callable[[dict[str, Any] | None], None]) -> None:
        """`on_message` gets each message of the one that speaks, and None when any has hung up."""
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.address, self._on_message = str(self.folder / "s"), on_message
        self.connections = 0
        self.speaker: object = None
        self._has_group = False
        self._closed = asyncio.Event()
        self._marker = memoryview(bytearray(8)).cast("Q")
        self._listener = socket.socket(socket.AF_UNIX)

    def listen(self, tasks: asyncio.TaskGroup) -> None:
        with open(self.address + STEP_MARKER_SUFFIX, "w+b") as file:
            file.truncate(8)
            self._marker = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        self._listener.bind(self.address)
        self._listener.listen()
        tasks.create_task(self._serve())

    @property
    def finished_step(self) -> int:
        return self._marker[0]

    def close(self) -> None:
        self._closed.set()

    async def _serve(self) -> None:
        server = await asyncio.start_unix_server(self._converse, sock=self._listener, limit=_MOST_REPORT_BYTES)
        try:
            await self._closed.wait()
        finally:
            server.close()
            shutil.rmtree(self.folder, ignore_errors=True)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                message = json.loads(line)
                if self.speaker is None or (message.get("has_group") and not self._has_group):
                    self.speaker = writer
                if self.speaker is writer:
                    self._has_group = message.get("has_group", False)
                    self._on_message(message)
        except (ConnectionError, ValueError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self.connections -= 1
            if self.speaker is writer:
                self.speaker, self._has_group = None, False
            self._on_message(None)
