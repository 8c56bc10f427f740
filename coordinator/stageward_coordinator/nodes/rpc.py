"""The gRPC service that agents attach to."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Protocol

import grpc

from stageward.errors import BadInput
from stageward_coordinator.deadlines import LEASE_S
from stageward_coordinator.nodes.registry import Node, Nodes
from stageward_coordinator.tokens import Tokens
from stageward_proto import control_pb2 as pb
from stageward_proto.control_pb2_grpc import ControlServicer

log = logging.getLogger(__name__)


class Leadership(Protocol):
    """What the agents' streams need of the coordinator while it leads."""

    epoch: int
    nodes: Nodes

    @property
    def lease_lapsed(self) -> bool: ...

    def attach(self, hello: pb.Node) -> Node: ...

    def hear(self, node: Node, heartbeat: pb.Heartbeat) -> None: ...

    def uploaded_files(self, job: str) -> Mapping[str, str]: ...


class Control(ControlServicer):
    """Serves one stream for each agent: heartbeats come in, and assignments go out."""

    def __init__(self, tokens: Tokens, leading: Callable[[], Leadership | None]) -> None:
        self._tokens, self._leading = tokens, leading

    async def Greet(self, _: pb.Node, context: Any) -> pb.Instruction:
        return pb.Instruction(epoch=(await self._admit(context)).epoch)

    async def Attach(self, heartbeats: AsyncIterator[pb.Heartbeat], context: Any) -> AsyncIterator[pb.Instruction]:
        leader = await self._admit(context)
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
        uploaded: set[str] = set()
        try:
            while (queued := await outbox.get()) is not None:
                if queued.read_stack:
                    yield pb.Instruction(read_stack=queued.read_stack, epoch=leader.epoch)
                assignments = leader.nodes.assignments_of(node)
                assignments.peer_key = self._tokens.peer_key
                jobs = {assignment.job for assignment in assignments.processes}
                uploads = [pb.Upload(job=job, files=leader.uploaded_files(job)) for job in jobs - uploaded]
                uploaded = jobs
                for upload in uploads:
                    if upload.files:
                        yield pb.Instruction(upload=upload, epoch=leader.epoch)
                yield pb.Instruction(assignments=assignments, epoch=leader.epoch)
        finally:
            listener.cancel()
            if node.outbox is outbox:
                node.outbox = None

    async def _admit(self, context: Any) -> Leadership:
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        if self._tokens.role_of(authorization) not in ("agent", "operator"):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Give it the agents' token in STAGEWARD_TOKEN.")
        if (leader := self._leading()) is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is a standby")
        assert leader
        return leader

    async def _listen(self, leader: Leadership, node: Node, heartbeats: AsyncIterator[pb.Heartbeat]) -> None:
        outbox, attached_at = node.outbox, time.monotonic()
        async for heartbeat in heartbeats:
            if self._leading() is not leader or node.outbox is not outbox:
                return
            leader.hear(node, heartbeat)
            if leader.lease_lapsed and time.monotonic() - attached_at > LEASE_S / 2:
                return  # A standby may have taken over. The agent tries them all, and comes back if none has.
