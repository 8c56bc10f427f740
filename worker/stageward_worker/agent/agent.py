"""Keeps a node's processes as the coordinator wants them, and tells it how they are."""

import asyncio
import json
import os
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_worker.agent.checks import PeerWatch, first_problem
from stageward_worker.agent.keeper import Keeper
from stageward_worker.agent.link.backlog import Backlog
from stageward_worker.agent.link.pace import Pace
from stageward_worker.agent.link.stream import Link
from stageward_worker.agent.link.uploads import Uploads
from stageward_worker.agent.pipeline_rank import RankProcess
from stageward_worker.agent.processes.fork_client import ForkClient
from stageward_worker.agent.processes.launcher import Launcher
from stageward_worker.agent.processes.orphans import Orphans
from stageward_worker.agent.processes.rank_process import Host, Process
from stageward_worker.agent.processes.stacks import NoStack
from stageward_worker.agent.script.process import OwnLaunch, ScriptHost, ScriptProcess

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
        self._pace = Pace()
        self._stacks: dict[str, str] = {}
        self._backlog = Backlog()
        self._uploads = Uploads(fork_server.scratch, link, lambda: self._reconcile(self._assignments))
        self._assignments = pb.Assignments()
        self._orphans = Orphans(self._clock, self._end)
        self._keeper, self._peers = Keeper(), PeerWatch(self._clock, self._pace.hurry)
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
            processors=_processors(),
            threads=int(threads) if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0,
        )
        with closing(self._keeper):
            async with asyncio.TaskGroup() as self._tasks:
                self._launcher = Launcher(self._fork_server, self._clock, self._tasks, self._pace.hurry)
                self._scripts = ScriptHost(self._node, self._launcher, self._settings.own_launch, {})
                self._tasks.create_task(self._launcher.run())
                await self._link.keep_attached(
                    self._node, self._heartbeats, self._obey, self._keeper.listen, self._jobs
                )

    async def wind_down(self) -> None:
        """Have the ranks save and stop, and return when they have."""
        self._leaving = True
        for process in self._processes.values():
            process.update(self._adjusted(process.assignment))
        self._pace.hurry()
        while self._orphans.deadlines or any(
            p.is_working(is_attached=self._link.attached) for p in (*self._processes.values(), *self._ending)
        ):
            self._orphans.look()
            await asyncio.sleep(_WIND_DOWN_POLL_S)

    async def until_ranks_have_ended(self) -> None:
        """Return when the ranks of jobs that have ended are gone. A script's rank may be finishing a save."""
        while any(process.is_working(is_attached=False) for process in self._ending):
            await asyncio.sleep(_WIND_DOWN_POLL_S)

    def pass_on(self, signal: int) -> None:
        """Send a signal to the ranks of scripts, as a request to stop."""
        for process in self._processes.values():
            if isinstance(process, ScriptProcess):
                process.stop(signal)
        self._pace.hurry()

    async def _heartbeats(self) -> AsyncIterator[pb.Heartbeat]:
        """Yield the heartbeats for a stream that the coordinator has just accepted.

        The first repeats each rank's recent step results, which the last stream may have lost.
        """
        for process in self._processes.values():
            process.resend_history()
        self._backlog.awaits_receipt = False
        while True:
            self._orphans.look()
            heartbeat = pb.Heartbeat(
                processes=[*(process.observe() for process in self._processes.values()), *self._awaiting_code()],
                stacks=self._stacks,
                leaving=self._leaving or bool(self._orphans.deadlines),  # Their slots are not free yet.
                snapshots=self._keeper.held(),
                peers=self._peers.states(),
                self_check=self._check,
                interval_s=self._pace.interval_s,
            )
            self._pace.sending()
            self._backlog.put_into(heartbeat)
            self._stacks.clear()
            yield heartbeat
            await self._pace.wait()

    def _awaiting_code(self) -> Iterator[pb.ProcessState]:
        for assignment in self._assignments.processes if self._uploads.arriving else ():
            if (so_far := self._uploads.arriving.get(assignment.job)) is not None:
                report = pb.Report(changes=len(so_far))
                yield pb.ProcessState(process=assignment.process, obstacle=pb.ProcessState.UPLOAD, report=report)

    def _jobs(self) -> Iterator[pb.RunningJob]:
        for id, assignment in {each.assignment.job: each.assignment for each in self._processes.values()}.items():
            job = json.loads(assignment.job_json)
            yield pb.RunningJob(id=id, attempt=assignment.order.attempt, name=job["name"], output=job["output"])

    def _end(self, process: Process) -> None:
        self._ending.append(process)
        self._launcher.kill(process)
        process.is_wanted = False

    def _obey(self, instruction: pb.Instruction) -> None:
        if instruction.HasField("assignments"):
            self._reconcile(instruction.assignments)
        elif instruction.receipt:
            self._backlog.awaits_receipt = False
            if self._backlog.lines:
                self._pace.hurry()
        elif process := self._processes.get(instruction.read_stack):
            self._tasks.create_task(self._send_stack(process))

    def _reconcile(self, assignments: pb.Assignments) -> None:
        """Make the node match `assignments`, which list every process that should exist on it."""
        self._assignments, self._pace.nodes = assignments, max(1, assignments.nodes)
        wanted = {assignment.process: assignment for assignment in assignments.processes}
        for process in map(self._processes.pop, self._processes.keys() - wanted.keys()):
            (self._orphans.add if process.assignment.job in assignments.orphans else self._end)(process)
        in_use = [*wanted.values(), *(process.assignment for process in self._orphans.deadlines)]
        self._ending = [process for process in self._ending if process.is_working(is_attached=False)]
        self._keeper.key = assignments.peer_key
        self._keeper.keep_only(dict(assignments.snapshots_from), {(each.job, each.rank) for each in in_use})
        self._uploads.keep_only(jobs := {assignment.job for assignment in in_use})
        for job, parcel in assignments.uploads.items():
            self._uploads.fetch(job, parcel, self._tasks)
        self._scripts.warm_starts = {id: warm for id, warm in self._scripts.warm_starts.items() if id in jobs}
        self._peers.watch(dict(assignments.watched_peers))
        if assignments.self_check not in ("", self._asked_check):
            self._asked_check = assignments.self_check
            self._tasks.create_task(self._check_self(assignments.self_check))
        for name, assignment in wanted.items():
            if name in self._processes:
                self._processes[name].update(self._adjusted(assignment))
            elif assignment.job not in self._uploads.arriving:
                self._start(self._adjusted(assignment))

    def _start(self, assignment: pb.Assignment) -> None:
        host = Host(self._clock, self._pace.hurry, self._backlog.add, self._pace.hurry_if_affordable)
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

    async def _send_stack(self, process: Process) -> None:
        try:
            stack = await process.read_stack()
        except NoStack as cause:
            stack = f"No stack: {cause}"
        self._stacks[process.assignment.process] = stack
        self._pace.hurry()

    async def _check_self(self, id: str) -> None:
        self._check = pb.SelfCheck(id=id, problem=await asyncio.to_thread(first_problem, self._node.gpus))


def _processors() -> str:
    """Containers on one machine have its boot id too."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return uuid.uuid5(uuid.UUID(boot), str(sorted(os.sched_getaffinity(0)))).hex
