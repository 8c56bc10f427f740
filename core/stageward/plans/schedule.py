"""A schedule: the order in which each rank computes, and what each compute op reads."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from stageward.errors import BadInput
from stageward.plans.ops import COMPUTE, Op


class CyclicOrder(BadInput):
    """The compute order waits for itself, so no placement of transfers can make it finish."""


class Schedule:
    """Each rank's compute ops in order, without transfers or streams.

    The placement of stages and the counts of stages and micro-batches are read off the ops. Most methods assume a
    schedule in which `validity.schedule_flaws` finds nothing.
    """

    def __init__(self, ranks: Sequence[Sequence[Op]]) -> None:
        self.ranks = tuple(tuple(ops) for ops in ranks)
        self.rank_of = {op.stage: rank for rank, ops in enumerate(self.ranks) for op in ops}
        self.stages = max(self.rank_of, default=-1) + 1
        self.microbatches = max((op.microbatch for ops in self.ranks for op in ops), default=-1) + 1

    @cached_property
    def _by_action(self) -> dict[str, dict[tuple[int, int], Op]]:
        """The ops by action, then by stage and micro-batch. Looking an op up is quicker than making it anew."""
        tables: dict[str, dict[tuple[int, int], Op]] = {action: {} for action in COMPUTE}
        for ops in self.ranks:
            for op in ops:
                tables[op.action][op.stage, op.microbatch] = op
        return tables

    @cached_property
    def placement(self) -> list[int]:
        """The rank of each stage."""
        return [self.rank_of[stage] for stage in range(self.stages)]

    def backward(self, stage: int, microbatch: int) -> Op:
        """The op that turns the gradient of a stage's output into that of its input."""
        return self._by_action["B"].get(key := (stage, microbatch)) or self._by_action["I"][key]

    def compute_of(self, transfer: Op) -> Op:
        """The op whose result a send carries, or which reads what a receive delivers."""
        stage, action, microbatch = transfer
        return self._by_action["F"][stage, microbatch] if action[-1] == "F" else self.backward(stage, microbatch)

    def last_use(self, op: Op) -> Op:
        """The op after which nothing reads the memory of `op`'s stage and micro-batch."""
        key, tables = (op.stage, op.microbatch), self._by_action
        return tables["B"].get(key) or tables["W"].get(key) or tables["F"][key]  # An evaluation has no backward.

    def source(self, op: Op) -> Op | None:
        """The op of a neighbouring stage whose result `op` reads."""
        stage, action, microbatch = op
        if action == "F":
            return Op(stage - 1, "F", microbatch) if stage else None
        if action == "W" or stage == self.stages - 1:
            return None
        return self.backward(stage + 1, microbatch)

    def reads(self, op: Op) -> Iterator[Op]:
        """Every op whose result `op` directly reads."""
        if source := self.source(op):
            yield source
        if op.action != "F":
            yield op.doing("I" if op.action == "W" else "F")

    def in_dependency_order(self) -> Iterator[tuple[int, Op, Op | None]]:
        """Yield (rank, op, source) for every op, after its source and after the ops before it on its rank.

        Each rank runs until it needs a source that is not done, and goes on once that is. If ranks are still waiting
        when none can run, this raises `CyclicOrder`.
        """
        done: set[Op] = set()
        waiting: dict[Op, int] = {}
        cursors = [0] * len(self.ranks)
        runnable = list(range(len(self.ranks)))
        while runnable:
            rank = runnable.pop()
            while cursors[rank] < len(self.ranks[rank]):
                op = self.ranks[rank][cursors[rank]]
                source = self.source(op)
                if source and source not in done:
                    waiting[source] = rank
                    break
                yield rank, op, source
                done.add(op)
                cursors[rank] += 1
                if op in waiting:
                    runnable.append(waiting.pop(op))
        if waiting:
            stalls = [
                f"rank {rank} stops at {self.ranks[rank][cursors[rank]]}, which reads {source}"
                for source, rank in waiting.items()
            ]
            raise CyclicOrder(
                f"The compute order itself is a cycle: {'; '.join(stalls[:8])}. "
                "No choice of streams can cure that; reorder the compute ops."
            )

    def forward_only(self, microbatches: int) -> "Schedule":
        """The schedule of an evaluation, on the same placement of stages."""
        ranks: list[list[Op]] = [[] for _ in self.ranks]
        # Stage s runs micro-batch m at tick s + m, and within a tick the older micro-batch goes first.
        wave = [Op(stage, "F", index) for stage in range(self.stages) for index in range(microbatches)]
        for op in sorted(wave, key=lambda op: (op.stage + op.microbatch, op.microbatch)):
            ranks[self.rank_of[op.stage]].append(op)
        return Schedule(ranks)
