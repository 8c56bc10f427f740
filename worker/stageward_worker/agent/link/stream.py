"""An agent's stream to the coordinator, made again whenever it breaks."""

import asyncio
import itertools
import logging
import random
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress

import grpc

from stageward.addresses import Address
from stageward.errors import BadInput, Unreachable
from stageward_proto import control_pb2 as pb
from stageward_proto.control_pb2_grpc import ControlStub
from stageward_proto.timing import NO_RECEIPT_S
from stageward_proto.transport import BULK_OPTIONS, Options, agent_ping_ms, client_options

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.1
_LONGEST_RETRY_S = 1.0
_ANSWER_TIMEOUT_S = 2.0
_ANSWER_EACH_NODE_S = 0.003
_MOST_ADDED_PATIENCE_S = 12.0
_SMALLEST_PIECE_BYTES = 8 << 10
_LARGEST_PIECE_BYTES = 1 << 20
_PIECE_S = 0.1
"""A parcel's pieces are sized to take about this long, which is then the longest that a heartbeat waits behind one."""
_PIECE_TIMEOUT_S = 30.0
_OUTGROWN = 1.5
"""A node without ranks makes its stream anew if that pings this many times as often as the cluster's size allows."""


class Link:
    """Finds the leading coordinator and keeps one gRPC stream open to it: heartbeats go up, instructions come down."""

    def __init__(self, coordinators: Sequence[Address], token: str, authority: bytes | None = None) -> None:
        """`coordinators` are the leader and its standbys. `authority` is the certificate to trust, for TLS."""
        self._coordinators = coordinators
        self._authority = authority
        self._metadata = [("authorization", f"Bearer {token}")]
        self.attached = False
        self._leader = coordinators[0]
        self._epoch = 0
        """The newest epoch seen so far. A coordinator with an older one has been replaced, and is not obeyed."""
        self._nodes = 0
        self._added_patience_s = 0.0

    @property
    def _patience_s(self) -> float:
        """How long a coordinator has to accept the stream. After a failover, all of a cluster's agents come at once."""
        return _ANSWER_TIMEOUT_S + _ANSWER_EACH_NODE_S * self._nodes + self._added_patience_s

    @property
    def _ping_ms(self) -> int:
        return agent_ping_ms(self._nodes, has_standby=len(self._coordinators) > 1)

    async def find_leader(self) -> Address:
        errors = []
        for coordinator in self._coordinators:
            try:
                async with self._channel(coordinator) as channel:
                    await ControlStub(channel).Greet(pb.Node(), metadata=self._metadata, timeout=_ANSWER_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                errors.append(f"{coordinator}: {error.code().name}. {error.details()}")
            else:
                return coordinator
        raise Unreachable(" ".join(errors))

    async def keep_attached(
        self,
        node: pb.Node,
        heartbeats: Callable[[], AsyncIterator[pb.Heartbeat]],
        obey: Callable[[pb.Instruction], None],
        listen: Callable[[str], int] = lambda address: 0,
        running: Callable[[], Iterable[pb.RunningJob]] = tuple,
    ) -> None:
        """Try the coordinators in turn, for ever. This raises only if one refuses the token or the node.

        `listen` is called once the node's address is known, and returns its `peer_port`.
        """
        delay_s = _FIRST_RETRY_S
        has_warned = False
        for coordinator in itertools.cycle(self._coordinators):
            try:
                node.address = node.address or await asyncio.to_thread(_own_address, coordinator)
                node.peer_port = node.peer_port or listen(node.address)
                while await self._attach(coordinator, _hello(node, running()), heartbeats, obey):
                    pass
                reason = "it closed the stream"
            except grpc.aio.AioRpcError as error:
                _raise_if_refused(error, coordinator)
                reason = error.details() or error.code().name
            except OSError as error:
                reason = str(error) or "it does not answer"
                if isinstance(error, TimeoutError) and not list(running()):
                    # Thousands of new agents that all gave up as soon could keep each other out for good.
                    self._added_patience_s = min(self._patience_s, _MOST_ADDED_PATIENCE_S)
            if self.attached:
                self.attached = False
                delay_s = _FIRST_RETRY_S
                has_warned = False
            if not has_warned:
                has_warned = True
                log.warning("No coordinator at %s (%s). Ranks go on, and this keeps trying.", coordinator, reason)
            await asyncio.sleep(delay_s * random.uniform(0.5, 1) / len(self._coordinators))
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)

    async def fetch_patiently(self, parcel: pb.Parcel, content: bytearray) -> None:
        """Fill `content` with a parcel. After a broken connection or a failover, this goes on where it was."""
        while len(content) < parcel.size:
            try:
                await self._fetch(parcel, content)
            except grpc.aio.AioRpcError:
                await asyncio.sleep(_LONGEST_RETRY_S)

    async def _fetch(self, parcel: pb.Parcel, content: bytearray) -> None:
        length = _SMALLEST_PIECE_BYTES
        latency_s = float("inf")
        async with self._channel(self._leader, BULK_OPTIONS) as channel:
            while len(content) < parcel.size:
                wanted = pb.ParcelRange(name=parcel.name, start=len(content), length=length)
                began = time.monotonic()
                piece = await ControlStub(channel).Fetch(wanted, metadata=self._metadata, timeout=_PIECE_TIMEOUT_S)
                took_s = time.monotonic() - began
                content += piece.data
                latency_s = min(latency_s, took_s)
                if took_s - latency_s < _PIECE_S:
                    length = min(length * 2, _LARGEST_PIECE_BYTES)
                else:
                    length = max(length // 2, _SMALLEST_PIECE_BYTES)

    async def _attach(
        self,
        coordinator: Address,
        node: pb.Node,
        heartbeats: Callable[[], AsyncIterator[pb.Heartbeat]],
        obey: Callable[[pb.Instruction], None],
    ) -> bool:
        """Serve one stream. Return whether it was ended only to be made anew, with fewer pings.

        A stream's pings are set when it is made, and a cluster grows around its first nodes.
        """
        accepted = asyncio.Event()
        ping_ms = self._ping_ms

        async def send() -> None:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # Reading says why the call has ended.
                await call.write(pb.Heartbeat(node=node))
                await accepted.wait()
                async for heartbeat in heartbeats():
                    await call.write(heartbeat)

        async with self._channel(coordinator) as channel, asyncio.timeout(self._patience_s) as silence:
            # Given an iterator, gRPC would draw one more heartbeat after the call's end, and lose what it carries.
            call = ControlStub(channel).Attach(metadata=self._metadata)
            sending = asyncio.create_task(send())
            sending.add_done_callback(lambda _: call.cancel())
            try:
                while True:
                    instruction = await call.read()  # An iterator that is left would keep the connection open.
                    if instruction is grpc.aio.EOF:
                        return False
                    if instruction.epoch < self._epoch:
                        raise ConnectionError("it has been replaced by another")
                    self._epoch = instruction.epoch
                    silence.reschedule(None)
                    accepted.set()
                    self._added_patience_s = 0
                    if not self.attached:
                        self.attached = True
                        self._leader = coordinator
                        log.info("Node %s is attached to %s, with %d slots.", node.name, coordinator, node.slots)
                    if instruction.HasField("parcel"):
                        content = bytearray()
                        await self._fetch(instruction.parcel, content)
                        instruction = pb.Instruction.FromString(bytes(content))
                    self._nodes = instruction.assignments.nodes or self._nodes
                    obey(instruction)
                    is_idle = instruction.HasField("assignments") and not instruction.assignments.processes
                    if is_idle and self._ping_ms > _OUTGROWN * ping_ms:
                        return True
                    if len(self._coordinators) > 1:
                        silence.reschedule(asyncio.get_running_loop().time() + NO_RECEIPT_S)
            finally:
                had_ended = not sending.cancel()
                if had_ended:
                    sending.result()  # Raises the error of making a heartbeat, if there was one.

    def _channel(self, coordinator: Address, options: Options | None = None) -> grpc.aio.Channel:
        options = options or client_options(self._ping_ms)
        if self._authority is None:
            return grpc.aio.insecure_channel(str(coordinator), options)
        return grpc.aio.secure_channel(str(coordinator), grpc.ssl_channel_credentials(self._authority), options)


def _hello(node: pb.Node, running: Iterable[pb.RunningJob]) -> pb.Node:
    hello = pb.Node(jobs=running)
    hello.MergeFrom(node)
    return hello


def _raise_if_refused(error: grpc.aio.AioRpcError, coordinator: Address) -> None:
    """Raise for a refusal of the token or of the node, which no further try could change."""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        raise Unreachable(f"The coordinator at {coordinator} refused the token. {error.details()}") from None
    if error.code() in (grpc.StatusCode.ALREADY_EXISTS, grpc.StatusCode.INVALID_ARGUMENT):
        raise BadInput(error.details()) from None


def _own_address(coordinator: Address) -> str:
    """Return this machine's address on the route to the coordinator."""
    with socket.socket(coordinator.family, socket.SOCK_DGRAM) as probe:
        probe.connect(coordinator)  # Picks a route; sends nothing.
        return str(probe.getsockname()[0])
