"""The processes of one job: where each rank sits, and the orders that it is given."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from pydantic import BaseModel

from stageward.job import Job
from stageward_coordinator.diagnosis.job_view import Observation
from stageward_coordinator.nodes.registry import Node, Nodes
from stageward_proto import control_pb2 as pb


class Seat(BaseModel):
    node: str
    instance: str
    slot: int
    process: str
    vacant: bool = False
    """Its node was lost. The seat still remembers the thread count, which equal bits depend on."""
    threads: int


class Placement:
    def __init__(self, job_id: str, job: Job, folder: str, seats: list[Seat], nodes: Nodes) -> None:
        self._job_id, self.job, self.seats, self._nodes = job_id, job, seats, nodes
        self._folder = folder
        self.stop = False

    def node_of(self, rank: int) -> Node | None:
        """None if its agent has been replaced or forgotten, which means that the process is gone."""
        seat = self.seats[rank]
        node = self._nodes.by_name.get(seat.node)
        return node if node and node.record.instance == seat.instance and not seat.vacant else None

    def vacancies(self) -> list[int]:
        if not self.seats:
            return list(range(self.job.world_size))
        return [rank for rank, seat in enumerate(self.seats) if seat.vacant]

    def usable(self, node: Node) -> bool:
        return node.takes_ranks and (self.job.device != "cuda" or node.record.gpus > 0)

    def room(self, slots_of: Callable[[Node], int]) -> int:
        """How many of the job's ranks would fit, given that a tensor group stays within a node."""
        group = self.job.tensor_parallel.ranks
        return sum(slots_of(node) // group * group for node in self._nodes if self.usable(node))

    def take_seats(self) -> None:
        """Fill the vacancies, on as few nodes as can be. There must be room, and `give` has to follow."""
        vacancies, group = self.vacancies(), self.job.tensor_parallel.ranks
        free = {node: node.free_slots() for node in self._nodes if self.usable(node)}

        def preference(node: Node) -> tuple[bool, int, str]:
            spare = len(free[node]) - len(vacancies)
            return not node.record.gpus, spare if spare >= 0 else (1 << 20) - spare, node.name

        slots = ((n, slot) for n in sorted(free, key=preference) for slot in free[n][: len(free[n]) // group * group])
        for rank, (node, slot) in zip(vacancies, slots, strict=False):
            facts = node.record
            threads = self.seats[rank].threads if rank < len(self.seats) else 0
            threads = threads or facts.threads or max(1, facts.cores // facts.slots)
            seat = Seat(node=node.name, instance=facts.instance, slot=slot, process=_new_id(), threads=threads)
            self.seats[rank : rank + 1] = [seat]

    def give(self, order_for: Callable[[int], pb.Order], restarts: int) -> None:
        job_json = self.job.model_dump_json(exclude={"files"})
        for rank, environment in enumerate(self._environments(restarts)):
            if node := self.node_of(rank):
                seat = self.seats[rank]
                assignment = pb.Assignment(
                    process=seat.process,
                    job=self._job_id,
                    rank=rank,
                    slot=seat.slot,
                    threads=seat.threads,
                    job_json=job_json,
                    folder=self._folder,
                    environment=environment,
                    order=order_for(rank),
                    stop=self.stop,
                )
                node.assign(seat.process, assignment)

    def replace(self, ranks: Iterable[int]) -> None:
        """These ranks get new processes in the same slots. `give` has to follow."""
        for rank in ranks:
            if node := self.node_of(rank):
                del node.assignments[self.seats[rank].process]
            self.seats[rank].process = _new_id()

    def vacate(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if node := self.node_of(rank):
                node.assign(self.seats[rank].process, None)
            self.seats[rank].vacant = True

    def observation(self, rank: int) -> Observation:
        seat, node = self.seats[rank], self.node_of(rank)
        if node is None:
            return Observation(seat.node, _UNSEEN, float("inf"))
        return Observation(seat.node, node.states.get(seat.process, _UNSEEN), node.silent_s)

    def sharing_gpus(self) -> list[int]:
        """The ranks that have another of the job's on their GPU."""
        gpus = {
            rank: (seat.node, seat.slot % node.record.gpus)
            for rank, seat in enumerate(self.seats)
            if self.job.device == "cuda" and (node := self.node_of(rank)) and node.record.gpus
        }
        ranks_on = Counter(gpus.values())
        return [rank for rank, gpu in gpus.items() if ranks_on[gpu] > 1]

    def _environments(self, restarts: int) -> Iterator[dict[str, str]]:
        """What torchrun would set, less the address of rank 0, which comes with each order."""
        sizes, placed = Counter(seat.node for seat in self.seats), Counter[str]()
        node_ranks = {name: number for number, name in enumerate(sizes)}
        sharing = set(self.sharing_gpus())
        for rank, seat in enumerate(self.seats):
            values = {
                "RANK": rank,
                "ROLE_RANK": rank,
                "WORLD_SIZE": len(self.seats),
                "ROLE_WORLD_SIZE": len(self.seats),
                "LOCAL_RANK": placed[seat.node],
                "LOCAL_WORLD_SIZE": sizes[seat.node],
                "GROUP_RANK": node_ranks[seat.node],
                "GROUP_WORLD_SIZE": len(sizes),
                "OMP_NUM_THREADS": seat.threads,
                "TORCHELASTIC_RUN_ID": self._job_id,
                "TORCHELASTIC_RESTART_COUNT": restarts,
                "TORCHELASTIC_MAX_RESTARTS": self.job.max_recoveries,
            }
            placed[seat.node] += 1
            if rank in sharing:
                # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
                values["NCCL_HOSTID"] = seat.process
            yield {name: str(value) for name, value in values.items()} | self.job.env


_UNSEEN = pb.ProcessState()


def _new_id() -> str:
    return uuid.uuid4().hex[:16]
