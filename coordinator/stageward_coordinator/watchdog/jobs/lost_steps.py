"""Tells which of a job's finished steps are in a checkpoint when it has failed or stopped, and which are lost."""

from typing import NamedTuple

from stageward_coordinator.records import JobRecord
from stageward_coordinator.watchdog.jobs.commands import LastSave


class LostSteps(NamedTuple):
    """The finished steps that no checkpoint has."""

    steps: int
    save_failed: bool
    """Whether they are lost because the ending could save nothing."""
    text: str


def account_for(record: JobRecord, saving: LastSave, began_after: int) -> LostSteps:
    """`began_after` is the step of the checkpoint that the job was resumed from, or 0."""
    finished = record.step
    own = max(record.checkpoints or (), default=0)
    kept = max(own, began_after)
    if not finished:
        return LostSteps(0, False, "" if record.refused else "No step had finished.")
    sentences = [f"The checkpoint of step {own} is in {record.output}."] if own else []
    if kept >= finished:
        return LostSteps(0, False, " ".join(sentences))
    save_failed = not 0 < saving.held_step == kept
    lost = f"Step {finished} is lost." if finished == kept + 1 else f"Steps {kept + 1} to {finished} are lost."
    if save_failed:
        sentences.append("Nothing newer could be saved." if kept else "Nothing could be saved.")
    cause = saving.trouble or "No rank or snapshot still held a later step"
    return LostSteps(finished - kept, save_failed, " ".join([*sentences, f"{cause.removesuffix('.')}.", lost]))
