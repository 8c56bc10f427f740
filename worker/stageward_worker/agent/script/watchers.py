"""The agent's end of the socket on which the watchers below one rank of a script report."""

import asyncio
import json
import mmap
import shutil
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from google.protobuf.json_format import ParseDict

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.stacks.reader import StackReader
from stageward_worker.interprocess.entry_points import STEP_MARKER_SUFFIX
from stageward_worker.interprocess.stack_answers import INTRODUCTION

_MOST_REPORT_BYTES = 64 << 20
_MARKER_BYTES = 8


@dataclass(frozen=True)
class Membership:
    """Where a process stands in its default process group."""

    rank: int
    size: int
    store: str
    """The port or the file at which the group has met."""
    is_as_given: bool
    """Whether these are the numbers that the agent has given. For an inner rank, that may hold by chance."""
    is_ranks_own_process: bool

    @property
    def world(self) -> tuple[str, int]:
        return self.store, self.size


@dataclass(frozen=True)
class WatcherMessage:
    """One report of a watcher, with what it says about its own process."""

    report: pb.Report
    pid: int
    is_last: bool
    parent: int | None = None
    is_saving: bool | None = None
    """None until the agent has asked."""
    loader_workers: Sequence[tuple[int, int]] = ()
    """The number and the process id of each worker of a `DataLoader` that it may be waiting for."""
    membership: Membership | None = None
    """None until it has a process group."""
    has_torch: bool = False
    needs_cold_start: bool = False
    modules: Sequence[str] = ()
    """Newly imported modules that a warm restart could import in advance."""


class WatcherHearer(Protocol):
    """Whoever wants to know what the watchers of a rank say."""

    def hear_report(self, message: WatcherMessage) -> None:
        """Take a message of the watcher that speaks for the rank."""

    def hear_inner_report(self, message: WatcherMessage) -> None:
        """Take a message of a rank that the rank has started itself."""

    def hear_inner_hang_up(self, pid: int) -> None: ...

    def hear_path(self, path: list[str]) -> None:
        """Take a new value of the script's `sys.path`."""

    def hear_hang_up(self, *, has_lost_speaker: bool) -> None: ...


class WatcherSocket:
    """Listens to the watchers below one rank, and chooses the one that speaks for it.

    A rank may be a shell with several Pythons below it. The one that has a process group speaks for it, or else the
    first. Of inner ranks, only one that is the rank's own process does.
    """

    def __init__(self, hearer: WatcherHearer, stack_reader: StackReader) -> None:
        self._hearer = hearer
        self._stack_reader = stack_reader
        self.connections = 0
        self.last_message: WatcherMessage | None = None
        """The last from any speaker, which may have gone since."""
        self._speaker: asyncio.StreamWriter | None = None
        self.has_speaker_a_group = False
        """Whether the last speaker is a member of the job's process group, and so is no mere launcher."""
        self._inner_pids: dict[asyncio.StreamWriter, int] = {}
        self._launcher_pids: set[int] = set()
        """The processes that have started ranks of their own."""
        self._closed = asyncio.Event()
        self._step_marker = memoryview(bytearray(_MARKER_BYTES)).cast("Q")

    @staticmethod
    def make_folder(scratch: Path) -> Path:
        """Make a folder for the socket that only this user can enter."""
        return Path(tempfile.mkdtemp(dir=scratch))

    def listen(self, folder: Path, tasks: asyncio.TaskGroup) -> str:
        """Return the socket's address. The folder is removed when the socket is closed."""
        address = str(folder / "s")
        with open(address + STEP_MARKER_SUFFIX, "w+b") as file:
            file.truncate(_MARKER_BYTES)
            self._step_marker = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        listener = socket.create_server(address, family=socket.AF_UNIX)
        tasks.create_task(self._serve(listener, folder))
        return address

    @property
    def has_speaker(self) -> bool:
        return self._speaker is not None

    @property
    def finished_step(self) -> int:
        return self._step_marker[0]

    def ask_about_saving(self) -> None:
        """Have the speaker and the inner ranks report at once, and say from now on whether they are saving."""
        for writer in {self._speaker, *self._inner_pids}:
            if writer:
                writer.write(b"?")

    def close(self) -> None:
        self._closed.set()

    async def _serve(self, listener: socket.socket, folder: Path) -> None:
        server = await asyncio.start_unix_server(self._converse, sock=listener, limit=_MOST_REPORT_BYTES)
        try:
            await self._closed.wait()
        finally:
            server.close()
            shutil.rmtree(folder, ignore_errors=True)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                fields = json.loads(line)
                if INTRODUCTION in fields:
                    await self._stack_reader.listen(fields[INTRODUCTION], reader, writer)
                    return
                self._take(fields, writer)
        except (ConnectionError, ValueError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            self.connections -= 1
            if writer in self._inner_pids:
                self._hearer.hear_inner_hang_up(self._inner_pids.pop(writer))
            self._hang_up(is_speaker=self._speaker is writer)

    def _take(self, fields: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        if "path" in fields:
            self._hearer.hear_path(fields["path"])
            return
        fields["report"] = ParseDict(fields["report"], pb.Report())
        if fields.get("membership"):
            fields["membership"] = Membership(**fields["membership"])
        message = WatcherMessage(**fields)
        membership = message.membership
        is_inner = membership is not None and (not membership.is_as_given or message.parent in self._launcher_pids)
        if membership and is_inner:
            self._take_inner(message, membership, writer)
            if not membership.is_ranks_own_process:
                return
        elif message.parent in self._launcher_pids:
            return
        if self._speaker is None or (membership and not self.has_speaker_a_group):
            self._speaker = writer
        if self._speaker is writer:
            self.last_message = message
            self.has_speaker_a_group = membership is not None and not is_inner
            self._hearer.hear_report(message)

    def _take_inner(self, message: WatcherMessage, membership: Membership, writer: asyncio.StreamWriter) -> None:
        self._inner_pids[writer] = message.pid
        if message.parent and not membership.is_ranks_own_process:
            self._launcher_pids.add(message.parent)
        # The speaker may be this one, or a sibling that has the rank's own numbers by chance.
        if self._speaker and self.last_message and self.last_message.parent in self._launcher_pids:
            self.has_speaker_a_group = False
            self._hang_up(is_speaker=True)
        self._hearer.hear_inner_report(message)

    def _hang_up(self, *, is_speaker: bool) -> None:
        if is_speaker:
            self._speaker = None
        self._hearer.hear_hang_up(has_lost_speaker=is_speaker)
