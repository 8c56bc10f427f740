"""Reads the stacks of all of a job's ranks, and joins those that are equal."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stageward.topology import name_ranks
from stageward_coordinator.stack_records import StackGroup
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.jobs.stored import PlacedRank
from stageward_coordinator.watchdog.nodes.registry import Nodes
from stageward_proto import control_pb2 as pb
from stageward_proto.stacks import no_stack, stack_text


class SharedStack(NamedTuple):
    """A stack, and the ranks that have it."""

    stack: pb.RankStack
    ranks: list[int]
    started_by: int | None = None
    """If set, `ranks` are inner ranks whose numbers hold only below this placed rank."""


class StackEvidence(NamedTuple):
    """Stacks in both forms that users get."""

    text: str
    groups: list[StackGroup]


async def read_stacks(placed_ranks: Sequence[PlacedRank], nodes: Nodes) -> list[SharedStack]:
    async def read(placed: PlacedRank) -> Sequence[pb.RankStack]:
        node = nodes.by_name.get(placed.node)
        if node is None or placed.vacant:
            return [no_stack("the rank is waiting for a node.")]
        return await node.read_stacks(placed.process, deadlines.ALL_STACKS_S)

    return join_equal(await asyncio.gather(*map(read, placed_ranks)))


def join_equal(by_placed_rank: Sequence[Sequence[pb.RankStack]]) -> list[SharedStack]:
    """Inner ranks go by their own numbers, and if those repeat, by the rank that has started them too."""
    numbered = [
        (placed, stack.inner_rank if stack.HasField("inner_rank") else placed, stack)
        for placed, stacks in enumerate(by_placed_rank)
        for stack in stacks
    ]
    numbers_repeat = len({number for _, number, _ in numbered}) < len(numbered)
    shared: dict[tuple[int | None, str], SharedStack] = {}
    for placed, number, stack in sorted(numbered, key=lambda each: each[1]):
        started_by = placed if numbers_repeat and stack.HasField("inner_rank") else None
        key = started_by, stack_text(stack)
        shared.setdefault(key, SharedStack(stack, [], started_by)).ranks.append(number)
    return list(shared.values())


def stacks_text(stacks: Iterable[SharedStack]) -> str:
    blocks = []
    for stack, ranks, started_by in stacks:
        origin = "" if started_by is None else f" of those that rank {started_by} has started"
        blocks.append(f"{name_ranks(ranks).capitalize()}{origin}:\n{stack_text(stack)}")
    return "\n\n".join(blocks)


def of_many_ranks(stacks: Sequence[SharedStack]) -> StackEvidence:
    return StackEvidence(stacks_text(stacks), [StackGroup.of(*shared) for shared in stacks])


def of_one_rank(rank: int, stacks: Sequence[pb.RankStack]) -> StackEvidence:
    """`stacks` has the rank's own, or those of its inner ranks."""
    blocks = []
    groups = []
    for stack in stacks:
        is_inner = stack.HasField("inner_rank")
        heading = f"Rank {stack.inner_rank}:\n" if is_inner else ""
        blocks.append(heading + stack_text(stack))
        groups.append(StackGroup.of(stack, [stack.inner_rank if is_inner else rank]))
    return StackEvidence("\n\n".join(blocks), groups)
