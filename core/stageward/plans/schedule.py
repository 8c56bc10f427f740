"""A schedule: the order in which each rank computes, and what each compute op reads."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter

from stageward.errors import BadInput
from stageward.plans.ops import Op

_STAGE = itemgetter(0)
_MICROBATCH = itemgetter(2)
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
        self.rank_of: dict[int, int] = {}
        for rank, ops in enumerate(self.ranks):
            self.rank_of.update(dict.fromkeys(map(_STAGE, ops), rank))
        self.stages = max(self.rank_of, default=-1) + 1
        self.microbatches = max(map(_MICROBATCH, chain(*self.ranks)), default=-1) + 1

    @cached_property
    def _tables(self) -> tuple[OpTable, OpTable, OpTable]:
        forwards: OpTable = {stage: {} for stage in self.rank_of}
        backwards: OpTable = {stage: {} for stage in self.rank_of}
        weights: OpTable = {stage: {} for stage in self.rank_of}
        table_of = {"F": forwards, "B": backwards, "I": backwards, "W": weights}
        for ops in self.ranks:
            for op in ops:
                stage, action, microbatch = op
                table_of[action][stage][microbatch] = op
        last_uses = {stage: forwards[stage] | backwards[stage] | weights[stage] for stage in self.rank_of}
        return forwards, backwards, last_uses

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
        table = self.forwards if action.endswith("F") else self.backwards
        return table[stage][microbatch]

    def last_use(self, op: Op) -> Op:
        return self.last_uses[op.stage][op.microbatch]

    def source(self, op: Op) -> Op | None:
        """The op of a neighbouring stage whose result `op` reads."""
        stage, action, microbatch = op
        if action == "F":
            return self.forwards[stage - 1][microbatch] if stage else None
        if action == "W" or stage == self.stages - 1:
            return None
        return self.backwards[stage + 1][microbatch]

    def reads(self, op: Op) -> Iterator[Op]:
        """Every op whose result `op` directly reads."""
        source = self.source(op)
        if source:
            yield source
        if op.action != "F":
            yield op.doing("I" if op.action == "W" else "F")

    def forward_only(self, microbatches: int) -> "Schedule":
        """The schedule of an evaluation, on the same placement of stages."""
        ranks: list[list[Op]] = [[] for _ in self.ranks]
        # Stage s runs micro-batch m at tick s + m, and within a tick the older micro-batch goes first.
        forwards = [Op(stage, "F", index) for stage in range(self.stages) for index in range(microbatches)]
        for op in sorted(forwards, key=lambda op: (op.stage + op.microbatch, op.microbatch)):
            ranks[self.rank_of[op.stage]].append(op)
        return Schedule(ranks)
