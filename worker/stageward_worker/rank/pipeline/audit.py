"""Compares, now and then, what several ranks have to hold alike: copies of a parameter, and each micro-batch."""

import torch

from stageward.checks import Check
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.sketches import Sketch, differ, sketch

_EARLY_STEPS, _EVERY_STEPS = (0, 1, 10), 100
_TOLERANCE, _FLOAT64_TOLERANCE = 1e-5, 1e-10
"""Copies get the same updates, so only another kind of processor can set them apart, by its rounding."""


class CopiesDiffer(Exception):
    """The job has stopped being one model."""


def is_due(model: Model, step: int) -> bool:
    """Whether there is an audit after this step. Step 0 stands for the weights as they are built."""
    job = model.context.job
    is_time = step in _EARLY_STEPS or step % _EVERY_STEPS == 0 or step == model.context.workload.steps
    return is_time and job.world_size > 1 and Check.COPIES not in job.waive


def audit(model: Model, hosts: HostGroup) -> None:
    """Raise on each rank that differs from the first rank to hold the same thing."""
    step, own = model.state.committed.step, _held(model)
    everyone = hosts.gather_json("comparing copies", {subject: found for subject, (found, _) in own.items()})
    for subject, (found, tolerance) in own.items():
        first = next(rank for rank, held in enumerate(everyone) if subject in held)
        if not differ(everyone[first][subject], found, tolerance):
            continue
        difference = f"ranks {first} and {hosts.rank} differ in {subject.partition('|')[0]}"
        if step == 0:
            raise Check.COPIES.refusal(
                f"workload: as they are built, {difference}. layer() has to give the same weights on every rank: "
                "draw them from torch's global generator, or from one with a fixed seed."
            )
        raise CopiesDiffer(
            f"{difference}. Look for code that depends on the rank, or that changes it from one replica's data in some "
            "later forward. Make such a change in the optimizer's step."
        )


def _held(model: Model) -> dict[str, tuple[list[Sketch], float]]:
    """Return a sketch and a tolerance of each thing that another rank has too. A bar ends the name that users see."""
    context, sharding = model.context, model.sharding
    held, seen = {}, set()
    is_sharded = sharding.divides_updates and model.state.committed.step > 0
    for name, parameter in sharding.parameters.items():
        is_split, first = name in sharding.splits.dimensions, context.workload.tied.get(name)
        has_copies = context.job.data_parallel.ranks > 1 or first or (context.tensor_group.size > 1 and not is_split)
        if has_copies and (first or id(parameter)) not in seen:
            seen.add(first or id(parameter))
            tolerance = _FLOAT64_TOLERANCE if parameter.dtype == torch.float64 else _TOLERANCE
            own, piece = parameter, str(sharding.tensor_rank) if is_split else ""
            if is_sharded and parameter.requires_grad:  # Only its own share is current, and the sync copies that.
                if not (shard := sharding.shards.get(first or name)):
                    continue
                own, piece = shard.parameter, f"{piece} {shard.elements}"
            held[f"the parameter {first or name}|{piece}"] = [sketch(own)], tolerance
    for stage in model.stages.values():
        if stage.data_read and Check.DATA not in context.job.waive:
            step, index, found = stage.data_read
            held[f"what microbatch({step}, {index}) returns"] = found, _TOLERANCE
    return held
