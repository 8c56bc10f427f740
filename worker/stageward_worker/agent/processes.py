"""One rank's process, as its agent sees it: dead, suspended, silent or reporting."""

import asyncio
import ctypes
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import islice

import psutil

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import GAP_S, AwakeClock
from stageward_proto.transport import MAX_HISTORY
from stageward_worker.agent.fork_client import ForkClient
from stageward_worker.step_marker import StepMarker

_LENGTH = struct.Struct("!i")  # The framing of `multiprocessing.connection`, which the rank uses.
_MAX_LINE_BYTES = 4096
_MFD_CLOEXEC = 1


class RankProcess:
    """Passes assignments to one launch of a rank, and collects its reports and log lines for the heartbeats."""

    def __init__(
        self,
        assignment: pb.Assignment,
        clock: AwakeClock,
        on_news: Callable[[], None],
        on_line: Callable[[pb.Assignment, str], None],
    ) -> None:
        self.assignment = assignment
        self.state = pb.ProcessState(process=assignment.process)
        self._clock, self._on_news, self._on_line = clock, on_news, on_line
        self._heard_at = self._running_at = clock.now()
        self._orders: asyncio.Queue[pb.Assignment] = asyncio.Queue()
        self._orders.put_nowait(assignment)
        self._history: deque[pb.StepResult] = deque(maxlen=MAX_HISTORY)
        self._unsent, self._timeline_json = 0, ""
        self._marker: StepMarker | None = None

    @property
    def alive(self) -> bool:
        return not self.state.HasField("exit_code")

    def start(
        self, fork_server: ForkClient, host: str, snapshot_files: Sequence[int], tasks: asyncio.TaskGroup
    ) -> None:
        """Spawn the rank, and start the tasks that talk to it and read its log.

        Those tasks end when the process has ended, which may be after the agent has dropped this object.
        """
        (control, their_control), (log, their_log) = socket.socketpair(), os.pipe()
        with their_control, open(their_log, "wb"), open(memory_file(), "rb") as marker:
            self._marker = StepMarker(marker.fileno())
            descriptors = [their_control.fileno(), their_log, marker.fileno(), *snapshot_files]
            fork_server.spawn(self.assignment.process, host, descriptors, self.assignment.launcher)
        tasks.create_task(self._converse(control))
        tasks.create_task(self._read_log(log))

    def update(self, assignment: pb.Assignment) -> None:
        if assignment != self.assignment:
            self.assignment = assignment
            self._orders.put_nowait(assignment)

    def resend_history(self) -> None:
        self._unsent = len(self._history)

    def observe(self) -> pb.ProcessState:
        """Return the state for one heartbeat. Each step result and each timeline is handed out only once."""
        self.state.ClearField("history")
        self.state.history.extend(reversed(list(islice(reversed(self._history), self._unsent))))
        self._unsent, self.state.timeline_json, self._timeline_json = 0, self._timeline_json, ""
        if self._marker and (step := self._marker.read(self.state.report.attempt)):
            self.state.report.step = step
        now = self._clock.now()
        self.state.silent_s = now - self._heard_at
        if not (self.alive and self.state.silent_s > GAP_S / 2 and self._is_suspended()):
            self._running_at = now
        self.state.stopped_s = now - self._running_at
        return self.state

    def _is_suspended(self) -> bool:
        """Whether the system has stopped the process. One that holds the GIL is silent too, but runs or sleeps."""
        with suppress(psutil.NoSuchProcess):
            return bool(self.state.pid) and psutil.Process(self.state.pid).status() in _SUSPENDED
        return False

    async def _converse(self, control: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=control)

        async def pass_on_orders() -> None:
            while True:
                message = (await self._orders.get()).SerializeToString()
                writer.write(_LENGTH.pack(len(message)) + message)

        passing = asyncio.create_task(pass_on_orders())
        try:
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                self._hear(pb.Report.FromString(await reader.readexactly(length)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            passing.cancel()
            writer.close()

    def _hear(self, report: pb.Report) -> None:
        before = _milestones(self.state.report)
        self._history.extend(report.history)
        self._unsent += len(report.history)
        self._timeline_json, report.timeline_json = report.timeline_json or self._timeline_json, ""
        report.ClearField("history")
        self.state.report.CopyFrom(report)
        self._heard_at = self._running_at = self._clock.now()
        if _milestones(report) != before:
            self._on_news()

    async def _read_log(self, descriptor: int) -> None:
        reader = asyncio.StreamReader()
        pipe = os.fdopen(descriptor, "rb", buffering=0)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        with closing(transport):
            rest = b""
            while block := await reader.read(1 << 16):
                *lines, rest = (rest + block).split(b"\n")
                if len(rest) > _MAX_LINE_BYTES:
                    lines, rest = [*lines, rest], b""
                self._log(lines)
            self._log([rest] if rest else [])

    def _log(self, lines: list[bytes]) -> None:
        for line in lines:
            self._on_line(self.assignment, line[:_MAX_LINE_BYTES].decode(errors="replace").rstrip())


_SUSPENDED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def memory_file() -> int:
    """Create an anonymous file in memory. This calls the C library, as conda's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"stageward", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _milestones(report: pb.Report) -> object:
    """Return the parts of a report whose change the coordinator should hear of at once."""
    return (
        report.attempt,
        report.kind,
        report.done,
        report.HasField("failure"),
        report.HasField("resumed_step"),
        report.HasField("replay_mismatch"),
    )
