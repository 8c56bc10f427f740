"""Where each of a job's ranks runs, and the processes that it asks the nodes for."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.jobs.environments import rank_environments
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.recoveries import RecoveryPolicy
from stageward_coordinator.watchdog.jobs.shares import NodeShares
from stageward_coordinator.watchdog.jobs.stacks import StackEvidence, of_one_rank
from stageward_coordinator.watchdog.jobs.stored import PlacedRank, StoredJob
from stageward_coordinator.watchdog.nodes.registry import Node, Nodes
from stageward_proto import control_pb2 as pb


class Placement:
    """Maps one job's ranks to slots on nodes. Orders reach the ranks through it, and their reports come back."""

    def __init__(self, stored: StoredJob, launch: Launch, policy: RecoveryPolicy, nodes: Nodes) -> None:
        self._stored = stored
        self._launch = launch
        self._policy = policy
        self._nodes = nodes
        self.ranks = stored.supervision.ranks
        """Empty until the job is first placed."""
        self._by_node: NodeShares | None = None
        self._copies_go_to: dict[str, str] = {}
        """For each of the job's nodes, the address of the agent that keeps copies of its ranks' snapshots."""

    @property
    def _needs_gpus(self) -> bool:
        return self._stored.spec.job.device == "cuda"

    def unplaced(self) -> list[int]:
        """The ranks that need a slot."""
        if not self.ranks:
            return list(range(self._launch.ranks))
        return [rank for rank, placed in enumerate(self.ranks) if placed.vacant]

    def room(self, slots_of: Callable[[Node], int]) -> int:
        """How many of the job's ranks would fit, given that each group of them stays within a node."""
        return sum(self._fitting(slots_of(node)) for node in self._nodes if self._can_use(node))

    def free_room(self) -> int:
        """How many more of its ranks would fit now."""
        return sum(map(len, self._free_slots().values()))

    def describe_need(self) -> str:
        """Say which slots the job lacks, as in "8 GPU slots (4 on each node)"."""
        needed = len(self.unplaced())
        group_size = self._launch.group_size
        noun = "GPU slot" if self._needs_gpus else "slot"
        slots = f"{needed} {noun}s" if needed > 1 else f"{needed} {noun}"
        if self._launch.node_for_each_group and needed > group_size:
            return f"{slots} ({group_size} on each node)"
        return slots

    def capacity(self, without: str | None = None) -> int:
        """How many ranks would fit if the job were placed anew, leaving out one node."""
        own_slots = Counter(placed.node for _, placed, _ in self._live_ranks())

        def usable_slots(node: Node) -> int:
            return 0 if node.name == without else len(node.free_slots()) + own_slots[node.name]

        return self.room(usable_slots)

    def next_nodes(self) -> list[Node]:
        """The nodes that `take_slots` would put the unplaced ranks on."""
        return list(dict.fromkeys(node for node, _ in self._next_slots()))

    def take_slots(self) -> None:
        """Place the unplaced ranks, on as few nodes as can be. There must be room, and `give` has to follow."""
        self._by_node = None
        cores_for_a_slot = self._nodes.threads_for_a_slot()
        for rank, (node, slot) in zip(self.unplaced(), self._next_slots(), strict=False):
            threads = self._threads_in_env() or node.record.threads or cores_for_a_slot[node.name]
            if rank < len(self.ranks):  # A rank that moves keeps its thread count, which equal bits depend on.
                self.ranks[rank] = _new_process(node, slot, self.ranks[rank].threads or threads)
            else:
                self.ranks.append(_new_process(node, slot, threads))
        if self._stored.spec.job.device == "auto":
            have_gpus = all(self._nodes.by_name[name].record.gpus for name in self.node_names())
            self._stored.change_job(device="cuda" if have_gpus else "cpu")

    def give(self, order_for: Callable[[int], pb.Order], *, stop: bool, restarts: int) -> None:
        """Tell the nodes which processes they should have, and what each should be doing."""
        job = self._stored.spec.job
        job_id = self._stored.record.id
        job_json = job.model_dump_json(exclude={"files"})
        self._nodes.snapshots_from[job_id] = self._stored.supervision.snapshots_from
        self._choose_copy_targets()
        slots_on = defaultdict[str, list[int]](list)
        for placed in self.ranks:
            slots_on[placed.node].append(placed.slot)
        environments = list(rank_environments(job_id, self.ranks, set(self.sharing_gpus()), self._policy, restarts))
        for rank, placed, node in self._live_ranks():
            assignment = pb.Assignment(
                process=placed.process,
                job=job_id,
                rank=rank,
                slot=placed.slot,
                threads=placed.threads,
                job_json=job_json,
                folder=self._stored.spec.folder,
                code_origin=self._stored.spec.code_origin,
                environment=environments[rank] | job.env,
                launcher=self._launch.launcher,
                order=order_for(rank),
                stop=stop,
                job_environment=job.env,
                copy_to=self._copies_go_to.get(placed.node, ""),
                local_slots=slots_on[placed.node],
            )
            node.assign(placed.process, assignment)

    def tend_copies(self, attempt: int, are_safe: Iterable[bool]) -> None:
        """Keep the copies of a job on one node going somewhere, as other nodes come and go.

        Once all ranks' snapshots of this attempt `are_safe` on two nodes, those of earlier attempts may be dropped.
        """
        supervision = self._stored.supervision
        if supervision.snapshots_from < attempt and all(are_safe):
            supervision.snapshots_from = attempt
            self._nodes.keep_snapshots(self._stored.record.id, attempt)
        earlier_targets = self._copies_go_to
        if len(self._stored.record.nodes) == 1 and len(self._nodes.by_name) > 1:
            self._choose_copy_targets()
        if self._copies_go_to == earlier_targets:
            return
        for _, placed, node in self._live_ranks():
            node.assignments[placed.process].copy_to = self._copies_go_to.get(placed.node, "")
            node.send_assignments()

    def replace(self, ranks: Iterable[int]) -> None:
        """Give these ranks new processes. `give` has to follow.

        They keep their slots, unless their node has been drained or quarantined and there is room elsewhere.
        """
        self._by_node = None
        leaving = set[int]()
        for rank in ranks:
            placed = self.ranks[rank]
            process = _new_id()
            node = self._node_of(rank)
            if node:
                node.assignments[process] = node.assignments.pop(placed.process)
                if node.is_closed:
                    leaving.update(self.with_their_groups([rank]))
            placed.process = process
        if leaving and not self.unplaced() and len(leaving) <= self.free_room():
            self.vacate(leaving)
            self.take_slots()

    def vacate(self, ranks: Iterable[int]) -> None:
        """End these ranks' processes and free their slots."""
        self._by_node = None
        for rank in ranks:
            node = self._node_of(rank)
            if node:
                node.assign(self.ranks[rank].process, None)
            self.ranks[rank].vacant = True

    def spare_for(self, ranks: Collection[int], leaving: str) -> Node | None:
        """Return another node that has room for these ranks now, in slots that are not known to be slow."""
        room = {node: len(_sound_slots(node, slots)) for node, slots in self._free_slots().items()}
        fitting = [node for node in room if node.name != leaving and room[node] >= len(ranks)]
        return min(fitting, key=lambda node: (room[node], node.name), default=None)

    def move(self, ranks: Collection[int], target: Node) -> None:
        """Give these ranks free slots of `target`, and mark those that they leave as slow. `give` has to follow."""
        slots = sorted(target.free_slots(), key=target.is_slow)
        for rank, slot in zip(ranks, slots, strict=False):
            placed = self.ranks[rank]
            origin = self._node_of(rank)
            if origin:
                origin.mark_slow(placed.slot, deadlines.SLOW_SLOT_S)
            self.vacate([rank])
            self.ranks[rank] = _new_process(target, slot, placed.threads)

    def with_their_groups(self, ranks: Iterable[int]) -> tuple[int, ...]:
        """Add the ranks that have to share a node with these."""
        size = self._launch.group_size
        return tuple(sorted({rank - rank % size + member for rank in ranks for member in range(size)}))

    def resize(self, launch: Launch) -> None:
        """Give up all slots, and wait for those of another launch."""
        self.vacate(range(len(self.ranks)))
        self._launch = launch
        if not self.ranks:  # It has never been placed, and keeps its turn in the queue.
            return
        if launch.ranks == len(self.ranks):  # The ranks keep their thread counts, which equal bits depend on.
            return
        self.ranks[:] = [
            PlacedRank(node="", instance="", slot=0, process="", vacant=True, threads=0) for _ in range(launch.ranks)
        ]

    def regroup(self, without: Collection[int]) -> None:
        """Number those slots anew whose nodes are there, and give each a new process. `give` has to follow.

        If there are none, any free slot will do, since saving a snapshot needs no GPU. Failing that, no rank is left.
        """
        present = {rank: (node, placed.slot) for rank, placed, node in self._live_ranks() if node.present}
        sound = [place for rank, place in present.items() if rank not in without]
        free = [(node, slot) for node in self._nodes if node.takes_ranks for slot in node.free_slots()]
        places = sound or free[:1] or list(present.values())
        self.vacate(range(len(self.ranks)))
        self.ranks[:] = [_new_process(node, slot, threads=1) for node, slot in places]

    def release(self) -> None:
        """Free all that the job holds on any node."""
        self.vacate(range(len(self.ranks)))
        self._nodes.keep_snapshots(self._stored.record.id, None)
        copy_targets = set(self._copies_go_to.values())
        for node in self._nodes:
            if node.peer_address in copy_targets:  # A copy may have come since its last heartbeat.
                node.send_assignments()

    def by_node(self) -> NodeShares:
        """Return the ranks by node. It is the same object until a rank gets another process, or loses its own."""
        if self._by_node is None:
            self._by_node = NodeShares.of(self.ranks)
        return self._by_node

    async def read_stack(self, rank: int, timeout_s: float = deadlines.STACK_S) -> StackEvidence:
        node = self._node_of(rank)
        return of_one_rank(rank, await node.read_stacks(self.ranks[rank].process, timeout_s) if node else [])

    def node_names(self) -> list[str]:
        return sorted({placed.node for placed in self.ranks if placed.node})

    def leaving_nodes(self) -> tuple[str, ...]:
        """The job's nodes whose agents have been told to stop."""
        return tuple(sorted({node.name for _, _, node in self._live_ranks() if node.leaving}))

    def is_at_rest(self, order: pb.Order) -> bool:
        """Whether all ranks that can still be heard have carried out this order to come to rest."""
        for _, placed, node in self._live_ranks():
            report = node.state_of(placed.process).report
            if node.present and not (report.done and report.attempt == order.attempt):
                return False
        return True

    def ranks_on(self, node: str | None) -> tuple[int, ...]:
        return tuple(rank for rank, placed in enumerate(self.ranks) if placed.node == node)

    def other_nodes(self) -> list[Node]:
        """The sound nodes on which the job has no rank."""
        own_names = set(self.node_names())
        return [node for node in self._nodes if node.takes_ranks and node.name not in own_names]

    def sharing_gpus(self) -> list[int]:
        """The ranks that have another of the job's on their GPU."""
        if not self._needs_gpus:
            return []
        gpus = {}
        for rank, placed, node in self._live_ranks():
            if node.record.gpus:
                gpus[rank] = (placed.node, placed.slot % node.record.gpus)
        ranks_on = Counter(gpus.values())
        return [rank for rank, gpu in gpus.items() if ranks_on[gpu] > 1]

    def _fitting(self, slots: int) -> int:
        """How many of a node's slots the job can use, in whole groups."""
        groups = slots // self._launch.group_size
        if self._launch.node_for_each_group:
            groups = min(groups, 1)
        return groups * self._launch.group_size

    def _next_slots(self) -> list[tuple[Node, int]]:
        """Choose slots for the unplaced ranks. A group of slots with a slow one is taken only for want of others."""
        needed = len(self.unplaced())
        free = self._free_slots()

        def preference(node: Node) -> tuple[bool, bool, int, str]:
            """Nodes with GPUs come first. Of those, the tightest that takes all the ranks, or else the roomiest."""
            spare = len(_sound_slots(node, node.free_slots())) - needed
            return not node.record.gpus, spare < 0, abs(spare), node.name

        slots = [(node, slot) for node in sorted(free, key=preference) for slot in free[node]]
        size = self._launch.group_size
        groups = [slots[first : first + size] for first in range(0, len(slots), size)]
        groups.sort(key=lambda group: any(node.is_slow(slot) for node, slot in group))
        return [place for group in groups for place in group][:needed]

    def _free_slots(self) -> dict[Node, list[int]]:
        """The slots that the job could take on each node."""
        taken = set[Node]()
        if self._launch.node_for_each_group:
            taken = {node for _, _, node in self._live_ranks()}
        free = {node: node.free_slots() for node in self._nodes if self._can_use(node) and node not in taken}
        return {node: sorted(slots, key=node.is_slow)[: self._fitting(len(slots))] for node, slots in free.items()}

    def _node_of(self, rank: int) -> Node | None:
        """Return a rank's node, or None if its process is gone: it has no slot, or its agent has been replaced."""
        placed = self.ranks[rank]
        node = self._nodes.by_name.get(placed.node)
        if node is None or placed.vacant or node.record.instance != placed.instance:
            return None
        return node

    def _live_ranks(self) -> Iterator[tuple[int, PlacedRank, Node]]:
        """Yield each rank that has a node, with its slot and that node."""
        for rank, placed in enumerate(self.ranks):
            node = self._node_of(rank)
            if node:
                yield rank, placed, node

    def _choose_copy_targets(self) -> None:
        """Send each node's snapshot copies to the job's next node. A job on one node takes any other, and keeps it."""
        names = list(dict.fromkeys(placed.node for _, placed, _ in self._live_ranks()))
        if len(names) == 1:
            others = self.other_nodes()
            in_use = [node for node in others if node.peer_address in self._copies_go_to.values()]
            targets = (in_use or others)[:1]
        else:
            targets = [self._nodes.by_name[name] for name in names[1:] + names[:1]]
        self._copies_go_to = {name: node.peer_address for name, node in zip(names, targets, strict=False)}
        for node in targets:
            node.send_assignments()  # It has to know of the job.

    def _threads_in_env(self) -> int:
        threads = self._stored.spec.job.env.get("OMP_NUM_THREADS", "")
        return int(threads) if threads.isdecimal() else 0

    def _can_use(self, node: Node) -> bool:
        if node.name == self._stored.supervision.avoided_node:
            return False
        return node.takes_ranks and (node.record.gpus > 0 or not self._needs_gpus)


def _sound_slots(node: Node, slots: Iterable[int]) -> list[int]:
    """Leave out the slots that a straggler has been moved away from."""
    return [slot for slot in slots if not node.is_slow(slot)]


def _new_process(node: Node, slot: int, threads: int) -> PlacedRank:
    return PlacedRank(node=node.name, instance=node.record.instance, slot=slot, process=_new_id(), threads=threads)


def _new_id() -> str:
    return uuid.uuid4().hex[:16]
