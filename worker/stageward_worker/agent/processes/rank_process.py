"""One rank's process, as its agent sees it: dead, suspended, silent or reporting."""

import asyncio
import os
import re
import signal
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import GAP_S, AwakeClock
from stageward_proto.transport import MAX_HISTORY
from stageward_worker.agent.processes.fork_client import ForkClient, ServerKind
from stageward_worker.agent.processes.shortages import ShortageWatch
from stageward_worker.agent.stacks.own_paths import OwnPaths

_MAX_LINE_BYTES = 4096
_UP_AND_DOWN = re.compile(rb"\x1b\[1?A\r?\n")
"""This comes to the same as a carriage return. It is how a bar below another is redrawn."""
_STALE_S = 1.0
"""A report of this age is no longer evidence of a hang."""


class Host(NamedTuple):
    """What a process needs of its agent."""

    clock: AwakeClock
    on_news: Callable[[], None]
    """Has the next heartbeat sent at once."""
    on_line: Callable[[pb.Assignment, str], None]
    on_standstill: Callable[[], None]
    launch: Callable[["Process"], None]
    """Has the process started, as soon as its slot is free."""
    snapshot_bytes: Callable[[str | None], int] = lambda job: 0
    """Tells what the node holds of one job's snapshots, or with None of all."""
    heartbeat_gap_s: Callable[[], float] = lambda: 0
    """Tells how far apart the node's heartbeats may be."""


