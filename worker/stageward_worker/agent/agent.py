"""Keeps a node's processes as the coordinator wants them, and tells it how they are."""

import asyncio
import json
import os
import signal
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from stageward_proto import control_pb2 as pb
from stageward_proto.advances import add_advances
from stageward_proto.stacks import no_stack
from stageward_proto.timing import AwakeClock
from stageward_worker.agent.checks import PeerWatch, first_problem
from stageward_worker.agent.health.monitor import HardwareMonitor
from stageward_worker.agent.health.site_check import SiteCheck, SiteChecks
from stageward_worker.agent.health.users import GpuUsers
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
from stageward_worker.agent.script.kept.node_state import KeptNodeState
from stageward_worker.agent.script.process import OwnLaunch, ScriptHost, ScriptProcess
from stageward_worker.agent.stacks.own_paths import OwnPaths
from stageward_worker.agent.stacks.threads import NoStack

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
    site_check: SiteCheck | None = None
    takes_any_gpu: bool = False
    """Whether its ranks may use GPUs that it has not counted, as those of a launch do."""


class Agent:
    """Starts and kills rank processes to match the coordinator's assignments, and sends heartbeats about them."""

    def __init__(self, settings: NodeSettings, fork_server: ForkClient, link: Link) -> None:
        self._settings = settings
        self._fork_server = fork_server
        self._link = link
        self._clock = AwakeClock()
        self._processes: dict[str, Process] = {}
        self._ending: list[Process] = []
        """The processes that are no longer wanted, and are still writing their last output."""
        self._started: deque[str] = deque(maxlen=10_000)
        """The recent launches, so that a stale assignment cannot start one of them a second time."""
        self._pace = Pace()
        self._stacks: dict[str, pb.StackReading] = {}
        self._backlog = Backlog()
        self._uploads = Uploads(fork_server.scratch, link, lambda: self._reconcile(self._assignments))
        self._assignments = pb.Assignments()
        self._orphans = Orphans(self._clock, self._end)
        self._keeper = Keeper()
        self._kept = KeptNodeState(self._keeper, fork_server.scratch)
        self._peers = PeerWatch(self._clock, self._pace.hurry)
        self._asked_check_id = ""
        self._check = pb.SelfCheck()
        site_check = settings.site_check
        self._site_checks = SiteChecks(site_check, settings.name, self._pace.hurry) if site_check else None
        self._leaving = False

    async def run(self) -> None:
        first_news = await self._fork_server.news()
        self._node = _describe_node(self._settings, first_news["gpus"])
        users = GpuUsers(self._node, takes_any_gpu=self._settings.takes_any_gpu)
        self._hardware = HardwareMonitor(users, self._clock.now, self._pace.hurry)
        with closing(self._keeper), closing(self._hardware):
            self._hardware.start()
            async with asyncio.TaskGroup() as self._tasks:
                self._launcher = Launcher(self._fork_server, self._clock, self._tasks, self._pace.hurry)
                self._scripts = ScriptHost(self._node, self._launcher, self._settings.own_launch, self._kept)
                self._tasks.create_task(self._launcher.run())
                if self._site_checks:
                    self._tasks.create_task(self._site_checks.run())
                await self._link.keep_attached(
                    self._node, self._heartbeats, self._obey, self._keeper.listen, self._jobs
                )

    def end_ranks(self) -> None:
        """Their job is over, though the coordinator may be gone before it has said so. A save under way may finish."""
        for name in [name for name, process in self._processes.items() if process.exit_code is None]:
            self._end(self._processes.pop(name))

    async def wind_down(self) -> None:
        """Have the ranks save and stop, and return when they have."""
        self._leaving = True
        for process in self._processes.values():
            process.update(self._adjusted(process.assignment))
        self._pace.hurry()
        while self._has_working_ranks():
            self._orphans.look()
            await asyncio.sleep(_WIND_DOWN_POLL_S)

    async def hand_over_kept_state(self) -> None:
        """As the last thing before the agent ends, see that the state of unfinished scripts does not end with it."""
        finished = {process.assignment.job for process in self._processes.values() if process.has_succeeded}
        await self._kept.hand_over(finished, lambda: self._link.attached)

    async def until_ranks_have_ended(self) -> None:
        """Return when the ranks of jobs that have ended are gone. A script's rank may be finishing a save."""
        while any(process.is_working(is_attached=False) for process in self._ending):
            await asyncio.sleep(_WIND_DOWN_POLL_S)

    def pass_on(self, signal_number: int) -> None:
        """Pass a signal on to the ranks that take one as a request to stop."""
        for process in self._processes.values():
            process.pass_on(signal_number)
        self._pace.hurry()

    def _has_working_ranks(self) -> bool:
        if self._orphans.deadlines:
            return True
        processes = [*self._processes.values(), *self._ending]
        return any(process.is_working(is_attached=self._link.attached) for process in processes)

    async def _heartbeats(self) -> AsyncIterator[pb.Heartbeat]:
        """Yield the heartbeats for a stream that the coordinator has just accepted.

        The first repeats each rank's recent step results, which the last stream may have lost.
        """
        for process in self._processes.values():
            process.resend_history()
        self._backlog.awaits_receipt = False
        self._pace.hurry()
        while True:
            self._orphans.look()
            states = [_observe(process) for process in self._processes.values()]
            health = self._health(states)
            heartbeat = pb.Heartbeat(
                processes=[*states, *self._awaiting_code()],
                stacks=self._stacks,
                leaving=self._leaving or bool(self._orphans.deadlines),  # Their slots are not free yet.
                snapshots=self._keeper.held(),
                peers=self._peers.states(),
                self_check=self._check,
                health=health,
            )
            add_advances(heartbeat, self._jobs_to_summarise())
            self._backlog.put_into(heartbeat)
            self._stacks.clear()
            if self._pace.admits(heartbeat):
                yield heartbeat
            await self._pace.wait()

    def _jobs_to_summarise(self) -> dict[str, str]:
        """Return the job of each process that a summary may stand for."""
        return {name: process.assignment.job for name, process in self._processes.items() if process.may_be_summarised}

    def _health(self, states: list[pb.ProcessState]) -> pb.Health:
        assignments = {name: process.assignment for name, process in self._processes.items()}
        health = self._hardware.report(assignments, states)
        if self._site_checks:
            health.site_checks.update(self._site_checks.results)
        return health

    def _awaiting_code(self) -> Iterator[pb.ProcessState]:
        """Yield a state for each rank that cannot start before its job's upload has arrived."""
        for assignment in self._assignments.processes:
            received = self._uploads.arriving.get(assignment.job)
            if received is not None:
                report = pb.Report(changes=len(received))
                yield pb.ProcessState(process=assignment.process, obstacle=pb.ProcessState.UPLOAD, report=report)

    def _jobs(self) -> Iterator[pb.RunningJob]:
        by_job = {process.assignment.job: process.assignment for process in self._processes.values()}
        for job_id, assignment in by_job.items():
            job = json.loads(assignment.job_json)
            yield pb.RunningJob(id=job_id, attempt=assignment.order.attempt, name=job["name"], output=job["output"])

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
        elif instruction.read_stack in self._processes:
            self._tasks.create_task(self._send_stack(self._processes[instruction.read_stack]))

    def _reconcile(self, assignments: pb.Assignments) -> None:
        """Make the node match `assignments`, which list every process that should exist on it."""
        self._assignments = assignments
        self._pace.nodes = max(1, assignments.nodes)
        wanted = {assignment.process: assignment for assignment in assignments.processes}
        for name in self._processes.keys() - wanted.keys():
            process = self._processes.pop(name)
            if process.assignment.job in assignments.orphans:
                self._orphans.add(process)
            else:
                self._end(process)
        self._ending = [process for process in self._ending if process.is_working(is_attached=False)]

        self._keep_what_ranks_need(assignments)
        self._peers.watch(dict(assignments.watched_peers))
        if self._site_checks:
            self._site_checks.want(assignments.health.checks)
        if assignments.self_check not in ("", self._asked_check_id):
            self._asked_check_id = assignments.self_check
            self._tasks.create_task(self._check_self(assignments.self_check))

        for name, assignment in wanted.items():
            if name in self._processes:
                self._processes[name].update(self._adjusted(assignment))
            elif assignment.job not in self._uploads.arriving:
                self._start(self._adjusted(assignment))

    def _keep_what_ranks_need(self, assignments: pb.Assignments) -> None:
        """Fetch the uploads of new jobs, and drop the snapshots, uploads and servers of those that have left."""
        in_use = [*assignments.processes, *(orphan.assignment for orphan in self._orphans.deadlines)]
        ranks = {(assignment.job, assignment.rank) for assignment in in_use}
        jobs = {assignment.job for assignment in in_use}
        self._keeper.key = assignments.peer_key
        self._keeper.keep_only(dict(assignments.snapshots_from), ranks)
        self._kept.follow(assignments, jobs)
        self._scripts.keep_only(jobs)
        self._uploads.keep_only(jobs)
        for job, parcel in assignments.uploads.items():
            self._uploads.fetch(job, parcel, self._tasks)

    def _start(self, assignment: pb.Assignment) -> None:
        process = self._make_process(assignment)
        self._processes[assignment.process] = process
        if assignment.process in self._started:
            # The assignment is stale: this launch ran before and was killed, so report it as killed.
            process.has_ended(-signal.SIGKILL)
            return
        self._started.append(assignment.process)
        process.begin()

    def _make_process(self, assignment: pb.Assignment) -> Process:
        """Make the object for a rank. This is the only place where the agent asks what kind of job it has."""
        host = Host(
            clock=self._clock,
            on_news=self._pace.hurry,
            on_line=self._backlog.add,
            on_standstill=self._pace.hurry_if_affordable,
            launch=self._launcher.start,
            snapshot_bytes=self._keeper.held_bytes,
            heartbeat_gap_s=self._pace.longest_gap_s,
        )
        if assignment.launcher == pb.SCRIPT:
            return ScriptProcess(assignment, self._scripts, host)
        slots = self._keeper.slots_of(assignment.job, assignment.rank)
        return RankProcess(assignment, self._node.address, slots, host)

    def _adjusted(self, assignment: pb.Assignment) -> pb.Assignment:
        """Return the assignment with what only the agent knows: where the uploaded code is, and if it is leaving."""
        code_folder = str(self._uploads.folders.get(assignment.job, ""))
        adjusted = pb.Assignment(stop=self._leaving, code_folder=code_folder, peer_key=self._keeper.key)
        adjusted.MergeFrom(assignment)
        return adjusted

    async def _send_stack(self, process: Process) -> None:
        try:
            stacks = await process.read_stacks()
        except NoStack as cause:
            stacks = [no_stack(cause)]
        for stack in stacks:
            OwnPaths(process.assignment).in_stack(stack)
        self._stacks[process.assignment.process] = pb.StackReading(ranks=stacks)
        self._pace.hurry()

    async def _check_self(self, check_id: str) -> None:
        problem = await asyncio.to_thread(first_problem, self._node.gpus)
        self._check = pb.SelfCheck(id=check_id, problem=problem)


def _observe(process: Process) -> pb.ProcessState:
    state = process.observe()
    OwnPaths(process.assignment).in_state(state)
    return state


def _describe_node(settings: NodeSettings, counted_gpus: int) -> pb.Node:
    gpus = settings.gpus or counted_gpus
    cores = len(os.sched_getaffinity(0))
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return pb.Node(
        name=settings.name,
        instance=uuid.uuid4().hex,
        address=settings.address or "",
        slots=settings.slots or gpus or cores,
        gpus=gpus,
        cores=cores,
        processors=_processors_id(),
        has_site_check=settings.site_check is not None,
        threads=int(threads) if threads.isdecimal() else 0,
    )


def _processors_id() -> str:
    """Return an id that is the same for agents on the same cores of one machine, even in different containers."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return uuid.uuid5(uuid.UUID(boot), str(sorted(os.sched_getaffinity(0)))).hex
