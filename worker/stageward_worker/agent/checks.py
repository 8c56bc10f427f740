"""The checks that a coordinator can ask of a node: whether it reaches other nodes, and whether its GPUs work."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

from stageward.addresses import Address
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock
from stageward_worker.interprocess.entry_points import GPU_CHECKS

CheckRow = tuple[str, str, str]
"""What was checked, its status (`ok`, `warning` or `failed`), and what was seen."""

_TRY_EVERY_S, _CONNECT_S = 0.2, 0.5
_DEVICES_S = 120


class PeerWatch:
    """Keeps opening connections to the agents that the coordinator has named, and tells how that goes."""

    def __init__(self, clock: AwakeClock, on_news: Callable[[], None]) -> None:
        self._clock, self._on_news = clock, on_news
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._seen: dict[str, tuple[bool, bool, float, float]] = {}
        """For each node: whether it is up, whether it refuses, since when, and how long its last outage was."""

    def watch(self, addresses: Mapping[str, str]) -> None:
        for peer in self._tasks.keys() - addresses.items():
            self._tasks.pop(peer).cancel()
            self._seen.pop(peer[0], None)
        for peer in addresses.items() - self._tasks.keys():
            self._tasks[peer] = asyncio.create_task(self._keep_trying(*peer))

    def states(self) -> dict[str, pb.PeerState]:
        return {
            name: pb.PeerState(up=up, refused=refused, for_s=self._clock.now() - since, outage_s=outage_s)
            for name, (up, refused, since, outage_s) in self._seen.items()
        }

    async def _keep_trying(self, name: str, address: str) -> None:
        while True:
            began, wall = self._clock.now(), time.monotonic()
            error = await _try_to_connect(Address.parse(address))
            up, refused = error is None, isinstance(error, ConnectionRefusedError)
            was_up, _, since, outage_s = self._seen.get(name, (None, False, began, 0.0))
            if up != was_up:
                since, outage_s = began, (began - since) * up
                self._on_news()
            self._seen[name] = up, refused, since, outage_s
            await asyncio.sleep(wall + _TRY_EVERY_S - time.monotonic())


async def _try_to_connect(address: Address) -> OSError | None:
    try:
        async with asyncio.timeout(_CONNECT_S):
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
            result = subprocess.run(command, capture_output=True, text=True, timeout=_DEVICES_S)
        except subprocess.TimeoutExpired:
            yield "torch", "failed", "Loading torch and trying the GPUs hung. Look at nvidia-smi."
            return
        yield from (tuple(json.loads(line)) for line in findings)
    if result.returncode:
        yield "torch", "failed", result.stderr.strip().rpartition("\n")[2] or f"It ended with code {result.returncode}."


def first_problem(gpus: int) -> str:
    """Return what is wrong with this node, or nothing. Without GPUs, it is enough that torch loads."""
    failed = (row for row in check_devices() if row[1] == "failed" and (gpus or row[0] == "torch"))
    return next((f"{what}: {seen}" for what, _, seen in failed), "")
