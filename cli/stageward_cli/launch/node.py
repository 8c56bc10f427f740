"""Runs this node's part of a launched job: an agent, and on the first node a coordinator too."""

import asyncio
import math
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import closing
from functools import partial
from pathlib import Path

from stageward.addresses import Address
from stageward.errors import BadInput, Unreachable
from stageward_cli.client import Record
from stageward_cli.follow import News
from stageward_cli.launch import meeting
from stageward_cli.launch.flags import LaunchRequest, count_gpus
from stageward_cli.launch.peers import Peer
from stageward_cli.launch.screen import Screen
from stageward_cli.local import until_first_ends
from stageward_cli.settings import find_or_make_token
from stageward_cli.terminal import dashboard_link, plural, say
from stageward_coordinator.cluster import Cluster
from stageward_coordinator.service import Service, Settings
from stageward_coordinator.store.sqlite import SqliteStore
from stageward_coordinator.tokens import Tokens
from stageward_worker.agent.agent import Agent, NodeSettings
from stageward_worker.agent.link.stream import Link
from stageward_worker.agent.processes.fork_client import ForkClient
from stageward_worker.agent.script.process import COLD_SERVER, OwnLaunch

_POLL_S = 0.1
_POLLS_BETWEEN_REPORTS = 5
_ATTACH_S = 30.0
"""How long the nodes' agents may take to reach the coordinator."""
_SILENCE_S = 10.0
"""How long another node waits to hear from the first, before it says that that one is silent."""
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
        self._stop_job: Callable[[], None] | None = None
        self._record: Record | None = None
        self._exits: dict[int, int] = {}
        """The exit code of each of this node's ranks that has ended, and has not been started again."""
        self._gpus = count_gpus() if request.job.device == "cuda" else None
        if self._gpus == 0:
            raise BadInput("device: it is cuda, but torch finds no GPU on this machine.")

    async def run(self) -> Record | None:
        """Return the job's last record, or None if a signal has come before there was a job."""
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(number.name for number in self._request.signals)
        for number in self._request.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        await until_first_ends(self._interrupted.wait(), self._take_part())
        return self._record

    def _on_signal(self, number: int) -> None:
        self.signal = self.signal or number
        if self._record and number == signal.SIGINT:  # It only waits for a rank to finish its save.
            self._interrupted.set()
        elif self._agent and self._stop_job:
            self._agent.pass_on(number)
            self._stop_job()
        else:
            self._interrupted.set()

    async def _take_part(self) -> None:
        rendezvous = self._request.rendezvous
        if not rendezvous:
            await self._lead(secrets.token_urlsafe(32), "127.0.0.1", self._request.local_address, {})
            return
        token = find_or_make_token()
        listener = meeting.try_to_host(rendezvous)
        if listener:
            peers = await meeting.gather(listener, self._request, token)
            # The ranks listen where the other nodes have reached this one, on a loopback only if there is no other.
            reached_at = [peer.writer.get_extra_info("sockname")[0] for peer in peers.values()]
            address = self._request.local_address or min(reached_at, key=lambda host: host.startswith("127."))
            await self._lead(secrets.token_urlsafe(32), meeting.listening_host(rendezvous.address), address, peers)
        else:
            first, welcome = await meeting.join(self._request, token)
            coordinator = Address(first.writer.get_extra_info("peername")[0], welcome["port"])
            self._stop_job = lambda: first.tell(stop=True)
            link = Link([coordinator], welcome["token"])
            address = self._request.local_address
            await self._with_agent(welcome["node_rank"], address, link, lambda: self._follow_first(first))

    async def _lead(self, token: str, host: str, address: str | None, peers: dict[int, Peer]) -> None:
        """Run the coordinator, with gRPC on `host`, and this node's agent, whose ranks listen on `address`."""
        with tempfile.TemporaryDirectory(prefix="stageward-") as folder:
            tokens = Tokens(token)
            service = Service(
                Settings(Address("127.0.0.1", 0), Address(host, 0), tokens, SqliteStore(Path(folder, "store")))
            )
            await service.listen()
            for number, peer in peers.items():
                peer.tell(node_rank=number, port=service.grpc.port, token=tokens.by_role["agent"])
            link = Link([Address(_reachable_host(host), service.grpc.port)], token)

            async def work() -> None:
                await service.leading.wait()
                cluster = service.cluster
                assert cluster
                link_to = partial(dashboard_link, service.url, token=token)
                await self._with_agent(
                    0, address, link, lambda: self._submit_and_follow(cluster, link_to, peers.values())
                )

            await until_first_ends(work(), service.run())

    async def _with_agent(
        self, number: int, address: str | None, link: Link, follow: Callable[[], Awaitable[None]]
    ) -> None:
        """Run the agent of node `number` until `follow` returns, and then let its ranks end."""
        job = self._job
        name = _node_name(number, job.script.nodes)
        own_launch = OwnLaunch(job.script, os.getcwd(), job.output, self._request.console, self._exits)
        with closing(ForkClient(COLD_SERVER)) as server:
            agent = Agent(NodeSettings(name, job.script.ranks_per_node, address, self._gpus, own_launch), server, link)
            self._agent = agent

            async def follow_to_the_end() -> None:
                await follow()
                await until_first_ends(agent.wind_down(), asyncio.sleep(job.script.shutdown_s + _LAST_OUTPUT_S))

            await until_first_ends(follow_to_the_end(), agent.run())

    async def _submit_and_follow(
        self, cluster: Cluster, link_to: Callable[[str], str], peers: Collection[Peer]
    ) -> None:
        """On the first node, submit the job and follow it to its end. The record is read in place, without REST."""
        cluster.has_spares = False
        await self._await_agents(cluster)
        record = await cluster.submit(self._job, os.getcwd())
        say(f"Stageward is watching {plural(record.ranks, 'rank')}: {link_to(record.id)}")

        def stop() -> None:
            supervisor = cluster.supervisors.get(record.id)
            if supervisor:
                supervisor.stop("Its launcher has received a signal.")

        async def stop_when_asked(peer: Peer) -> None:
            if await peer.hear(None):
                stop()

        self._stop_job = stop
        listeners = [asyncio.create_task(stop_when_asked(peer)) for peer in peers]
        news = News(self._screen.say)
        polls = 0
        while not record.ended:
            await asyncio.sleep(_POLL_S)
            polls += 1
            if polls % _POLLS_BETWEEN_REPORTS == 0 or record.ended:
                latest = record.model_dump(mode="json")
                news.tell_warnings(latest)
                news.tell_incidents(latest)
                news.tell_alerts(alert.model_dump(mode="json") for alert in cluster.alerts.firing(record.id))
                for peer in peers:
                    peer.tell(record=latest if record.ended else None)
        self._record = record.model_dump(mode="json")
        for task in listeners:
            task.cancel()
        await asyncio.gather(*(peer.close() for peer in peers))

    async def _await_agents(self, cluster: Cluster) -> None:
        try:
            async with asyncio.timeout(_ATTACH_S):
                while sum(node.takes_ranks for node in cluster.nodes) < self._job.script.nodes:
                    await asyncio.sleep(0.01)
        except TimeoutError:
            raise Unreachable("Not all nodes have reached the first one's coordinator. Look for a firewall.") from None

    async def _follow_first(self, first: Peer) -> None:
        """On another node, wait until the first sends the ended job's record, or is lost."""
        heard_at = time.monotonic()
        timeout_s = _ATTACH_S
        while not self._record:
            message = await first.hear(timeout_s)
            timeout_s = _SILENCE_S
            if message:
                heard_at = time.monotonic()
                self._record = message["record"]
                continue
            silent_s = time.monotonic() - heard_at
            if message is not None or silent_s > self._longest_silence_s():
                raise ChildProcessError(
                    "The job's first node is lost, and with it the coordinator. The job has failed."
                )
            if silent_s < 2 * _SILENCE_S:
                say(
                    f"The job's first node has been silent for {silent_s:.0f} s. The ranks run on, unwatched.", "yellow"
                )

    def _longest_silence_s(self) -> float:
        """Return how long the first node may be silent before this one gives up.

        It may only be suspended or cut off, so by default ranks that are running are left alone.
        """
        if any(self._exits.values()) or self.signal:
            return _ATTACH_S + _SILENCE_S
        limit_s = math.inf
        have_all_succeeded = len(self._exits) == self._job.script.ranks_per_node
        if have_all_succeeded:
            limit_s = self._request.exit_barrier_s
        node_s = self._job.timeouts.node_s
        if node_s and not self._job.script.watch_only:
            limit_s = min(limit_s, max(node_s, _ATTACH_S + _SILENCE_S))
        return limit_s


def _node_name(number: int, nodes: int) -> str:
    """Return the host's name, after the node's number if there are several nodes.

    The coordinator orders equal nodes by their names, and so gives each the ranks that its number stands for.
    """
    if nodes == 1:
        return socket.gethostname()
    digits = len(str(nodes - 1))
    return f"{number:0{digits}}-{socket.gethostname()}"


def _reachable_host(listening_host: str) -> str:
    """Return a host at which this machine reaches its own listener."""
    if listening_host == "0.0.0.0":
        return "127.0.0.1"
    if listening_host == "::":
        return "::1"
    return listening_host
