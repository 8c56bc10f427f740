"""The agent's end of the socket on which the watchers below one rank of a script report."""

import asyncio
import json
import mmap
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any, Protocol

from stageward_worker.interprocess.entry_points import STEP_MARKER_SUFFIX

_MOST_REPORT_BYTES = 64 << 20


class WatcherHearer(Protocol):
    """Whoever wants to know what the watchers of a rank say."""

    def hear_report(self, message: dict[str, Any]) -> None:
        """Take a message of the one that speaks."""

    def hear_path(self, path: list[str]) -> None:
        """Take a new value of the script's `sys.path`."""

    def hear_hang_up(self, *, has_lost_speaker: bool) -> None: ...


class WatcherSocket:
    """Lies in a folder that only this user can enter.

    A rank may be a shell with several Pythons below it. The one that has a process group speaks for it, or else the
    first. Ranks that a launcher below it has started never do.
    """

    def __init__(self, scratch: Path, hearer: WatcherHearer) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.address, self._hearer = str(self.folder / "s"), hearer
        self.connections = 0
        self.speaker: asyncio.StreamWriter | None = None
        self.nesting_warning = ""
        self._last: dict[str, Any] = {}
        """The speaker's last message."""
        self._launchers: set[int] = set()
        """The processes that have started ranks of their own."""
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

    def ask_about_saving(self) -> None:
        """Have the speaker report at once, and say from now on whether the rank is saving."""
        if self.speaker:
            self.speaker.write(b"?")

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
                self._take(json.loads(line), writer)
        except (ConnectionError, ValueError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self.connections -= 1
            self._hang_up(is_speaker=self.speaker is writer)

    def _take(self, message: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        if "path" in message:
            self._hearer.hear_path(message["path"])
        elif "nested" in message:
            self.nesting_warning = self.nesting_warning or message["nested"]
            # One of its siblings may have the rank's own number by chance, and so cannot tell that it is nested.
            self._launchers.add(message["parent"])
            self._hang_up(is_speaker=self._last.get("parent") in self._launchers)
        elif message.get("parent") not in self._launchers:
            if self.speaker is None or (message.get("has_group") and not self._last.get("has_group")):
                self.speaker = writer
            if self.speaker is writer:
                self._last = message
                self._hearer.hear_report(message)

    def _hang_up(self, *, is_speaker: bool) -> None:
        if is_speaker:
            self.speaker, self._last = None, {}
        self._hearer.hear_hang_up(has_lost_speaker=is_speaker)
