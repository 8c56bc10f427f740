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
from stageward_cli.local import until_first_ends
from stageward_cli.settings import find_or_make_token
from stageward_cli.terminal import dashboard_link, say
from stageward_coordinator.cluster import Cluster
from stageward_coordinator.service import Service, Settings
from stageward_coordinator.store.sqlite import SqliteStore
from stageward_coordinator.tokens import Tokens
from stageward_worker.agent.agent import Agent, NodeSettings
from stageward_worker.agent.link.stream import Link
from stageward_worker.agent.processes.fork_client import ForkClient
from stageward_worker.agent.script.process import COLD_SERVER, OwnLaunch

_LOOK_EVERY_S, _TELL_EVERY_LOOKS = 0.1, 5
_ATTACH_S, _SILENCE_S, _LAST_OUTPUT_S = 30.0, 10.0, 10.0


class LaunchedNode:
    """Lives from the meeting of the nodes to the job's end."""

    def __init__(self, request: LaunchRequest) -> None:
        self._request, self._job = request, request.job
        self.signal: int | None = None
        """The first that has arrived."""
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
        if not (rendezvous := self._request.rendezvous):
            await self._lead(secrets.token_urlsafe(32), "127.0.0.1", self._request.local_address, {})
            return
        token = find_or_make_token()
        if listener := meeting.try_to_host(rendezvous):
            peers = await meeting.gather(listener, self._request, token)
            reached_at = [peer.writer.get_extra_info("sockname")[0] for peer in peers.values()]
            address = self._request.local_address or min(reached_at, key=lambda host: host.startswith("127."))
            await self._lead(secrets.token_urlsafe(32), meeting.listening_host(rendezvous.address), address, peers)
        else:
            first, welcome = await meeting.join(self._request, token)
            coordinator = Address(first.writer.get_extra_info("peername")[0], welcome["port"])
            self._stop_job = lambda: first.tell(stop=True)
            link, address = Link([coordinator], welcome["token"]), self._request.local_address
            await self._with_agent(welcome["node_rank"], address, link, lambda: self._follow_first(first))

    async def _lead(self, token: str, host: str, address: str | None, peers: dict[int, Peer]) -> None:
        with tempfile.TemporaryDirectory(prefix="stageward-") as folder:
            tokens = Tokens(token)
            service = Service(
                Settings(Address("127.0.0.1", 0), Address(host, 0), tokens, SqliteStore(Path(folder, "store")))
            )
            await service.listen()
            for number, peer in peers.items():
                peer.tell(node_rank=number, port=service.grpc.port, token=tokens.by_role["agent"])
            own = service.grpc._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host))

            async def work() -> None:
                await service.leading.wait()
                cluster = service.cluster
                assert cluster
                link_to = partial(dashboard_link, service.url, token=token)
                await self._with_agent(
                    0, address, Link([own], token), lambda: self._see_through(cluster, link_to, peers.values())
                )

            await until_first_ends(work(), service.run())

    async def _with_agent(
        self, number: int, address: str | None, link: Link, follow: Callable[[], Awaitable[None]]
    ) -> None:
        job, nodes = self._job, self._job.script.nodes
        # The coordinator orders equal nodes by their names, and so gives each the ranks that its number stands for.
        name = f"{number:0{len(str(nodes - 1))}}-" * (nodes > 1) + socket.gethostname()
        own = OwnLaunch(job.script, os.getcwd(), job.output, self._request.console, self._exits)
        with closing(ForkClient(COLD_SERVER)) as server:
            agent = self._agent = Agent(
                NodeSettings(name, job.script.ranks_per_node, address, self._gpus, own), server, link
            )

            async def follow_to_the_end() -> None:
                await follow()
                await until_first_ends(agent.wind_down(), asyncio.sleep(job.script.shutdown_s + _LAST_OUTPUT_S))

            await until_first_ends(follow_to_the_end(), agent.run())

    async def _see_through(self, cluster: Cluster, link_to: Callable[[str], str], peers: Collection[Peer]) -> None:
        """The first node submits the job, and reads its record straight from the coordinator, which costs nothing."""
        cluster.has_spares = False
        await self._await_agents(cluster)
        record = await cluster.submit(self._job, os.getcwd())
        say(f"Stageward is watching {record.ranks} rank{'s' * (record.ranks > 1)}: {link_to(record.id)}")

        def stop() -> None:
            if supervisor := cluster.supervisors.get(record.id):
                supervisor.stop("Its launcher has received a signal.")

        async def hear(peer: Peer) -> None:
            if await peer.hear(None):
                stop()

        self._stop_job, news, looks = stop, News(), 0
        hearing = [asyncio.create_task(hear(peer)) for peer in peers]
        while not record.ended:
            await asyncio.sleep(_LOOK_EVERY_S)
            if (looks := looks + 1) % _TELL_EVERY_LOOKS == 0 or record.ended:
                latest = record.model_dump(mode="json")
                news.tell_warnings(latest)
                news.tell_incidents(latest)
                news.tell_alerts(alert.model_dump(mode="json") for alert in cluster.alerts.firing(record.id))
                for peer in peers:
                    peer.tell(record=latest if record.ended else None)
        self._record = record.model_dump(mode="json")
        for task in hearing:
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
        heard_at, patience_s = time.monotonic(), _ATTACH_S
        while not self._record:
            message = await first.hear(patience_s)
            patience_s = _SILENCE_S
            if message:
                heard_at, self._record = time.monotonic(), message["record"]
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
        """A first node that is silent may only be suspended or cut off, so ranks that are running are left alone."""
        if any(self._exits.values()) or self.signal:
            return _ATTACH_S + _SILENCE_S
        limits = [self._request.exit_barrier_s] if len(self._exits) == self._job.script.ranks_per_node else []
        if (node_s := self._job.timeouts.node_s) and not self._job.script.watch_only:
            limits.append(max(node_s, _ATTACH_S + _SILENCE_S))
        return min(limits, default=math.inf)
