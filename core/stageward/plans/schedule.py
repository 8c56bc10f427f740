"""A schedule: the order in which each rank computes, and what each compute op reads."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter

from stageward.errors import BadInput
from stageward.plans.ops import Op

_STAGE, _MICROBATCH = itemgetter(0), itemgetter(2)
OpTable = dict[int, dict[int, Op]]
"""Ops by stage, and then by micro-batch. Looking an op up is quicker than making it anew."""


class CyclicOrder(BadInput):
    """The compute order waits for itself, so no placement of transfers can make it finish."""


class Schedule:
    """Each rank's compute ops in order, without transfers or streams.

    The placement of stages and the counts of stages and micro-batches are read off the ops. Most methods assume a
    schedule in which `validity.schedule_flaws` finds nothing.
    """

    def __init__(self, ranks: Sequence[Sequence[Op]]) -> None:
        self.ranks = tuple(tuple(ops) for ops in ranks)
        self.rank_of = {stage: rank for rank, ops in enumerate(self.ranks) for stage in dict.fromkeys(map(_STAGE, ops))}
        self.stages = max(self.rank_of, default=-1) + 1
        self.microbatches = max(map(_MICROBATCH, chain(*self.ranks)), default=-1) + 1

    @cached_property
    def _tables(self) -> tuple[OpTable, OpTable, OpTable]:
        forwards, backwards, weights = ({stage: dict[int, Op]() for stage in self.rank_of} for _ in range(3))
        table_of = {"F": forwards, "B": backwards, "I": backwards, "W": weights}
        for ops in self.ranks:
            for op in ops:
                table_of[op[1]][op[0]][op[2]] = op
        return forwards, backwards, {stage: forwards[stage] | backwards[stage] | weights[stage] for stage in forwards}

    @cached_property
    def forwards(self) -> OpTable:
        return self._tables[0]

    @cached_property
    def backwards(self) -> OpTable:
        """The ops that turn the gradient of a stage's output into that of its input: each a B or an I."""
        return self._tables[1]

    @cached_property
    def last_uses(self) -> OpTable:
        """The ops after which nothing reads the memory of a stage and micro-batch. In an evaluation, the forwards."""
        return self._tables[2]

    @cached_property
    def placement(self) -> list[int]:
        """The rank of each stage."""
        return [self.rank_of[stage] for stage in range(self.stages)]

    def compute_of(self, transfer: Op) -> Op:
        """The op whose result a send carries, or which reads what a receive delivers."""
        stage, action, microbatch = transfer
        return (self.forwards if action[-1] == "F" else self.backwards)[stage][microbatch]

    def last_use(self, op: Op) -> Op:
        return self.last_uses[op.stage][op.microbatch]

    def source(self, op: Op) -> Op | None:
        """The op of a neighbouring stage whose result `op` reads."""
        stage, action, microbatch = op
        if action == "F":
            return self.forwards[stage - 1][microbatch] if stage else None
        return None if action == "W" or stage == self.stages - 1 else self.backwards[stage + 1][microbatch]

    def reads(self, op: Op) -> Iterator[Op]:
        """Every op whose result `op` directly reads."""
        if source := self.source(op):
            yield source
        if op.action != "F":
            yield op.doing("I" if op.action == "W" else "F")

    def forward_only(self, microbatches: int) -> "Schedule":
        """The schedule of an evaluation, on the same placement of stages."""
        ranks: list[list[Op]] = [[] for _ in self.ranks]
        # Stage s runs micro-batch m at tick s + m, and within a tick the older micro-batch goes first.
        wave = [Op(stage, "F", index) for stage in range(self.stages) for index in range(microbatches)]
        for op in sorted(wave, key=lambda op: (op.stage + op.microbatch, op.microbatch)):
            ranks[self.rank_of[op.stage]].append(op)
        return Schedule(ranks)
