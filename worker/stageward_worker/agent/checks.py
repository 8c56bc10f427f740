"""The checks that a coordinator can ask of a node: whether it reaches other nodes, and whether its GPUs work."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from stageward.addresses import Address
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_worker.interprocess.entry_points import GPU_CHECKS

CheckRow = tuple[str, str, str]
"""What was checked, its status (`ok`, `warning` or `failed`), and what was seen."""

_TRY_EVERY_S = 0.2
_CONNECT_TIMEOUT_S = 0.5
_DEVICES_TIMEOUT_S = 120


@dataclass
class _Peer:
    """What the tries to connect to another agent have shown."""

    is_up: bool
    since: float
    outage_s: float = 0.0
    """If it is up, for how long it was down before."""
    refuses: bool = False


class PeerWatch:
    """Keeps opening connections to the agents that the coordinator has named, and tells how that goes."""

    def __init__(self, clock: AwakeClock, on_news: Callable[[], None]) -> None:
        self._clock = clock
        self._on_news = on_news
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._peers: dict[str, _Peer] = {}

    def watch(self, addresses: Mapping[str, str]) -> None:
        """Watch these agents and no others. They are given by the names of their nodes."""
        for name, address in self._tasks.keys() - addresses.items():
            self._tasks.pop((name, address)).cancel()
            self._peers.pop(name, None)
        for name, address in addresses.items() - self._tasks.keys():
            self._tasks[name, address] = asyncio.create_task(self._keep_trying(name, address))

    def states(self) -> dict[str, pb.PeerState]:
        now = self._clock.now()
        return {
            name: pb.PeerState(up=peer.is_up, refused=peer.refuses, for_s=now - peer.since, outage_s=peer.outage_s)
            for name, peer in self._peers.items()
        }

    async def _keep_trying(self, name: str, address: str) -> None:
        while True:
            tried_at = self._clock.now()
            next_try_at = time.monotonic() + _TRY_EVERY_S
            error = await _try_to_connect(Address.parse(address))
            is_up = error is None
            peer = self._peers.get(name)
            if peer is None or peer.is_up != is_up:
                outage_s = tried_at - peer.since if peer and is_up else 0.0
                peer = _Peer(is_up, tried_at, outage_s)
                self._peers[name] = peer
                self._on_news()
            peer.refuses = isinstance(error, ConnectionRefusedError)
            await asyncio.sleep(next_try_at - time.monotonic())


async def _try_to_connect(address: Address) -> OSError | None:
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, *address)
    except OSError as error:  # This includes the time-out.
        return error
    transport.abort()
    return None


def check_devices() -> Iterator[CheckRow]:
    """Check torch and the GPUs in a process of their own, since a broken driver can crash or hang it."""
    with tempfile.NamedTemporaryFile("r") as findings:
        command = [sys.executable, "-m", GPU_CHECKS, findings.name]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=_DEVICES_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            yield "torch", "failed", "Loading torch and trying the GPUs hung. Look at nvidia-smi."
            return
        yield from (tuple(json.loads(line)) for line in findings)
    if result.returncode:
        _, _, last_line = result.stderr.strip().rpartition("\n")
        yield "torch", "failed", last_line or f"It ended with code {result.returncode}."


def first_problem(gpus: int) -> str:
    """Return what is wrong with this node, or nothing. Without GPUs, it is enough that torch loads."""
    for subject, status, finding in check_devices():
        if status == "failed" and (gpus or subject == "torch"):
            return f"{subject}: {finding}"
    return ""
