"""Compares, now and then, what several ranks have to hold alike: copies of a parameter, and each micro-batch."""

from stageward.spec.checks import Check
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.pipeline.model import Model
from stageward_worker.rank.state.copies import (
    TOLERANCE,
    CopiesDiffer,
    Fingerprinted,
    copies_in,
    differences,
    fingerprint_copies,
)

_EARLY_STEPS, _EVERY_STEPS = (0, 1, 10), 100


def is_due(model: Model, step: int) -> bool:
    """Whether an audit is planned after this step. Step 0 stands for the weights as they are built."""
    is_time = step in _EARLY_STEPS or step % _EVERY_STEPS == 0 or step == model.context.workload.steps
    return _applies(model) and (is_time or step % model.context.job.checkpoint.every_steps == 0)


def audit(model: Model, hosts: HostGroup) -> None:
    """Raise on each rank that differs from the first rank to hold the same thing."""
    if not _applies(model):
        return
    everyone = dict(enumerate(hosts.gather_json("comparing copies", _held(model))))
    for difference in differences(everyone, hosts.rank):
        if model.state.committed.step == 0:
            raise Check.COPIES.refusal(
                f"workload: as they are built, {difference}. layer() has to give the same weights on every rank: "
                "draw them from torch's global generator, or from one with a fixed seed."
            )
        raise CopiesDiffer(difference)


def _applies(model: Model) -> bool:
    job = model.context.job
    return job.world_size > 1 and Check.COPIES not in job.waive


def _held(model: Model) -> Fingerprinted:
    held = dict(fingerprint_copies(copies_in(model.state)))
    for stage in model.stages.values():
        if stage.data_read and Check.DATA not in model.context.job.waive:
            step, index, found = stage.data_read
            held[f"what microbatch({step}, {index}) returns"] = found, TOLERANCE
    return held
