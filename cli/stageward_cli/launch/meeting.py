"""Brings the nodes of one `stageward launch` together, at the only address that they all know.

The first node listens there: under c10d while the job lasts, and under the static backend until all have come, when it
frees the port for the script. Each other node proves that it has the token, learns its number and where the coordinator
is, and stays connected to hear how the job is doing.
"""

import asyncio
import ipaddress
import itertools
import json
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import psutil

from stageward.addresses import Address
from stageward.errors import BadInput, Unreachable
from stageward_cli.launch.flags import LaunchRequest
from stageward_cli.launch.peers import GREETING_S, Peer, WrongToken
from stageward_cli.launch.rendezvous import RendezvousFlags

_RETRY_S = 0.2
_COUNT_EVERY_S = 0.02
_MOST_BYTES = 64 << 20
_NO_TOKEN = "Give all nodes the same STAGEWARD_TOKEN, or one home folder, where they share a file that holds it."


def try_to_host(rendezvous: RendezvousFlags) -> socket.socket | None:
    """Return the listener, if this is the first node. It takes all interfaces, unless the address is a loopback's."""
    address = rendezvous.address
    if rendezvous.is_host is False:
        return None
    try:
        if rendezvous.is_host is None:
            socket.create_server(address._replace(port=0), family=address.family).close()  # Is the address ours?
        return socket.create_server((listening_host(address), address.port), family=address.family, backlog=4096)
    except OSError as error:
        if rendezvous.is_host:
            raise BadInput(f"--master-port: cannot listen on {address} ({error.strerror}). Choose another.") from None
        return None


def listening_host(address: Address) -> str:
    """Return the host to listen on, so as to be reached at `address`: itself if it is a loopback's, or else all."""
    host = "127.0.0.1" if address.host == "localhost" else address.host
    with suppress(ValueError):  # It is a name.
        if ipaddress.ip_address(host).is_loopback:
            return host
    return "::" if address.family == socket.AF_INET6 else "0.0.0.0"


def own_address(address: Address, peers: Collection[Peer]) -> str:
    """Return where the first node's ranks listen: where others reach it, on a loopback only if there is no other."""
    hosts = [peer.writer.get_extra_info("sockname")[0] for peer in peers]
    if not hosts:  # Others may come later. A machine's own name often stands for a loopback, which they cannot use.
        hosts = [socket.getaddrinfo(*address, family=address.family)[0][4][0]]
        if not _is_loopback(listening_host(address)):
            interfaces = itertools.chain(*psutil.net_if_addrs().values())
            hosts += [interface.address for interface in interfaces if interface.family == address.family]
    return str(min(hosts, key=_is_loopback))


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


class Reception:
    """Admits the other nodes on the first one, and gives each a number."""

    def __init__(self, request: LaunchRequest, token: str) -> None:
        assert request.rendezvous
        self._request = request
        self._rendezvous = request.rendezvous
        self._token = token
        self._peers: dict[int, Peer] = {}
        self._new_numbers = itertools.count(1)
        """Under c10d no number is given twice, so that a node which comes back is not taken for the lost one."""
        self._server: asyncio.Server | None = None

    @property
    def peers(self) -> dict[int, Peer]:
        """The nodes that are connected, by their numbers."""
        self._peers = {number: peer for number, peer in self._peers.items() if peer.is_connected}
        return dict(self._peers)

    async def gather(self, listener: socket.socket) -> None:
        """Wait for the most nodes that the job can use, or for the fewest and then the last call."""
        self._server = await asyncio.start_server(self._greet, sock=listener)
        script = self._request.job.script
        began_at = time.monotonic()
        too_few_at = began_at
        while len(self.peers) + 1 < script.nodes:
            now = time.monotonic()
            if len(self.peers) + 1 < script.fewest_nodes:
                too_few_at = now
                if now - began_at > self._rendezvous.join_timeout_s:
                    raise Unreachable(f"{self._describe_absence()} {_NO_TOKEN}")
            elif now - too_few_at >= self._rendezvous.last_call_s:
                break
            await asyncio.sleep(_COUNT_EVERY_S)
        if not self._rendezvous.stays_open:
            self._server.close()

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await asyncio.gather(*(peer.close() for peer in self.peers.values()))

    def _describe_absence(self) -> str:
        waited = f"{self._rendezvous.address} within {self._rendezvous.join_timeout_s:g} s"
        needed = self._request.job.script.fewest_nodes
        peers = self.peers
        if self._rendezvous.stays_open:
            return f"The job needs {needed} nodes, and only {len(peers) + 1} of them came to {waited}."
        missing = ", ".join(str(number) for number in range(1, needed) if number not in peers)
        return f"These nodes have not come to {waited}: {missing}."

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer(reader, writer)
        hello = await peer.hear(GREETING_S) if await peer.admit(self._token) else None
        if not hello:
            writer.close()
            return
        ours = _shared_flags(self._request)
        number = self._number_for(hello.get("node_rank"))
        if hello.get("job") != ours:
            peer.tell(refusal=f"All nodes need the same {', '.join(ours)}. The first has {json.dumps(ours)}.")
        elif number is None:
            peer.tell(refusal=f"--node-rank: the job already has a node {hello.get('node_rank') or 'in each place'}.")
        else:
            self._peers[number] = peer
            return
        writer.close()

    def _number_for(self, node_rank: int | None) -> int | None:
        """Return the number for a node that has asked for this one, or None if that is taken."""
        if self._rendezvous.stays_open:
            return next(self._new_numbers)
        taken = self.peers
        free = [number for number in range(1, self._request.job.script.nodes) if number not in taken]
        return next((number for number in free if number == node_rank or not node_rank), None)


async def join(request: LaunchRequest, token: str) -> tuple[Peer, dict[str, Any]]:
    """Keep trying the first node. Return the connection to it, and its welcome, once enough nodes have come."""
    assert request.rendezvous
    address = request.rendezvous.address
    join_timeout_s = request.rendezvous.join_timeout_s
    deadline = time.monotonic() + join_timeout_s
    while time.monotonic() < deadline:
        left_s = deadline - time.monotonic()
        try:
            reader, writer = await asyncio.wait_for(asyncio.open_connection(*address, limit=_MOST_BYTES), GREETING_S)
        except OSError:
            await asyncio.sleep(_RETRY_S)
            continue
        first = Peer(reader, writer)
        answer: dict[str, Any] = {}
        try:
            if await first.introduce(token):
                first.tell(node_rank=request.rendezvous.node_rank, job=_shared_flags(request))
                answer = await first.hear(left_s + request.rendezvous.last_call_s) or {}
        except WrongToken as error:
            first.writer.close()
            raise Unreachable(f"The first node, at {address}, {error}. {_NO_TOKEN}") from None
        if "node_rank" in answer:
            return first, answer
        first.writer.close()
        if "refusal" in answer:
            raise BadInput(str(answer["refusal"]))
        await asyncio.sleep(_RETRY_S)
    raise Unreachable(
        f"The nodes have not all come to {address} within {join_timeout_s:g} s. Check that the first runs."
    )


def _shared_flags(request: LaunchRequest) -> dict[str, object]:
    """Return the flags on which all nodes have to agree."""
    script = request.job.script
    nodes = f"{script.min_nodes}:{script.nodes}" if script.min_nodes else script.nodes
    return {"--nnodes": nodes, "--nproc-per-node": script.ranks_per_node, "--rdzv-id": script.run_id}
