"""One rank of a pipeline job, as its agent talks to it."""

import asyncio
import json
import math
import os
import socket
import struct
from contextlib import closing, suppress

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import STANDSTILL_S
from stageward_worker.agent.processes.fork_client import ForkClient, ServerKind
from stageward_worker.agent.processes.rank_process import Host, Lines, Process
from stageward_worker.agent.stacks.reader import MOST_ANSWER_BYTES, StackReader
from stageward_worker.agent.stacks.threads import as_messages, mark_users_own, of_pipeline_rank
from stageward_worker.interprocess.entry_points import FORK_SERVER, THREAD_ROLES
from stageward_worker.interprocess.stack_answers import INTRODUCTION
from stageward_worker.interprocess.step_marker import StepMarker
from stageward_worker.snapshots.slots import Slots, memory_file

_LENGTH = struct.Struct("!i")  # The framing of `multiprocessing.connection`, which the rank uses.
_EARLY_S = 1.0
"""For how long a standstill is worth extra heartbeats."""
_READ_LATE = ("NCCL_", "TORCH_NCCL_")
"""Nothing reads these variables before a rank connects."""


class RankProcess(Process):
    """Passes assignments to one launch of a rank, and collects its reports and log lines for the heartbeats."""

    may_be_summarised = True

    def __init__(self, assignment: pb.Assignment, address: str, slots: Slots, host: Host) -> None:
        variables = sorted(assignment.job_environment.items())
        read_at_start = tuple((name, value) for name, value in variables if not name.startswith(_READ_LATE))
        super().__init__(assignment, ServerKind(FORK_SERVER, read_at_start), host)
        self._address = address
        self._slots = slots
        self._orders: asyncio.Queue[pb.Assignment] = asyncio.Queue()
        self._timeline_json = ""
        self._snapshot_bytes: dict[int, int] = {}
        self._marker: StepMarker | None = None
        self._control: socket.socket | None = None
        self._stack_reader = StackReader()

    def start(self, fork_server: ForkClient, tasks: asyncio.TaskGroup) -> None:
        self.wait_for(pb.ProcessState.FORK_SERVER)
        self.asked_at = self._host.clock.now()
        self._orders = asyncio.Queue()
        self._orders.put_nowait(self.assignment)
        self._control, their_control = socket.socketpair()
        stacks, their_stacks = socket.socketpair()
        log, their_log = os.pipe()
        tasks.create_task(self._converse(self._control, self._orders))
        tasks.create_task(self._read_log(log))
        tasks.create_task(self._hear_stacks(stacks))
        with their_control, their_stacks, open(their_log, "wb"), open(memory_file(), "rb") as marker:
            self._marker = StepMarker(marker.fileno())
            descriptors = [their_control.fileno(), their_stacks.fileno(), their_log, marker.fileno()]
            descriptors += self._slots.descriptors
            launcher = self.assignment.launcher
            fork_server.spawn(self.assignment.process, descriptors, host=self._address, launcher=launcher)

    def update(self, assignment: pb.Assignment) -> None:
        if assignment != self.assignment:
            self.assignment = assignment
            self._orders.put_nowait(assignment)

    def is_working(self, *, is_attached: bool) -> bool:
        """While the coordinator is there, even a dead rank counts, as its snapshots may be needed to save the job."""
        finished = self.report.done and self.report.kind == pb.Order.TRAIN
        return self.is_wanted and (is_attached or (self.exit_code is None and not finished))

    async def read_stacks(self) -> list[pb.RankStack]:
        threads = of_pipeline_rank(await self._stack_reader.threads_of(self.pid), THREAD_ROLES)
        return [pb.RankStack(threads=await as_messages(threads))]

    def hang_up(self) -> None:
        if self._control:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)

    def observe(self) -> pb.ProcessState:
        """Add the newest timeline, which is handed out only once, and the step that the marker shows."""
        state = super().observe()
        state.timeline_json = self._timeline_json
        self._timeline_json = ""
        step = self._marker.read(self.report.attempt) if self._marker else 0
        if step:
            state.report.step = step
        self._shortages.explain(state)
        return state

    async def _converse(self, control: socket.socket, orders: asyncio.Queue[pb.Assignment]) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=control)

        async def pass_on_orders() -> None:
            while True:
                message = self._with_snapshot_bytes(await orders.get()).SerializeToString()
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

    def _with_snapshot_bytes(self, assignment: pb.Assignment) -> pb.Assignment:
        """Add what the node holds of the job. That is measured once for an attempt, as a changed order aborts it."""
        order = assignment.order
        if order.kind != pb.Order.TRAIN:
            return assignment
        if order.attempt not in self._snapshot_bytes:
            self._snapshot_bytes = {order.attempt: self._host.snapshot_bytes(assignment.job)}
        completed = pb.Assignment()
        completed.CopyFrom(assignment)
        completed.order.memory.snapshot_bytes = self._snapshot_bytes[order.attempt]
        return completed

    def _hear(self, report: pb.Report) -> None:
        before = _milestones(self.report)
        self._timeline_json = report.timeline_json or self._timeline_json
        report.timeline_json = ""
        mark_users_own(report.failure.frames)
        keep_link_samples(report, self.report, self._host.heartbeat_gap_s())
        self._take(report, report.history)
        report.ClearField("history")
        if _milestones(report) != before:
            self._host.on_news()
        elif has_begun_to_wait(report):
            self._host.on_standstill()

    async def _hear_stacks(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MOST_ANSWER_BYTES)
        with closing(writer), suppress(ConnectionError, ValueError):  # It may end before it has introduced itself.
            introduction = json.loads(await reader.readline())
            await self._stack_reader.listen(introduction[INTRODUCTION], reader, writer)

    async def _read_log(self, descriptor: int) -> None:
        reader = asyncio.StreamReader()
        pipe = os.fdopen(descriptor, "rb", buffering=0)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        with closing(transport):
            lines = Lines(self.log)
            while block := await reader.read(1 << 16):
                lines.add(block)
            lines.add(b"")


def has_begun_to_wait(report: pb.Report) -> bool:
    running = [position for position in report.streams if position.started != position.finished]
    is_waiting = bool(running) and not any(position.computes for position in running)
    if not is_waiting:
        return False
    still_s = min(position.age_s for position in report.streams)
    return STANDSTILL_S <= still_s < _EARLY_S


def keep_link_samples(report: pb.Report, earlier: pb.Report, for_s: float) -> None:
    """Add the samples of an earlier report that the rank has dropped, and that are at most about `for_s` old.

    A link is timed from a step that the reports of both its ends have, and their heartbeats may be that far apart.
    """
    steps = [sample.step for sample in report.pace.link_samples]
    if not (steps and report.result.seconds and report.attempt == earlier.attempt):
        return
    wanted = range(max(steps) - math.ceil(for_s / report.result.seconds), min(steps))
    report.pace.link_samples.extend(sample for sample in earlier.pace.link_samples if sample.step in wanted)


def _milestones(report: pb.Report) -> object:
    """Return the parts of a report whose change the coordinator should hear of at once."""
    return (
        report.attempt,
        report.kind,
        report.done,
        report.HasField("failure"),
        report.HasField("resumed_step"),
        report.result.commit.attempt,
        bool(report.link_error),
    )
