"""The nodes that a coordinator knows: what each should run, and what it last said."""

import asyncio
import math
import secrets
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward_coordinator.records import NodeRecord, NodeState, NodeView, now
from stageward_coordinator.store.write_behind import WriteBehind
from stageward_coordinator.watchdog.deadlines import RECONNECT_S, SILENT_NODE_S
from stageward_coordinator.watchdog.nodes.health import describe_health
from stageward_proto import control_pb2 as pb
from stageward_proto.stacks import no_stack
from stageward_proto.timing import HEARTBEAT_INTERVAL_S, AwakeClock

_STORE_HEARTBEAT_S = 60.0
_COUNTED_S = 600.0
"""A node that has been silent for longer does not count for the pace of heartbeats."""
_TOLD_SUCCESSES = 32
_FACTS = (
    *("name", "instance", "address", "peer_port"),
    *("slots", "gpus", "cores", "threads", "processors", "has_site_check"),
)
"""What an agent says of its node when it attaches."""


class Node:
    """One agent as the coordinator sees it: the processes that it should have, and its last heartbeat."""

    def __init__(self, record: NodeRecord, clock: AwakeClock) -> None:
        self.record = record
        self._clock = clock
        self.assignments: dict[str, pb.Assignment] = {}
        self.heartbeat = pb.Heartbeat()
        """The last one."""
        self.slack_s = 0.0
        """How much longer than usual its silence may last, since it has been told to send few heartbeats."""
        self.watched: dict[str, set[str]] = {}
        """The nodes that it is to keep trying to reach, by who has asked for that."""
        self.check_id = ""
        self._site_checks: dict[str, str] = {}
        """The name of each run of the site's check that is wanted, by what it is for."""
        self.orphans: list[str] = []
        """The jobs that it ran when it attached, and that the store had lost."""
        self.slow_slots: dict[int, float] = {}
        """The slots that a straggler has been moved away from, and until when others are preferred to each."""
        self.leaving = False
        self.dismissals = 0
        """How often in a row it has been sent to look for another leader."""
        self.heard_at = clock.now()
        self.stored_heard_at = record.heard_at
        self.outbox: asyncio.Queue[pb.Instruction | None] | None = None
        """What the attached stream is to send. An empty one stands for the newest assignments, and None closes it."""
        self.has_assignments_queued = False
        self.has_attached = False
        """Whether it has ever attached to this coordinator."""
        self._stacks: dict[str, asyncio.Future[pb.StackReading]] = {}

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def silent_s(self) -> float:
        return self._clock.now() - self.heard_at

    @property
    def heartbeat_age_s(self) -> float:
        """The age of its last heartbeat. Unlike `silent_s`, this counts time in which no coordinator was listening."""
        if self.record.heard_at is None:
            return self.silent_s
        return max(0.0, (now() - self.record.heard_at).total_seconds())

    @property
    def present(self) -> bool:
        return self.outbox is not None and self.silent_s < SILENT_NODE_S + self.slack_s

    @property
    def is_reconnecting(self) -> bool:
        """Whether the last coordinator had it, and this one has only just started."""
        return self.record.is_expected and not self.has_attached and self.silent_s < RECONNECT_S

    @property
    def is_drained(self) -> bool:
        """Whether it has gone on purpose."""
        return self.record.draining and not (self.present or self.assignments)

    @property
    def takes_ranks(self) -> bool:
        return self.present and not self.is_closed

    @property
    def is_closed(self) -> bool:
        return self.record.draining or self.leaving or self.record.quarantine is not None

    @property
    def peer_address(self) -> str:
        return str(Address(self.record.address, self.record.peer_port)) if self.record.peer_port else ""

    def ask_for_check(self, id: str) -> None:
        if id != self.check_id:
            self.check_id = id
            self.send_assignments()

    def site_check(self, purpose: str) -> str | None:
        """Have the site's check run once for a purpose. Return what is wrong, nothing, or None until it has ended."""
        if not self.record.has_site_check:
            return ""
        if purpose not in self._site_checks:
            self._site_checks[purpose] = secrets.token_hex(8)
            self.send_assignments()
        return self.heartbeat.health.site_checks.get(self._site_checks[purpose])

    def forget_site_check(self, purpose: str) -> None:
        if self._site_checks.pop(purpose, None):
            self.send_assignments()

    @property
    def wanted_site_checks(self) -> Iterable[str]:
        return self._site_checks.values()

    def mark_slow(self, slot: int, for_s: float) -> None:
        self.slow_slots[slot] = self._clock.now() + for_s

    def is_slow(self, slot: int) -> bool:
        return self._clock.now() < self.slow_slots.get(slot, -math.inf)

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
        if self.outbox and not self.has_assignments_queued:
            self.has_assignments_queued = True
            self.outbox.put_nowait(pb.Instruction())

    def hear(self, heartbeat: pb.Heartbeat) -> None:
        self.heartbeat = heartbeat
        self.slack_s = max(0.0, heartbeat.interval_s - HEARTBEAT_INTERVAL_S)
        self.heard_at = self._clock.now()
        self.record.heard_at = now()
        self.leaving = heartbeat.leaving
        if heartbeat.wants_receipt and self.outbox:
            self.outbox.put_nowait(pb.Instruction(receipt=True))
        for process, stacks in heartbeat.stacks.items():
            if process in self._stacks:
                self._stacks.pop(process).set_result(stacks)

    def state_of(self, process: str) -> pb.ProcessState:
        """Return what the last heartbeat says of a process, which may be nothing."""
        for state in self.heartbeat.processes:
            if state.process == process:
                return state
        return pb.ProcessState()

    async def read_stacks(self, process: str, timeout_s: float) -> Sequence[pb.RankStack]:
        """Return the stack of a process, or those of its inner ranks. Those who ask at once share one answer."""
        if self.outbox is None:
            return [no_stack("the node is not attached.")]
        reading = self._stacks.setdefault(process, asyncio.Future())
        self.outbox.put_nowait(pb.Instruction(read_stack=process))
        await asyncio.wait([reading], timeout=timeout_s)
        if reading.done():
            return reading.result().ranks
        self._stacks.pop(process, None)
        return [no_stack("the node did not send it in time.")]

    def _state(self) -> NodeState:
        if self.is_reconnecting:
            return "reconnecting"
        if not self.present:
            return "drained" if self.is_drained else "silent"
        if self.record.quarantine:
            return "quarantined"
        return "draining" if self.is_closed else "ready"

    def view(self) -> NodeView:
        return NodeView(
            **self.record.model_dump(),
            state=self._state(),
            free_slots=len(self.free_slots()),
            heartbeat_age_s=self.heartbeat_age_s,
            jobs=sorted({assignment.job for assignment in self.assignments.values()}),
            health=describe_health(self.name, self.heartbeat.health),
        )


