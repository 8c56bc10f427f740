"""Keeps a node's processes as the coordinator wants them, and tells it how they are."""

import asyncio
import os
import uuid
from collections import deque
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import HEARTBEAT_INTERVAL_S, AwakeClock, wait_at_most
from stageward_worker.agent.checks import PeerWatch, first_problem
from stageward_worker.agent.fork_client import ForkClient
from stageward_worker.agent.keeper import Keeper
from stageward_worker.agent.launcher import Launcher
from stageward_worker.agent.link import Link
from stageward_worker.agent.processes import RankProcess
from stageward_worker.agent.stacks import NoStack, read_stack
from stageward_worker.agent.uploads import Uploads

_BACKLOG_LINES = 2000


@dataclass(frozen=True)
class NodeSettings:
    """What the operator chooses about a node when starting its agent."""

    name: str
    slots: int | None = None
    """How many ranks the node may run. If None: one for each GPU, or for each core if there is no GPU."""
    address: str | None = None
    """Where this node's ranks listen. If None: the address by which the node reaches the coordinator."""


class Agent:
    """Starts and kills rank processes to match the coordinator's assignments, and sends heartbeats about them."""

    def __init__(self, settings: NodeSettings, fork_server: ForkClient, link: Link) -> None:
        self._settings, self._fork_server, self._link = settings, fork_server, link
        self._clock = AwakeClock()
        self._processes: dict[str, RankProcess] = {}
        self._started: deque[str] = deque(maxlen=10_000)
        """The recent launches, so that a stale assignment cannot start one of them a second time."""
        self._news = asyncio.Event()
        """Set to send the next heartbeat at once."""
        self._stacks: dict[str, str] = {}
        self._lines: deque[pb.LogLine] = deque(maxlen=_BACKLOG_LINES)
        self._uploads = Uploads(fork_server.scratch)
        self._keeper, self._peers = Keeper(), PeerWatch(self._clock, self._news.set)
        self._asked_check, self._check = "", pb.SelfCheck()
        self._leaving = False

    async def run(self) -> None:
        gpus, cores = (await self._fork_server.news())["gpus"], len(os.sched_getaffinity(0))
        self._node = pb.Node(
            name=self._settings.name,
            instance=uuid.uuid4().hex,
            address=self._settings.address or "",
            slots=self._settings.slots or gpus or cores,
            gpus=gpus,
            cores=cores,
            threads=int(threads) if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0,
        )
        with closing(self._keeper):
            async with asyncio.TaskGroup() as self._tasks:
                self._launcher = Launcher(self._fork_server, self._clock, self._tasks, self._news.set)
                self._tasks.create_task(self._launcher.run())
                await self._link.keep_attached(self._node, self._heartbeats, self._obey, self._keeper.listen)

    async def wind_down(self) -> None:
        """Have the ranks save and stop, and return when they have."""
        self._leaving = True
        for process in self._processes.values():
            process.update(self._adjusted(process.assignment))
        self._news.set()
        while any(self._is_working(process) for process in self._processes.values()):
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    def _is_working(self, process: RankProcess) -> bool:
        """Whether `wind_down` waits for this rank. One that has finished training counts only while attached."""
        report = process.report
        finished = report.done and report.kind == pb.Order.TRAIN
        return process.exit_code is None and (self._link.attached or not finished)

    async def _heartbeats(self) -> AsyncIterator[pb.Heartbeat]:
        """Yield the heartbeats for a stream that the coordinator has just accepted.

        The first repeats each rank's recent step results, which the last stream may have lost.
        """
        for process in self._processes.values():
            process.resend_history()
        while True:
            heartbeat = pb.Heartbeat(
                processes=[process.observe() for process in self._processes.values()],
                stacks=self._stacks,
                lines=self._lines,
                leaving=self._leaving,
                snapshots=self._keeper.held(),
                peers=self._peers.states(),
                self_check=self._check,
            )
            self._news.clear()
            self._stacks.clear()
            self._lines.clear()
            yield heartbeat
            await wait_at_most(self._news, HEARTBEAT_INTERVAL_S)

    def _obey(self, instruction: pb.Instruction) -> None:
        if instruction.HasField("assignments"):
            self._reconcile(instruction.assignments)
        elif instruction.HasField("upload"):
            self._uploads.add(instruction.upload)
        elif process := self._processes.get(instruction.read_stack):
            self._tasks.create_task(self._send_stack(process))

    def _reconcile(self, assignments: pb.Assignments) -> None:
        """Make the node match `assignments`, which list every process that should exist on it."""
        wanted = {assignment.process: assignment for assignment in assignments.processes}
        for unwanted in self._processes.keys() - wanted.keys():
            self._launcher.kill(self._processes.pop(unwanted))
        self._keeper.key = assignments.peer_key
        self._keeper.keep_only(dict(assignments.snapshots_from), {(each.job, each.rank) for each in wanted.values()})
        self._uploads.keep_only({assignment.job for assignment in wanted.values()})
        self._peers.watch(dict(assignments.watched_peers))
        if assignments.self_check not in ("", self._asked_check):
            self._asked_check = assignments.self_check
            self._tasks.create_task(self._check_self(assignments.self_check))
        for name, assignment in wanted.items():
            if name in self._processes:
                self._processes[name].update(self._adjusted(assignment))
            else:
                self._start(self._adjusted(assignment))

    def _start(self, assignment: pb.Assignment) -> None:
        slots = self._keeper.slots_of(assignment.job, assignment.rank)
        process = RankProcess(assignment, self._node.address, slots, self._clock, self._news.set, self._log)
        self._processes[assignment.process] = process
        if assignment.process in self._started:
            # The assignment is stale: this launch ran before and was killed, so report it as killed.
            process.exit_code = -9
            return
        self._started.append(assignment.process)
        self._launcher.start(process)

    def _adjusted(self, assignment: pb.Assignment) -> pb.Assignment:
        """Return the assignment with what only the agent knows: where the uploaded code is, and if it is leaving."""
        code_folder = str(self._uploads.folders.get(assignment.job, ""))
        adjusted = pb.Assignment(stop=self._leaving, code_folder=code_folder, peer_key=self._keeper.key)
        adjusted.MergeFrom(assignment)
        return adjusted

    def _log(self, assignment: pb.Assignment, text: str) -> None:
        self._lines.append(pb.LogLine(job=assignment.job, rank=assignment.rank, text=text))

    async def _send_stack(self, process: RankProcess) -> None:
        try:
            stack = await read_stack(process.pid)
        except NoStack as cause:
            stack = f"No stack: {cause}"
        self._stacks[process.assignment.process] = stack
        self._news.set()

    async def _check_self(self, id: str) -> None:
        self._check = pb.SelfCheck(id=id, problem=await asyncio.to_thread(first_problem, self._node.gpus))
