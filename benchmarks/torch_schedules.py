"""The compute orders of PyTorch's built-in schedules, taken from the installed torch."""

import logging
from collections.abc import Iterator
from typing import Any
from unittest.mock import create_autospec

from torch.distributed.pipelining import PipelineStage, schedules

from stageward.plans.schedule import Schedule
from stageward.plans.schedule_csv import parse_schedule_csv

logging.getLogger("torch.distributed.pipelining").setLevel(logging.ERROR)

_LOOPED = ("ScheduleLoopedBFS", "ScheduleInterleaved1F1B", "ScheduleInterleavedZeroBubble")
BUILT_IN = [
    *((name, chunks) for name in _LOOPED for chunks in (2, 3, 4)),
    ("ScheduleZBVZeroBubble", 2),
    ("ScheduleDualPipeV", 2),
]


def torch_schedule(name: str, ranks: int, microbatches: int, chunks: int) -> Any:
    """PyTorch makes a schedule's order from stage objects, of which it reads only the counts."""
    stages = []
    for chunk in range(chunks):
        stage = create_autospec(PipelineStage, instance=True)
        stage.group_size, stage.group_rank, stage.num_stages = ranks, 0, ranks * chunks
        stage.stage_index, stage.submod, stage.group = chunk * ranks, None, None
        stages.append(stage)
    return getattr(schedules, name)(stages, microbatches)


def as_csv(order: dict[int, list[Any]]) -> bytes:
    return "\n".join(
        ",".join("" if cell is None else str(cell) for cell in order[rank]) for rank in sorted(order)
    ).encode()


def built_in_schedules(ranks: int, microbatches: int) -> Iterator[tuple[str, Schedule]]:
    """Those with several stages a rank that take these counts. GPipe and 1F1B have no order as data."""
    for name, chunks in BUILT_IN:
        try:
            order = torch_schedule(name, ranks, microbatches, chunks).pipeline_order
        except (ValueError, AssertionError):
            continue
        yield f"{name.removeprefix('Schedule')} x{chunks}", parse_schedule_csv(as_csv(order))
