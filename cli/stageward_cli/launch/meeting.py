"""Brings the nodes of one `stageward launch` together, at the only address that they all know.

The first node listens there until all have come, and then frees the port for the script. Each other node proves that it
has the token, learns its number and where the coordinator is, and stays connected to hear how the job has ended.
"""

import asyncio
import ipaddress
import json
import socket
import time
from contextlib import suppress
from typing import Any

from stageward.addresses import Address
from stageward.errors import BadInput, Unreachable
from stageward_cli.launch.flags import LaunchRequest
from stageward_cli.launch.peers import GREETING_S, Peer, WrongToken
from stageward_cli.launch.rendezvous import RendezvousFlags

_RETRY_S = 0.2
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


async def gather(listener: socket.socket, request: LaunchRequest, token: str) -> dict[int, Peer]:
    """Wait for the other nodes, and return them by their numbers. The listener is closed afterwards."""
    assert request.rendezvous
    wanted = range(1, request.job.script.nodes)
    peers: dict[int, Peer] = {}
    changed = asyncio.Event()

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer(reader, writer)
        hello = await peer.hear(GREETING_S) if await peer.admit(token) else None
        if not hello:
            writer.close()
            return
        for gone in [number for number, earlier in peers.items() if earlier.reader.at_eof()]:
            del peers[gone]
        free = [number for number in wanted if number not in peers]
        number = hello.get("node_rank")
        if not number and free:
            number = free[0]
        ours = _shared_flags(request)
        if hello.get("job") != ours:
            peer.tell(refusal=f"All nodes need the same {', '.join(ours)}. The first has {json.dumps(ours)}.")
        elif number is None or number not in free:
            peer.tell(refusal=f"--node-rank: the job already has a node {hello.get('node_rank') or 'in each place'}.")
        else:
            peers[number] = peer
            changed.set()
            return
        writer.close()

    server = await asyncio.start_server(greet, sock=listener)
    try:
        async with asyncio.timeout(request.rendezvous.join_timeout_s):
            while len(peers) < len(wanted):
                await changed.wait()
                changed.clear()
    except TimeoutError:
        missing = ", ".join(str(number) for number in wanted if number not in peers)
        waited = f"{request.rendezvous.address} within {request.rendezvous.join_timeout_s:g} s"
        raise Unreachable(f"These nodes have not come to {waited}: {missing}. {_NO_TOKEN}") from None
    finally:
        server.close()
    return peers


async def join(request: LaunchRequest, token: str) -> tuple[Peer, dict[str, Any]]:
    """Keep trying the first node. Return the connection to it, and its welcome, once all nodes have come."""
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
                answer = await first.hear(left_s) or {}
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
    return {"--nnodes": script.nodes, "--nproc-per-node": script.ranks_per_node, "--rdzv-id": script.run_id}
