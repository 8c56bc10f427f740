"""Where each of a job's ranks runs, and the processes that it asks the nodes for."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from stageward.spec.job import RECOVERIES_IN_A_ROW
from stageward.spec.script_job import AnyJob
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.rank_view import Observation
from stageward_coordinator.watchdog.jobs.launch import Launch
from stageward_coordinator.watchdog.jobs.stored import PlacedRank, StoredJob
from stageward_coordinator.watchdog.nodes.registry import Node, Nodes
from stageward_proto import control_pb2 as pb

_UNSEEN = pb.ProcessState()


class Placement:
    """Maps one job's ranks to slots on nodes. Orders reach the ranks through it, and their reports come back."""

    def __init__(self, stored: StoredJob, launch: Launch, nodes: Nodes) -> None:
        self._stored, self._launch, self._nodes = stored, launch, nodes
        self.ranks = stored.supervision.ranks
        """Empty until the job is first placed."""
        self._copies_go_to: dict[str, str] = {}
        """For each of the job's nodes, the address of the agent that keeps copies of its ranks' snapshots."""

    @property
    def _job(self) -> AnyJob:
        return self._stored.spec.job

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
        needed, group = len(self.unplaced()), self._launch.group_size
        slots = f"{needed} {'GPU ' if self._job.device == 'cuda' else ''}slot{'s' if needed > 1 else ''}"
        return f"{slots} ({group} on each node)" if self._launch.node_for_each_group and needed > group else slots

    def capacity(self, without: str | None = None) -> int:
        """How many ranks would fit if the job were placed anew, leaving out one node."""
        held = Counter(placed.node for rank, placed in enumerate(self.ranks) if self._node_of(rank))
        return self.room(lambda node: (len(node.free_slots()) + held[node.name]) * (node.name != without))

    def take_slots(self) -> None:
        """Place the unplaced ranks, on as few nodes as can be. There must be room, and `give` has to follow."""
        unplaced, free = self.unplaced(), self._free_slots()

        def preference(node: Node) -> tuple[bool, bool, int, str]:
            """Nodes with GPUs come first. Of those, the tightest that takes all the ranks, or else the roomiest."""
            spare = len(node.free_slots()) - len(unplaced)
            return not node.record.gpus, spare < 0, abs(spare), node.name

        shares = self._nodes.threads_for_a_slot()
        slots = ((node, slot) for node in sorted(free, key=preference) for slot in free[node])
        for rank, (node, slot) in zip(unplaced, slots, strict=False):
            facts = node.record
            threads = self.ranks[rank].threads if rank < len(self.ranks) else 0
            threads = threads or self._threads_in_env() or facts.threads or shares[node.name]
            placed = PlacedRank(node=node.name, instance=facts.instance, slot=slot, process=_new_id(), threads=threads)
            self.ranks[rank : rank + 1] = [placed]
        if self._job.device == "auto":
            have_gpus = all(self._nodes.by_name[name].record.gpus for name in self.node_names())
            self._stored.change_job(device="cuda" if have_gpus else "cpu")

    def give(self, order_for: Callable[[int], pb.Order], *, stop: bool, restarts: int) -> None:
        """Tell the nodes which processes they should have, and what each should be doing."""
        job_json = self._job.model_dump_json(exclude={"files"})
        self._nodes.snapshots_from[self._stored.record.id] = self._stored.supervision.snapshots_from
        self._choose_copy_targets()
        slots_on = defaultdict[str, list[int]](list)
        for placed in self.ranks if self._launch.launcher == pb.SCRIPT else ():
            slots_on[placed.node].append(placed.slot)
        for rank, environment in enumerate(self._environments(restarts)):
            if node := self._node_of(rank):
                placed = self.ranks[rank]
                assignment = pb.Assignment(
                    process=placed.process,
                    job=self._stored.record.id,
                    rank=rank,
                    slot=placed.slot,
                    threads=placed.threads,
                    job_json=job_json,
                    folder=self._stored.spec.folder,
                    environment=environment,
                    launcher=self._launch.launcher,
                    order=order_for(rank),
                    stop=stop,
                    job_environment=self._job.env,
                    copy_to=self._copies_go_to.get(placed.node, ""),
                    local_slots=slots_on[placed.node],
                )
                node.assign(placed.process, assignment)

    def tend_copies(self, attempt: int, are_safe: Iterable[bool]) -> None:
        """Keep the copies of a job on one node going somewhere, as other nodes come and go.

        Once all ranks' snapshots of this attempt `are_safe` on two nodes, those of earlier attempts may be dropped.
        """
        supervision, before = self._stored.supervision, self._copies_go_to
        if supervision.snapshots_from < attempt and all(are_safe):
            supervision.snapshots_from = attempt
            self._nodes.keep_snapshots(self._stored.record.id, attempt)
        if len(self._stored.record.nodes) == 1 and len(self._nodes.by_name) > 1:
            self._choose_copy_targets()
        for rank, placed in enumerate(self.ranks) if before != self._copies_go_to else ():
            if node := self._node_of(rank):
                node.assignments[placed.process].copy_to = self._copies_go_to.get(placed.node, "")
                node.send_assignments()

    def replace(self, ranks: Iterable[int]) -> None:
        """Give these ranks new processes. `give` has to follow.

        They keep their slots, unless their node has been drained or quarantined and there is room elsewhere.
        """
        group, leaving = self._launch.group_size, set[int]()
        for rank in ranks:
            placed, process = self.ranks[rank], _new_id()
            if node := self._node_of(rank):
                node.assignments[process] = node.assignments.pop(placed.process)
                if node.is_closed:
                    leaving.update(range(rank - rank % group, rank - rank % group + group))
            placed.process = process
        if leaving and not self.unplaced() and len(leaving) <= self.free_room():
            self.vacate(leaving)
            self.take_slots()

    def vacate(self, ranks: Iterable[int]) -> None:
        """End these ranks' processes and free their slots."""
        for rank in ranks:
            if node := self._node_of(rank):
                node.assign(self.ranks[rank].process, None)
            self.ranks[rank].vacant = True

    def resize(self, launch: Launch) -> None:
        self.vacate(range(len(self.ranks)))
        self._launch = launch
        self.ranks[:] = [
            PlacedRank(node="", instance="", slot=0, process="", vacant=True, threads=0) for _ in range(launch.ranks)
        ]

    def regroup(self, without: Collection[int]) -> None:
        """Number those slots anew whose nodes are there, and give each a new process. `give` has to follow.

        If there are none, any free slot will do, since saving a snapshot needs no GPU. Failing that, no rank is left.
        """
        left = {
            rank: (node, placed.slot)
            for rank, placed in enumerate(self.ranks)
            if (node := self._node_of(rank)) and node.present
        }
        sound = [place for rank, place in left.items() if rank not in without]
        free = [(node, slot) for node in self._nodes if node.takes_ranks for slot in node.free_slots()]
        self.vacate(range(len(self.ranks)))
        self.ranks[:] = [
            PlacedRank(node=node.name, instance=node.record.instance, slot=slot, process=_new_id(), threads=1)
            for node, slot in sound or free[:1] or left.values()
        ]

    def release(self) -> None:
        """Free all that the job holds on any node."""
        self.vacate(range(len(self.ranks)))
        self._nodes.keep_snapshots(self._stored.record.id, None)
        for node in self._nodes:
            if node.peer_address in self._copies_go_to.values():  # A copy may have come since its last heartbeat.
                node.send_assignments()

    def observations(self) -> Iterator[Observation]:
        """One for each rank, in their order."""
        last, silence = None, (float("inf"), False, 0.0)
        for rank, placed in enumerate(self.ranks):
            if (node := self._node_of(rank)) is None:
                yield Observation(placed.node, _UNSEEN, float("inf"))
                continue
            if node.heartbeat is not last:
                last, silence = node.heartbeat, (node.silent_s, node.outbox is None, node.slack_s)
            yield Observation(placed.node, node.states.get(placed.process, _UNSEEN), *silence)

    async def read_stack(self, rank: int, timeout_s: float = deadlines.STACK_S) -> str:
        node = self._node_of(rank)
        return await node.read_stack(self.ranks[rank].process, timeout_s) if node else ""

    def node_names(self) -> list[str]:
        return sorted({placed.node for placed in self.ranks if placed.node})

    def ranks_on(self, node: str | None) -> tuple[int, ...]:
        return tuple(rank for rank, placed in enumerate(self.ranks) if placed.node == node)

    def other_nodes(self) -> list[Node]:
        """The sound nodes on which the job has no rank."""
        own = set(self.node_names())
        return [node for node in self._nodes if node.takes_ranks and node.name not in own]

    def sharing_gpus(self) -> list[int]:
        """The ranks that have another of the job's on their GPU."""
        gpus = {
            rank: (placed.node, placed.slot % node.record.gpus)
            for rank, placed in enumerate(self.ranks)
            if self._job.device == "cuda" and (node := self._node_of(rank)) and node.record.gpus
        }
        ranks_on = Counter(gpus.values())
        return [rank for rank, gpu in gpus.items() if ranks_on[gpu] > 1]

    def _fitting(self, slots: int) -> int:
        groups = slots // self._launch.group_size
        return self._launch.group_size * (min(groups, 1) if self._launch.node_for_each_group else groups)

    def _free_slots(self) -> dict[Node, list[int]]:
        """The slots that the job could take on each node."""
        taken = {self._node_of(rank) for rank in range(len(self.ranks))} if self._launch.node_for_each_group else ()
        free = {node: node.free_slots() for node in self._nodes if self._can_use(node) and node not in taken}
        return {node: slots[: self._fitting(len(slots))] for node, slots in free.items()}

    def _node_of(self, rank: int) -> Node | None:
        """None if the rank's agent has been replaced or forgotten, which means that its process is gone."""
        placed = self.ranks[rank]
        node = self._nodes.by_name.get(placed.node)
        return node if node and node.record.instance == placed.instance and not placed.vacant else None

    def _choose_copy_targets(self) -> None:
        """Each node's copies go to the job's next node. A job on one node uses any other, and stays with that."""
        names = list(dict.fromkeys(placed.node for rank, placed in enumerate(self.ranks) if self._node_of(rank)))
        targets = [self._nodes.by_name[name] for name in names[1:] + names[:1]]
        if len(names) == 1:
            others = self.other_nodes()
            targets = [node for node in others if node.peer_address in self._copies_go_to.values()] + others
        self._copies_go_to = {name: node.peer_address for name, node in zip(names, targets, strict=False)}
        for node in targets[: len(names)]:
            node.send_assignments()  # It has to know of the job.

    def _threads_in_env(self) -> int:
        threads = self._job.env.get("OMP_NUM_THREADS", "")
        return int(threads) if threads.isdecimal() else 0

    def _can_use(self, node: Node) -> bool:
        return node.takes_ranks and (self._job.device != "cuda" or node.record.gpus > 0)

    def _environments(self, restarts: int) -> Iterator[dict[str, str]]:
        """For each rank, what torchrun would set. The address of rank 0 comes with each order instead."""
        sizes, seen = Counter(placed.node for placed in self.ranks), Counter[str]()
        node_ranks = {name: number for number, name in enumerate(sizes)}
        sharing, limit = set(self.sharing_gpus()), self._job.max_recoveries
        for rank, placed in enumerate(self.ranks):
            values = {
                "RANK": rank,
                "ROLE_RANK": rank,
                "WORLD_SIZE": len(self.ranks),
                "ROLE_WORLD_SIZE": len(self.ranks),
                "LOCAL_RANK": seen[placed.node],
                "LOCAL_WORLD_SIZE": sizes[placed.node],
                "GROUP_RANK": node_ranks[placed.node],
                "GROUP_WORLD_SIZE": len(sizes),
                "OMP_NUM_THREADS": placed.threads,
                "TORCHELASTIC_RUN_ID": self._stored.record.id,
                "TORCHELASTIC_RESTART_COUNT": restarts,
                "TORCHELASTIC_MAX_RESTARTS": restarts + RECOVERIES_IN_A_ROW if limit is None else limit,
            }
            seen[placed.node] += 1
            if rank in sharing:
                # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
                values["NCCL_HOSTID"] = placed.process
            yield {name: str(value) for name, value in values.items()} | self._job.env


def _new_id() -> str:
    return uuid.uuid4().hex[:16]
