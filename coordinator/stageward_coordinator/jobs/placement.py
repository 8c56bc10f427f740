"""Where each of a job's ranks runs, and the processes that it asks the nodes for."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from stageward.job import Job
from stageward_coordinator import deadlines
from stageward_coordinator.diagnosis.rank_view import Observation
from stageward_coordinator.jobs.kind import Launch
from stageward_coordinator.jobs.stored import PlacedRank, StoredJob
from stageward_coordinator.nodes.registry import Node, Nodes
from stageward_proto import control_pb2 as pb

_UNSEEN = pb.ProcessState()


class Placement:
    """Maps one job's ranks to slots on nodes. Orders reach the ranks through it, and their reports come back."""

    def __init__(self, stored: StoredJob, launch: Launch, nodes: Nodes) -> None:
        self._stored, self._launch, self._nodes = stored, launch, nodes
        self.ranks = stored.supervision.ranks
        """Empty until the job is first placed."""

    @property
    def _job(self) -> Job:
        return self._stored.spec.job

    def unplaced(self) -> list[int]:
        """The ranks that need a slot."""
        if not self.ranks:
            return list(range(self._launch.ranks))
        return [rank for rank, placed in enumerate(self.ranks) if placed.vacant]

    def room(self, slots_of: Callable[[Node], int]) -> int:
        """How many of the job's ranks would fit, given that each group of them stays within a node."""
        group = self._launch.group_size
        return sum(slots_of(node) // group * group for node in self._nodes if self._can_use(node))

    def take_slots(self) -> None:
        """Place the unplaced ranks, on as few nodes as can be. There must be room, and `give` has to follow."""
        unplaced, group = self.unplaced(), self._launch.group_size
        free = {node: node.free_slots() for node in self._nodes if self._can_use(node)}

        def preference(node: Node) -> tuple[bool, bool, int, str]:
            """Nodes with GPUs come first. Of those, the tightest that takes all the ranks, or else the roomiest."""
            spare = len(free[node]) - len(unplaced)
            return not node.record.gpus, spare < 0, abs(spare), node.name

        slots = ((n, slot) for n in sorted(free, key=preference) for slot in free[n][: len(free[n]) // group * group])
        for rank, (node, slot) in zip(unplaced, slots, strict=False):
            facts = node.record
            threads = self.ranks[rank].threads if rank < len(self.ranks) else 0
            threads = threads or facts.threads or max(1, facts.cores // facts.slots)
            placed = PlacedRank(node=node.name, instance=facts.instance, slot=slot, process=_new_id(), threads=threads)
            self.ranks[rank : rank + 1] = [placed]
        if self._job.device == "auto":
            have_gpus = all(self._nodes.by_name[name].record.gpus for name in self.node_names())
            self._stored.change_job(device="cuda" if have_gpus else "cpu")

    def give(self, order_for: Callable[[int], pb.Order], *, stop: bool, restarts: int) -> None:
        """Tell the nodes which processes they should have, and what each should be doing."""
        job_json = self._job.model_dump_json(exclude={"files"})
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
                )
                node.assign(placed.process, assignment)

    def replace(self, ranks: Iterable[int]) -> None:
        """Give these ranks new processes in the same slots. `give` has to follow."""
        for rank in ranks:
            if node := self._node_of(rank):
                del node.assignments[self.ranks[rank].process]
            self.ranks[rank].process = _new_id()

    def vacate(self, only_node: str | None = None) -> None:
        """End the ranks' processes and free their slots, on all nodes or on one."""
        for rank, placed in enumerate(self.ranks):
            if only_node in (None, placed.node):
                if node := self._node_of(rank):
                    node.assign(placed.process, None)
                placed.vacant = True

    def observation(self, rank: int) -> Observation:
        placed, node = self.ranks[rank], self._node_of(rank)
        if node is None:
            return Observation(placed.node, _UNSEEN, float("inf"))
        return Observation(placed.node, node.states.get(placed.process, _UNSEEN), node.silent_s)

    async def read_stack(self, rank: int) -> str:
        node = self._node_of(rank)
        return await node.read_stack(self.ranks[rank].process, deadlines.STACK_S) if node else ""

    def node_names(self) -> list[str]:
        return sorted({placed.node for placed in self.ranks})

    def sharing_gpus(self) -> list[int]:
        """The ranks that have another of the job's on their GPU."""
        gpus = {
            rank: (placed.node, placed.slot % node.record.gpus)
            for rank, placed in enumerate(self.ranks)
            if self._job.device == "cuda" and (node := self._node_of(rank)) and node.record.gpus
        }
        ranks_on = Counter(gpus.values())
        return [rank for rank, gpu in gpus.items() if ranks_on[gpu] > 1]

    def _node_of(self, rank: int) -> Node | None:
        """None if the rank's agent has been replaced or forgotten, which means that its process is gone."""
        placed = self.ranks[rank]
        node = self._nodes.by_name.get(placed.node)
        return node if node and node.record.instance == placed.instance and not placed.vacant else None

    def _can_use(self, node: Node) -> bool:
        return node.takes_ranks and (self._job.device != "cuda" or node.record.gpus > 0)

    def _environments(self, restarts: int) -> Iterator[dict[str, str]]:
        """For each rank, what torchrun would set. The address of rank 0 comes with each order instead."""
        sizes, seen = Counter(placed.node for placed in self.ranks), Counter[str]()
        node_ranks = {name: number for number, name in enumerate(sizes)}
        sharing = set(self.sharing_gpus())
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
                "TORCHELASTIC_MAX_RESTARTS": self._job.max_recoveries,
            }
            seen[placed.node] += 1
            if rank in sharing:
                # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
                values["NCCL_HOSTID"] = placed.process
            yield {name: str(value) for name, value in values.items()} | self._job.env


def _new_id() -> str:
    return uuid.uuid4().hex[:16]
