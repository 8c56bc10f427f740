"""Runs this node's part of a launched job: an agent, and on the first node a coordinator too."""

import asyncio
import os
import secrets
import signal
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward_cli.client import Record
from stageward_cli.launch import meeting
from stageward_cli.launch.flags import LaunchRequest, count_gpus
from stageward_cli.launch.leader import Leader, node_name
from stageward_cli.launch.member import FIRST_NODE_LOST, Member
from stageward_cli.launch.screen import Screen
from stageward_cli.local import until_first_ends
from stageward_cli.local_jobs import announced
from stageward_cli.settings import find_or_make_token
from stageward_cli.terminal import dashboard_link
from stageward_coordinator.service import Service, Settings
from stageward_coordinator.store.sqlite import SqliteStore
from stageward_coordinator.tokens import Tokens
from stageward_worker.agent.agent import Agent, NodeSettings
from stageward_worker.agent.link.stream import Link
from stageward_worker.agent.processes.fork_client import ForkClient
from stageward_worker.agent.script.process import COLD_SERVER, OwnLaunch

_LAST_NEWS_S = 1.0
"""How long a node that leaves waits to hear whether the job has ended with that."""
_LAST_OUTPUT_S = 10.0
"""How long ranks that have been ended get to deliver their last output."""


class LaunchedNode:
    """This node's part in a launch, from the meeting of the nodes to the job's end."""

    def __init__(self, request: LaunchRequest) -> None:
        self._request = request
        self._job = request.job
        self._screen = Screen(request.console.cursor)
        self.signal: int | None = None
        """The first signal that has arrived, if any."""
        self._interrupted = asyncio.Event()
        self._agent: Agent | None = None
        self._on_stop: Callable[[int], None] | None = None
        """What a signal does, once there is a job."""
        self._print_stacks: Callable[[], None] = partial(self._screen.say, "No rank has started yet.")
        self._may_leave = False
        """Whether the job can outlast this node."""
        self._record: Record | None = None
        self._exits: dict[int, int] = {}
        """The exit code of each of this node's ranks that has ended, and has not been started again."""
        self._gpus = count_gpus() if request.job.device == "cuda" else None
        if self._gpus == 0:
            raise BadInput("device: it is cuda, but torch finds no GPU on this machine.")

    @property
    def has_left(self) -> bool:
        """Whether a signal has ended only this node's part, and not the job."""
        return bool(self.signal and self._may_leave and not self._record)

    async def run(self) -> Record | None:
        """Return the job's last record, or None if a signal has ended this node's part before the job."""
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in self._request.signals)
        for number in self._request.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        if self._request.quit_prints_stacks:
            asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, lambda: self._print_stacks())
        await until_first_ends(self._interrupted.wait(), self._take_part())
        return self._record

    def _on_signal(self, number: int) -> None:
        self.signal = self.signal or number
        if self._record and number == signal.SIGINT:  # It only waits for a rank to finish its save.
            self._interrupted.set()
        elif self._agent and self._on_stop:
            self._on_stop(number)
        else:
            self._interrupted.set()

    def _stop_job(self, stop: Callable[[], None], signal_number: int) -> None:
        assert self._agent
        self._agent.pass_on(signal_number)
        stop()

    async def _take_part(self) -> None:
        rendezvous = self._request.rendezvous
        if not rendezvous:
            await self._lead("127.0.0.1", self._request.local_address, None)
            return
        token = find_or_make_token()
        listener = meeting.try_to_host(rendezvous)
        if not listener:
            await self._follow(token)
            return
        reception = meeting.Reception(self._request, token)
        try:
            await reception.gather(listener)
            address = self._request.local_address or meeting.own_address(rendezvous.address, reception.peers.values())
            await self._lead(meeting.listening_host(rendezvous.address), address, reception)
        finally:
            await reception.close()

    async def _lead(self, host: str, address: str | None, reception: meeting.Reception | None) -> None:
        """Run the coordinator, with gRPC on `host`, and this node's agent, whose ranks listen on `address`."""
        with tempfile.TemporaryDirectory(prefix="stageward-") as folder:
            token = secrets.token_urlsafe(32)
            tokens = Tokens(token)
            service = Service(
                Settings(Address("127.0.0.1", 0), Address(host, 0), tokens, SqliteStore(Path(folder, "store")))
            )
            await service.listen()
            link = Link([Address(_reachable_host(host), service.grpc.port)], token)

            async def follow() -> None:
                assert service.cluster
                welcome = {"port": service.grpc.port, "token": tokens.by_role["agent"]}
                leader = Leader(self._request, service.cluster, reception, welcome, self._screen)
                await leader.submit()
                self._on_stop = partial(self._stop_job, leader.stop)
                self._print_stacks = leader.print_stacks
                with announced(leader.job_id, self._job.name, service.url, token):
                    self._record = await leader.follow(partial(dashboard_link, service.url, token=token))

            async def work() -> None:
                await service.leading.wait()
                await self._with_agent(node_name(0, self._job.script.nodes), address, link, follow)

            await until_first_ends(work(), service.run())

    async def _follow(self, token: str) -> None:
        """Run the agent of any node but the first."""
        assert self._request.rendezvous
        self._may_leave = self._request.rendezvous.stays_open
        first, welcome = await meeting.join(self._request, token)
        member = Member(self._request, first, self._exits, self._screen)
        told_to_leave = asyncio.Event()

        def on_stop(number: int) -> None:
            member.is_stopping = True
            if not self._may_leave:
                self._stop_job(member.ask_to_stop, number)
            elif self._agent and told_to_leave.is_set():
                self._agent.pass_on(number)
            else:
                told_to_leave.set()

        async def leave() -> None:
            await told_to_leave.wait()
            assert self._agent
            assert self.signal
            # No heartbeat may come between these two. Ranks that stop on a node which is not leaving stop the job.
            self._agent.pass_on(self.signal)
            await self._wind_down(self._agent)
            await asyncio.sleep(_LAST_NEWS_S)

        async def follow() -> None:
            self._record = await member.follow()

        self._on_stop = on_stop
        self._print_stacks = member.ask_for_stacks
        coordinator = Address(first.writer.get_extra_info("peername")[0], welcome["port"])
        link = Link([coordinator], welcome["token"])
        name = node_name(welcome["node_rank"], self._job.script.nodes)
        await self._with_agent(name, self._request.local_address, link, lambda: until_first_ends(follow(), leave()))
        if member.has_lost_first:
            raise ChildProcessError(FIRST_NODE_LOST)

    async def _with_agent(
        self, name: str, address: str | None, link: Link, follow: Callable[[], Awaitable[None]]
    ) -> None:
        """Run this node's agent until `follow` returns, and then let its ranks end."""
        job = self._job
        own_launch = OwnLaunch(job.script, os.getcwd(), job.output, self._request.console, self._exits)
        with closing(ForkClient(COLD_SERVER)) as server:
            settings = NodeSettings(
                name,
                job.script.ranks_per_node,
                address,
                self._gpus,
                own_launch,
                self._request.site_check,
                takes_any_gpu=job.device != "cpu",
            )
            agent = Agent(settings, server, link)
            self._agent = agent

            async def follow_to_the_end() -> None:
                await follow()
                if self._record:
                    agent.end_ranks()
                await self._wind_down(agent)

            await until_first_ends(follow_to_the_end(), agent.run())

    async def _wind_down(self, agent: Agent) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._job.script.shutdown_s + _LAST_OUTPUT_S):
                await agent.wind_down()
        await agent.hand_over_kept_state()


def _reachable_host(listening_host: str) -> str:
    """Return a host at which this machine reaches its own listener."""
    if listening_host == "0.0.0.0":
        return "127.0.0.1"
    if listening_host == "::":
        return "::1"
    return listening_host
