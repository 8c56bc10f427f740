"""The nodes that a coordinator knows: what each should run, and what it last said."""

import asyncio
from collections.abc import Iterator

from stageward.errors import BadInput
from stageward_coordinator.deadlines import SILENT_NODE_S
from stageward_coordinator.records import NodeRecord, NodeView
from stageward_coordinator.store.write_behind import WriteBehind
from stageward_proto import control_pb2 as pb
from stageward_proto.timing import AwakeClock


class Node:
    """One agent as the coordinator sees it: the processes that it should have, and its last heartbeat."""

    def __init__(self, record: NodeRecord, clock: AwakeClock) -> None:
        self.record, self._clock = record, clock
        self.assignments: dict[str, pb.Assignment] = {}
        self.states: dict[str, pb.ProcessState] = {}
        self.leaving = False
        self.heard_at = clock.now()
        self.outbox: asyncio.Queue[pb.Instruction | None] | None = None
        """What the attached stream is to send. The newest assignments follow each instruction, and None closes it."""
        self._stacks: dict[str, asyncio.Future[str]] = {}

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def silent_s(self) -> float:
        return self._clock.now() - self.heard_at

    @property
    def present(self) -> bool:
        return self.outbox is not None and self.silent_s < SILENT_NODE_S

    @property
    def takes_ranks(self) -> bool:
        return self.present and not self.record.draining and not self.leaving

    def free_slots(self) -> list[int]:
        used = {assignment.slot for assignment in self.assignments.values()}
        return [slot for slot in range(self.record.slots) if slot not in used]

    def assign(self, process: str, assignment: pb.Assignment | None) -> None:
        if assignment is None:
            self.assignments.pop(process, None)
        else:
            self.assignments[process] = assignment
        self.send_assignments()

    def send_assignments(self) -> None:
        if self.outbox and self.outbox.empty():
            self.outbox.put_nowait(pb.Instruction())

    def hear(self, heartbeat: pb.Heartbeat) -> None:
        self.heard_at, self.leaving = self._clock.now(), heartbeat.leaving
        self.states = {state.process: state for state in heartbeat.processes}
        for process, stack in heartbeat.stacks.items():
            if (reading := self._stacks.get(process)) and not reading.done():
                reading.set_result(stack)

    async def read_stack(self, process: str, timeout_s: float) -> str:
        if self.outbox is None:
            return "No stack: the node is not attached."
        reading = self._stacks[process] = asyncio.Future[str]()
        self.outbox.put_nowait(pb.Instruction(read_stack=process))
        try:
            return await asyncio.wait_for(reading, timeout_s)
        except TimeoutError:
            return "No stack: the node did not send it in time."
        finally:
            self._stacks.pop(process, None)

    def view(self) -> NodeView:
        return NodeView(
            **self.record.model_dump(),
            state="silent" if not self.present else "ready" if self.takes_ranks else "draining",
            free_slots=len(self.free_slots()),
            heartbeat_age_s=self.silent_s,
            jobs=sorted({assignment.job for assignment in self.assignments.values()}),
        )


class Nodes:
    """Every node that has ever attached and has not been forgotten, whether or not it is there now."""

    def __init__(self, writer: WriteBehind, clock: AwakeClock) -> None:
        self._writer, self._clock = writer, clock
        self.by_name = {name: Node(record, clock) for name, record in writer.take("node", NodeRecord).items()}

    def __iter__(self) -> Iterator[Node]:
        return iter(self.by_name.values())

    def attach(self, hello: pb.Node) -> Node:
        """Take a new stream from an agent, in place of any that its node had."""
        facts = {
            field: getattr(hello, field)
            for field in ("name", "instance", "address", "slots", "gpus", "cores", "threads")
        }
        node = self.by_name.setdefault(hello.name, Node(NodeRecord(**facts), self._clock))
        if hello.instance != node.record.instance:
            if node.present:
                raise BadInput(f"--name: another agent is attached as '{hello.name}'. Give this one another name.")
            node.assignments, node.states = {}, {}  # Its ranks ended with the previous agent.
        if node.outbox:
            node.outbox.put_nowait(None)
        node.record = node.record.model_copy(update=facts)
        node.outbox, node.heard_at, node.leaving = asyncio.Queue(), self._clock.now(), False
        node.send_assignments()
        self.save(node)
        return node

    def save(self, node: Node) -> None:
        self._writer.put("node", node.name, node.record)

    def forget(self, node: Node) -> None:
        del self.by_name[node.name]
        self._writer.put("node", node.name, None)
