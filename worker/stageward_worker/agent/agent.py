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
from stageward_worker.agent.processes import Host, Process
from stageward_worker.agent.ranks import RankProcess
from stageward_worker.agent.scripts import OwnLaunch, ScriptHost, ScriptProcess
from stageward_worker.agent.stacks import NoStack
from stageward_worker.agent.uploads import Uploads

_BACKLOG_LINES = 5000
_WIND_DOWN_POLL_S = 0.02


@dataclass(frozen=True)
class NodeSettings:
    """What the operator chooses about a node when starting its agent."""

    name: str
    slots: int | None = None
    """How many ranks the node may run. If None: one for each GPU, or for each core if there is no GPU."""
    address: str | None = None
    """Where this node's ranks listen. If None: the address by which the node reaches the coordinator."""
    gpus: int | None = None
    """If None: as many as the fork server counts."""
    own_launch: OwnLaunch | None = None


class Agent:
    """Starts and kills rank processes to match the coordinator's assignments, and sends heartbeats about them."""

    def __init__(self, settings: NodeSettings, fork_server: ForkClient, link: Link) -> None:
        self._settings, self._fork_server, self._link = settings, fork_server, link
        self._clock = AwakeClock()
        self._processes: dict[str, Process] = {}
        self._ending: list[Process] = []
        """Those that are no longer wanted, and are still writing their last output."""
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
        counted, cores = (await self._fork_server.news())["gpus"], len(os.sched_getaffinity(0))
        gpus = self._settings.gpus or counted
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
                self._scripts = ScriptHost(self._node, self._launcher, self._settings.own_launch, {})
                self._tasks.create_task(self._launcher.run())
                await self._link.keep_attached(self._node, self._heartbeats, self._obey, self._keeper.listen)

    async def wind_down(self) -> None:
        """Have the ranks save and stop, and return when they have."""
        self._leaving = True
        for process in self._processes.values():
            process.update(self._adjusted(process.assignment))
        self._news.set()
        while any(p.is_working(is_attached=self._link.attached) for p in (*self._processes.values(), *self._ending)):
            await asyncio.sleep(_WIND_DOWN_POLL_S)

    def pass_on(self, signal: int) -> None:
        """Send a signal to the ranks of scripts, as a request to stop."""
        for process in self._processes.values():
            if isinstance(process, ScriptProcess):
                process.stop(signal)
        self._news.set()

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
            self._ending.append(process := self._processes.pop(unwanted))
            self._launcher.kill(process)
            process.is_wanted = False
        self._ending = [process for process in self._ending if process.is_working(is_attached=False)]
        self._keeper.key = assignments.peer_key
        self._keeper.keep_only(dict(assignments.snapshots_from), {(each.job, each.rank) for each in wanted.values()})
        self._uploads.keep_only(jobs := {assignment.job for assignment in wanted.values()})
        self._scripts.warm_starts = {id: warm for id, warm in self._scripts.warm_starts.items() if id in jobs}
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
        host = Host(self._clock, self._news.set, self._log)
        if is_script := assignment.launcher == pb.SCRIPT:
            process: Process = ScriptProcess(assignment, self._scripts, host)
        else:
            process = RankProcess(
                assignment, self._node.address, self._keeper.slots_of(assignment.job, assignment.rank), host
            )
        self._processes[assignment.process] = process
        if assignment.process in self._started:
            # The assignment is stale: this launch ran before and was killed, so report it as killed.
            process.has_ended(-9)
            return
        self._started.append(assignment.process)
        if is_script:
            process.update(assignment)  # It starts only on the order to train.
        else:
            self._launcher.start(process)

    def _adjusted(self, assignment: pb.Assignment) -> pb.Assignment:
        """Return the assignment with what only the agent knows: where the uploaded code is, and if it is leaving."""
        code_folder = str(self._uploads.folders.get(assignment.job, ""))
        adjusted = pb.Assignment(stop=self._leaving, code_folder=code_folder, peer_key=self._keeper.key)
        adjusted.MergeFrom(assignment)
        return adjusted

    def _log(self, assignment: pb.Assignment, text: str) -> None:
        self._lines.append(pb.LogLine(job=assignment.job, rank=assignment.rank, text=text))

    async def _send_stack(self, process: Process) -> None:
        try:
            stack = await process.read_stack()
        except NoStack as cause:
            stack = f"No stack: {cause}"
        self._stacks[process.assignment.process] = stack
        self._news.set()

    async def _check_self(self, id: str) -> None:
        self._check = pb.SelfCheck(id=id, problem=await asyncio.to_thread(first_problem, self._node.gpus))
