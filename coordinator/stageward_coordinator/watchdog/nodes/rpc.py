"""The gRPC service that agents attach to."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, Protocol

import grpc

from stageward.errors import BadInput
from stageward_coordinator.tokens import Tokens
from stageward_coordinator.watchdog.deadlines import DOUBTFUL_LEADER_S, STANDBY_S
from stageward_coordinator.watchdog.nodes.parcels import Parcels
from stageward_coordinator.watchdog.nodes.registry import Node, Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.control_pb2_grpc import ControlServicer
from stageward_proto.timing import RECEIPT_EVERY_S
from stageward_proto.transport import MAX_STREAMED_BYTES

log = logging.getLogger(__name__)

_MOST_DOUBLINGS = 4
_PARCELS_KEPT = 4
"""An agent that is further behind than this attaches again, and so gets the newest assignments."""


class Leadership(Protocol):
    """What the agents' streams need of the coordinator while it leads."""

    epoch: int
    nodes: Nodes

    @property
    def lease_lapsed(self) -> bool: ...

    def attach(self, hello: pb.Node) -> Node: ...

    def hear(self, node: Node, heartbeat: pb.Heartbeat) -> None: ...

    def uploaded_files(self, job: str) -> Mapping[str, str]: ...


class Office(Protocol):
    """Whether a coordinator leads, or is about to."""

    @property
    def cluster(self) -> Leadership | None: ...

    async def await_lead(self, patience_s: float) -> None: ...


class Control(ControlServicer):
    """Serves one stream for each agent: heartbeats come in, and assignments go out."""

    def __init__(self, tokens: Tokens, office: Office) -> None:
        self._tokens = tokens
        self._office = office
        self._parcels = Parcels()

    async def Greet(self, _: pb.Node, context: Any) -> pb.Instruction:
        leader = await self._admit(context)
        return pb.Instruction(epoch=leader.epoch)

    async def Attach(self, heartbeats: AsyncIterator[pb.Heartbeat], context: Any) -> AsyncIterator[pb.Instruction]:
        leader = await self._admit(context, STANDBY_S)
        hello = (await anext(heartbeats, pb.Heartbeat())).node
        if not re.fullmatch(r"[\w.:@-]{1,200}", hello.name) or not hello.slots:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "--name: use letters, digits and . : @ - _ alone.")
        try:
            node = leader.attach(hello)
        except BadInput as error:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, str(error))
        outbox = node.outbox
        assert outbox
        log.info("Node %s has attached, with %d slots.", node.name, hello.slots, extra={"node": node.name})
        listener = asyncio.create_task(self._listen(leader, node, heartbeats))
        listener.add_done_callback(lambda _: outbox.put_nowait(None))
        parcels: dict[str, pb.Parcel] = {}
        try:
            yield pb.Instruction(epoch=leader.epoch)  # The agent waits only briefly for its first answer.
            while (queued := await outbox.get()) is not None:
                if queued.WhichOneof("body"):
                    queued.epoch = leader.epoch
                    yield queued
                elif node.outbox is outbox:
                    node.has_assignments_queued = False
                    yield self._assignments(leader, node, parcels)
        finally:
            listener.cancel()
            for parcel in parcels.values():
                self._parcels.release(parcel)
            if node.outbox is outbox:
                node.outbox = None

    async def Fetch(self, wanted: pb.ParcelRange, context: Any) -> pb.ParcelPiece:
        await self._admit(context)
        piece = self._parcels.piece(wanted)
        if piece is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the parcel is no longer held")
        return pb.ParcelPiece(data=piece)

    def _assignments(self, leader: Leadership, node: Node, parcels: dict[str, pb.Parcel]) -> pb.Instruction:
        """Return the node's newest assignments, as a parcel if they are too large for the stream.

        `parcels` has those that the stream holds: the jobs' code, and the last few such instructions.
        """
        instruction = pb.Instruction(epoch=leader.epoch)
        assignments = instruction.assignments
        leader.nodes.fill_in(assignments, node)
        assignments.peer_key = self._tokens.peer_key
        jobs = {assignment.job for assignment in node.assignments.values()}
        for job in jobs:
            files = leader.uploaded_files(job)
            if files and job not in parcels:
                parcels[job] = self._parcels.hold_upload(job, files)
            if job in parcels:
                assignments.uploads[job].CopyFrom(parcels[job])
        if instruction.ByteSize() > MAX_STREAMED_BYTES:
            parcel = self._parcels.hold_instruction(instruction)
            parcels[parcel.name] = parcel
            instruction = pb.Instruction(parcel=parcel, epoch=leader.epoch)
        instructions = [name for name in parcels if self._parcels.is_instruction(name)]
        for name in parcels.keys() - jobs - set(instructions[-_PARCELS_KEPT:]):
            self._parcels.release(parcels.pop(name))
        return instruction

    async def _admit(self, context: Any, patience_s: float = 0) -> Leadership:
        """Check the caller's token, and return the leader. A standby waits for `patience_s` to become that."""
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        if self._tokens.role_of(authorization) not in ("agent", "operator"):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Give it the agents' token in STAGEWARD_TOKEN.")
        if patience_s and self._office.cluster is None:
            await self._office.await_lead(patience_s)
        leader = self._office.cluster
        if leader is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is a standby")
        assert leader
        return leader

    async def _listen(self, leader: Leadership, node: Node, heartbeats: AsyncIterator[pb.Heartbeat]) -> None:
        outbox = node.outbox
        attached_at = answered_at = time.monotonic()
        async for heartbeat in heartbeats:
            if self._office.cluster is not leader or node.outbox is not outbox:
                return
            leader.hear(node, heartbeat)
            if outbox and time.monotonic() - answered_at > RECEIPT_EVERY_S:
                answered_at = time.monotonic()
                outbox.put_nowait(pb.Instruction(receipt=True))
            if not leader.lease_lapsed:
                node.dismissals = 0
            elif time.monotonic() - attached_at > DOUBTFUL_LEADER_S * 2 ** min(node.dismissals, _MOST_DOUBLINGS):
                node.dismissals += 1
                return  # A standby may have taken over. The agent tries them all, and comes back if none has.