class Process(ABC):
    """One launch of a rank of any kind, and what the heartbeats say about it.

    A protobuf message never frees what is copied into it, and keeps the whole of the one that it was part of. So none
    is changed in place here, and the step results are kept as bytes.
    """

    may_be_summarised = False
    """Whether its streams and its phase tell all that the coordinator needs to know while it advances."""

    def __init__(self, assignment: pb.Assignment, server: ServerKind, host: Host) -> None:
        self.assignment = assignment
        self.server = server
        self.standby: ServerKind | None = None
        """Another server to keep while this runs, for its successor."""
        self.report = pb.Report()
        """The last report from within the process."""
        self.pid = 0
        self.is_wanted = True
        self.new_fork_server = False
        self.exit_code: int | None = None
        self._host = host
        self._obstacle = pb.ProcessState.NONE
        self._handle: psutil.Process | None = None
        """Unlike `pid`, this knows when the id has been reused."""
        self._history: deque[bytes] = deque(maxlen=MAX_HISTORY)
        self._unsent_results = 0
        self._shortages = ShortageWatch(host.clock, lambda: host.snapshot_bytes(None))

        now = host.clock.now()
        self.asked_at = now
        self._heard_at = now
        self._running_at = now
        self._reaped_at = float("inf")
        self._stopped_at = -float("inf")

    def begin(self) -> None:
        """Act on the first assignment."""
        self._host.launch(self)

    @abstractmethod
    def start(self, fork_server: ForkClient, tasks: asyncio.TaskGroup) -> None:
        """Ask for the process, and start the tasks that talk to it and read its log.

        Those tasks end when the process has ended, which may be after the agent has dropped this object.
        """

    @abstractmethod
    def update(self, assignment: pb.Assignment) -> None: ...

    @abstractmethod
    def is_working(self, *, is_attached: bool) -> bool:
        """Whether an agent that is leaving still waits for it."""

    @abstractmethod
    async def read_stacks(self) -> list[pb.RankStack]:
        """Read the rank's stack, or those of the inner ranks that it has started, or raise `NoStack`."""

    def pass_on(self, signal_number: int) -> None:  # noqa: B027
        """Take a signal that asks the agent to stop. A rank that is told to stop by its assignment ignores it."""

    def hang_up(self) -> None:  # noqa: B027
        """Make sure that the process ends by itself, should the fork server that was asked ever start it."""

    @property
    def silent_s(self) -> float:
        return self._host.clock.now() - self._heard_at

    @property
    def has_succeeded(self) -> bool:
        return self.exit_code == 0

    @property
    def is_finishing(self) -> bool:
        """Whether it has to end, and is being given time to save first."""
        return False

    def wait_for(self, obstacle: "pb.ProcessState.Obstacle", *, anew: bool = False) -> None:
        if obstacle != self._obstacle or anew:
            self._obstacle = obstacle
            self._heard_at = self._host.clock.now()

    def has_started(self, pid: int) -> None:
        self.pid = pid
        self.wait_for(pb.ProcessState.NONE)
        with suppress(psutil.NoSuchProcess):
            self._handle = psutil.Process(pid)
        self.look_at_memory()

    def look_at_memory(self) -> None:
        if self.pid:
            self._shortages.look(self.pid)

    def has_ended(self, exit_code: int) -> None:
        self.look_at_memory()
        self.exit_code = exit_code

    def is_alive(self) -> bool:
        return self.exit_code is None and self._handle is not None and self._handle.is_running()

    def refuse(self, reason: str) -> None:
        """Report, in the name of a process that cannot start, that its job is at fault."""
        order = self.assignment.order
        self.report = pb.Report(
            attempt=order.attempt, kind=order.kind, failure=pb.Failure(summary=reason, refusal=True)
        )

    def kill(self) -> None:
        self.is_wanted = False
        if self._handle:
            with suppress(psutil.NoSuchProcess):
                self._handle.kill()

    def unreported_exit(self, patience_s: float) -> int | None:
        """Return the exit code if the process has ended, with all its threads, and its fork server has not said so.

        Once the server has reaped it, only the server knows the code. It has `patience_s` to tell.
        """
        if self.silent_s < GAP_S:
            return None
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if self._handle and self._handle.is_running():
                if self._handle.status() != psutil.STATUS_ZOMBIE or self._handle.num_threads() > 1:
                    return None
                wait_status = Path(f"/proc/{self.pid}/stat").read_bytes().split()[-1]
                return os.waitstatus_to_exitcode(int(wait_status))
        now = self._host.clock.now()
        self._reaped_at = min(self._reaped_at, now)
        return -signal.SIGKILL if now - self._reaped_at >= patience_s else None

    def resend_history(self) -> None:
        self._unsent_results = len(self._history)

    def stopped_s(self) -> float:
        """Look whether it is suspended, and return for how long every such look has found that."""
        now = self._host.clock.now()
        # One that holds the GIL is silent too, but the system shows it as running or sleeping.
        is_silent = self.pid and self.exit_code is None and self.silent_s > GAP_S / 2
        if not (is_silent and is_suspended(self.pid)):
            self._running_at = now
        return now - self._running_at

    def observe(self) -> pb.ProcessState:
        """Return the state for one heartbeat. Each step result is handed out only once."""
        newest_first = list(islice(reversed(self._history), self._unsent_results))
        self._unsent_results = 0
        stopped_s = self.stopped_s()
        if stopped_s:
            self._stopped_at = self._host.clock.now()
        # One that has just been resumed has had no time to report, and was not at work while it was suspended.
        awake_s = self._host.clock.now() - self._stopped_at + _STALE_S
        return pb.ProcessState(
            process=self.assignment.process,
            pid=self.pid,
            exit_code=self.exit_code,
            stopped_s=stopped_s,
            silent_s=self.silent_s if stopped_s else min(self.silent_s, awake_s),
            report=self.report,
            history=map(pb.StepResult.FromString, reversed(newest_first)),
            obstacle=self._obstacle,
            new_fork_server=self.new_fork_server,
        )

    def log(self, text: str) -> None:
        self._shortages.hear_line(text, self.report.step)
        self._host.on_line(self.assignment, OwnPaths(self.assignment).in_traceback(text))

    def _add_results(self, results: Sequence[pb.StepResult]) -> None:
        self._history.extend(result.SerializeToString() for result in results)
        self._unsent_results += len(results)

    def _take(self, report: pb.Report, results: Sequence[pb.StepResult]) -> None:
        if report.HasField("failure") and not self.report.HasField("failure"):
            self.look_at_memory()
        self._add_results(results)
        self.report = report
        self._heard_at = self._running_at = self._host.clock.now()


class Lines:
    """Cuts a stream's bytes into lines for the job's log. Of a progress bar, only the last state is kept."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._unfinished = b""

    def add(self, block: bytes) -> None:
        """Take the stream's next bytes. An empty block is its end."""
        text = self._unfinished + block
        moves = 1
        while moves:
            text, moves = _UP_AND_DOWN.subn(b"\r", text)
        *lines, unfinished = text.split(b"\n")
        # A carriage return at the very end stays, since it may be the first half of a line's ending.
        unfinished = unfinished[unfinished.rfind(b"\r", 0, -1) + 1 :]
        if unfinished and (len(unfinished) > _MAX_LINE_BYTES or not block):
            lines.append(unfinished)
            unfinished = b""
        self._unfinished = unfinished
        for line in lines:
            _, _, last_state = line.rstrip().rpartition(b"\r")
            self._on_line(last_state[:_MAX_LINE_BYTES].decode(errors="replace"))


def is_suspended(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