class Nodes:
    """Every node that has ever attached and has not been forgotten, whether or not it is there now."""

    def __init__(self, writer: WriteBehind, clock: AwakeClock) -> None:
        self._writer = writer
        self._clock = clock
        self.by_name = {name: Node(record, clock) for name, record in writer.take("node", NodeRecord).items()}
        self.snapshots_from: dict[str, int] = {}
        """For each job that has been placed, the attempt from which on nodes keep its snapshots."""
        self.succeeded: deque[str] = deque(maxlen=_TOLD_SUCCESSES)
        """The last jobs to have succeeded, of those whose nodes may have kept their state on disk."""
        self._watchers: dict[str, set[str]] = {}
        """For each owner of a `watch`, the nodes that try others on its behalf."""
        self._told_count = 0
        """How many nodes the agents have been told that there are."""

    def __iter__(self) -> Iterator[Node]:
        return iter(self.by_name.values())

    def attach(self, hello: pb.Node) -> Node:
        """Take a new stream from an agent, in place of any that its node had."""
        facts = {field: getattr(hello, field) for field in _FACTS}
        if hello.name not in self.by_name:
            self.by_name[hello.name] = Node(NodeRecord(**facts), self._clock)
        node = self.by_name[hello.name]
        has_changed = not node.record.is_expected or any(
            getattr(node.record, field) != value for field, value in facts.items()
        )
        if hello.instance != node.record.instance:
            if node.present:
                raise BadInput(f"--name: another agent is attached as '{hello.name}'. Give this one another name.")
            # Its processes and snapshots went with the last agent.
            node.assignments = {}
            node.hear(pb.Heartbeat())
            node.record.judged_event = 0
            for watcher in self.by_name.values():
                if watcher.watched:
                    watcher.send_assignments()
        if node.outbox:
            node.outbox.put_nowait(None)
        node.record = node.record.model_copy(update=facts | {"heard_at": now(), "is_expected": True})
        node.outbox = asyncio.Queue()
        node.has_attached = True
        node.heard_at = self._clock.now()
        node.leaving = False
        node.has_assignments_queued = False
        node.send_assignments()
        if has_changed or not node.stored_heard_at:  # After a failover, thousands attach that are as they were.
            self.save(node)
        return node

    def threads_for_a_slot(self) -> dict[str, int]:
        """Return each node's cores for one rank. Agents on one machine divide them among all their slots."""
        machine_of = {node.name: node.record.processors or node.name for node in self}
        slots_on = Counter[str]()
        for node in self:
            if node.present:
                slots_on[machine_of[node.name]] += node.record.slots
        return {node.name: max(1, node.record.cores // max(1, slots_on[machine_of[node.name]])) for node in self}

    def fill_in(self, assignments: pb.Assignments, node: Node) -> None:
        """Write what a node is to do straight into the message, as copying orders is most of a recovery's work."""
        for assignment in node.assignments.values():
            assignments.processes.add().CopyFrom(assignment)
        for names in node.watched.values():
            for name in names:
                peer = self.by_name.get(name)
                if peer and peer.peer_address:
                    assignments.watched_peers[name] = peer.peer_address
        assignments.snapshots_from.update(self.snapshots_from)
        assignments.succeeded.extend(self.succeeded)
        assignments.orphans.extend(node.orphans)
        assignments.self_check = node.check_id
        assignments.health.checks.extend(node.wanted_site_checks)
        assignments.nodes = self._told_count

    def set_pace(self) -> None:
        """Tell the agents how many they are. That is rounded up by as much as a quarter, so that it seldom changes."""
        count = len([node for node in self if node.silent_s < _COUNTED_S])
        step = 1 << max(6, count.bit_length() - 3)
        rounded = math.ceil(count / step) * step
        if rounded != self._told_count:
            self._told_count = rounded
            for node in self:
                node.send_assignments()

    def keep_snapshots(self, job: str, from_attempt: int | None) -> None:
        """Have the nodes drop the job's snapshots of earlier attempts, or with None, all of them."""
        if from_attempt is None:
            self.snapshots_from.pop(job, None)
        else:
            self.snapshots_from[job] = from_attempt
        for node in self:
            if any(held.job == job for held in node.heartbeat.snapshots):
                node.send_assignments()

    def watch(self, owner: str, pairs: Iterable[tuple[str, str]]) -> None:
        """Have the first node of each pair keep trying to reach the second, in place of what `owner` asked before."""
        wanted: dict[str, set[str]] = {}
        for name, peer in pairs:
            wanted.setdefault(name, set()).add(peer)
        for name in wanted.keys() | self._watchers.pop(owner, set()):
            node = self.by_name.get(name)
            if node is None:
                continue
            if node.watched.pop(owner, None) != wanted.get(name):
                node.send_assignments()
            if name in wanted:
                node.watched[owner] = wanted[name]
        if wanted:
            self._watchers[owner] = set(wanted)

    def links(self, pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], pb.PeerState | None]:
        """Return what has been found for each pair, or None if nothing yet. One that cannot be tried is left out."""
        states = {}
        for name, peer_name in pairs:
            node = self.by_name.get(name)
            peer = self.by_name.get(peer_name)
            if node and node.present and node.peer_address and peer and peer.peer_address:
                states[name, peer_name] = node.heartbeat.peers.get(peer_name)
        return states

    def health_of(self, name: str) -> pb.Health:
        node = self.by_name.get(name)
        return node.heartbeat.health if node else pb.Health()

    def save(self, node: Node) -> None:
        node.stored_heard_at = node.record.heard_at
        self._writer.put("node", node.name, node.record)

    def save_heartbeats(self, older_than_s: float = _STORE_HEARTBEAT_S) -> None:
        """Store the time of a node's last heartbeat when it falls silent, and otherwise when the stored one is old."""
        for node in self:
            is_expected = node.present or (node.record.is_expected and node.silent_s < RECONNECT_S)
            if is_expected != node.record.is_expected:
                node.record.is_expected = is_expected
                self.save(node)
            if not (node.record.heard_at and node.stored_heard_at):
                continue
            behind_s = (node.record.heard_at - node.stored_heard_at).total_seconds()
            allowed_s = older_than_s if node.present else 0
            if behind_s > allowed_s:
                self.save(node)

    def forget(self, node: Node) -> None:
        if node.outbox:  # A machine that is switched off does not close its connection.
            node.outbox.put_nowait(None)
        del self.by_name[node.name]
        self._writer.put("node", node.name, None)
