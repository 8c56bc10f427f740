"""One rank's process, as its agent sees it: dead, suspended, silent or reporting."""

import asyncio
import os
import signal
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import psutil

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import GAP_S, AwakeClock
from stageward_proto.transport import MAX_HISTORY
from stageward_worker.agent.fork_client import ForkClient
from stageward_worker.snapshots.slots import Slots, memory_file
from stageward_worker.step_marker import StepMarker

_LENGTH = struct.Struct("!i")  # The framing of `multiprocessing.connection`, which the rank uses.
_MAX_LINE_BYTES = 4096


class RankProcess:
    """Passes assignments to one launch of a rank, and collects its reports and log lines for the heartbeats.

    A protobuf message never frees what is copied into it, and keeps the whole of the one that it was part of. So none
    is changed in place here, and the step results are kept as bytes.
    """

    def __init__(
        self,
        assignment: pb.Assignment,
        host: str,
        slots: Slots,
        clock: AwakeClock,
        on_news: Callable[[], None],
        on_line: Callable[[pb.Assignment, str], None],
    ) -> None:
        self.assignment, self._host, self._slots = assignment, host, slots
        self.report = pb.Report()
        self.pid, self.is_wanted, self.new_fork_server = 0, True, False
        self.exit_code: int | None = None
        self._obstacle = pb.ProcessState.NONE
        self._system: psutil.Process | None = None
        """A handle that knows when its id has been reused."""
        self._clock, self._on_news, self._on_line = clock, on_news, on_line
        self._heard_at = self._running_at = self.asked_at = clock.now()
        self._orders: asyncio.Queue[pb.Assignment] = asyncio.Queue()
        self._history: deque[bytes] = deque(maxlen=MAX_HISTORY)
        self._unsent, self._timeline_json = 0, ""
        self._marker: StepMarker | None = None
        self._control: socket.socket | None = None

    @property
    def silent_s(self) -> float:
        return self._clock.now() - self._heard_at

    def wait_for(self, obstacle: "pb.ProcessState.Obstacle") -> None:
        if obstacle != self._obstacle:
            self._obstacle, self._heard_at = obstacle, self._clock.now()

    def start(self, fork_server: ForkClient, tasks: asyncio.TaskGroup) -> None:
        """Ask for the process, and start the tasks that talk to it and read its log.

        Those tasks end when the process has ended, which may be after the agent has dropped this object.
        """
        self.wait_for(pb.ProcessState.FORK_SERVER)
        self.asked_at, self._orders = self._clock.now(), asyncio.Queue()
        self._orders.put_nowait(self.assignment)
        (self._control, their_control), (log, their_log) = socket.socketpair(), os.pipe()
        tasks.create_task(self._converse(self._control, self._orders))
        tasks.create_task(self._read_log(log))
        with their_control, open(their_log, "wb"), open(memory_file(), "rb") as marker:
            self._marker = StepMarker(marker.fileno())
            descriptors = [their_control.fileno(), their_log, marker.fileno(), *self._slots.descriptors]
            fork_server.spawn(self.assignment.process, self._host, descriptors, self.assignment.launcher)

    def has_started(self, pid: int) -> None:
        self.pid = pid
        self.wait_for(pb.ProcessState.NONE)
        with suppress(psutil.NoSuchProcess):
            self._system = psutil.Process(pid)

    def refuse(self, reason: str) -> None:
        """Report, in the name of a process that cannot start, that its job is at fault."""
        order = self.assignment.order
        self.report = pb.Report(
            attempt=order.attempt, kind=order.kind, failure=pb.Failure(summary=reason, refusal=True)
        )

    def hang_up(self) -> None:
        """Make sure that the process ends by itself, should the fork server that was asked ever start it."""
        if self._control:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)

    def kill(self) -> None:
        self.is_wanted = False
        if self._system:
            with suppress(psutil.NoSuchProcess):
                self._system.kill()

    def unreported_exit(self) -> int | None:
        """Return the exit code if the process has ended, with all its threads, and its fork server has not said so."""
        if self.silent_s < GAP_S:
            return None
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if self._system and self._system.is_running():
                if self._system.status() != psutil.STATUS_ZOMBIE or self._system.num_threads() > 1:
                    return None
                return os.waitstatus_to_exitcode(int(Path(f"/proc/{self.pid}/stat").read_bytes().split()[-1]))
        return -signal.SIGKILL

    def update(self, assignment: pb.Assignment) -> None:
        if assignment != self.assignment:
            self.assignment = assignment
            self._orders.put_nowait(assignment)

    def resend_history(self) -> None:
        self._unsent = len(self._history)

    def observe(self) -> pb.ProcessState:
        """Return the state for one heartbeat. Each step result and each timeline is handed out only once."""
        now = self._clock.now()
        # One that holds the GIL is silent too, but the system shows it as running or sleeping.
        if not (self.pid and self.exit_code is None and self.silent_s > GAP_S / 2 and is_suspended(self.pid)):
            self._running_at = now
        state = pb.ProcessState(
            process=self.assignment.process,
            pid=self.pid,
            exit_code=self.exit_code,
            stopped_s=now - self._running_at,
            silent_s=self.silent_s,
            report=self.report,
            history=map(pb.StepResult.FromString, reversed(list(islice(reversed(self._history), self._unsent)))),
            timeline_json=self._timeline_json,
            obstacle=self._obstacle,
            new_fork_server=self.new_fork_server,
        )
        self._unsent, self._timeline_json = 0, ""
        if self._marker and (step := self._marker.read(self.report.attempt)):
            state.report.step = step
        return state

    def log(self, text: str) -> None:
        self._on_line(self.assignment, text)

    async def _converse(self, control: socket.socket, orders: asyncio.Queue[pb.Assignment]) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=control)

        async def pass_on_orders() -> None:
            while True:
                message = (await orders.get()).SerializeToString()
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
        before = _milestones(self.report)
        self._history.extend(result.SerializeToString() for result in report.history)
        self._unsent += len(report.history)
        self._timeline_json, report.timeline_json = report.timeline_json or self._timeline_json, ""
        report.ClearField("history")
        self.report = report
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
            self.log(line[:_MAX_LINE_BYTES].decode(errors="replace").rstrip())


def is_suspended(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _milestones(report: pb.Report) -> object:
    """Return the parts of a report whose change the coordinator should hear of at once."""
    return (
        report.attempt,
        report.kind,
        report.done,
        report.HasField("failure"),
        report.HasField("resumed_step"),
        report.HasField("replay_mismatch"),
        report.result.commit.attempt,
        bool(report.link_error),
    )
