"""Tells users which finished steps a recovery has to do again, and which an ending has lost."""

from typing import NamedTuple

from stageward_coordinator.records import JobRecord
from stageward_coordinator.watchdog.jobs.commands import LastSave


class ResumptionNote(NamedTuple):
    """How a job has gone on after a recovery."""

    text: str
    steps_lost: int | None
    """None if it cannot be known."""


def resumption_after(step: int, last_step: int, steps_lost: int) -> ResumptionNote:
    """Describe a job that has gone on after `step`, and that ends at `last_step`."""
    going_on = "Went on to save the model." if step == last_step else f"Went on from step {step + 1}."
    return ResumptionNote(f"{going_on} {describe_redone(steps_lost)}", steps_lost)


def describe_redone(steps: int) -> str:
    if steps == 0:
        return "No step was lost."
    return "One finished step is done again." if steps == 1 else f"{steps} finished steps are done again."


class LostSteps(NamedTuple):
    """The finished steps that no checkpoint has."""

    steps: int
    save_failed: bool
    """Whether they are lost because the ending could save nothing."""
    text: str


def account_for(record: JobRecord, saving: LastSave, began_after: int) -> LostSteps:
    """Say what a failed or stopped job has lost. `began_after` is the step that it was resumed from, or 0."""
    finished_step = record.step
    if not finished_step:
        return LostSteps(0, False, "" if record.refused else "No step had finished.")

    sentences = []
    own_checkpoint_step = max(record.checkpoints or (), default=0)
    if own_checkpoint_step:
        sentences.append(describe_checkpoint(own_checkpoint_step, record.output))
    saved_step = max(own_checkpoint_step, began_after)
    if saved_step >= finished_step:
        return LostSteps(0, False, " ".join(sentences))

    save_failed = saving.held_step == 0 or saving.held_step != saved_step
    if save_failed:
        sentences.append("Nothing newer could be saved." if saved_step else "Nothing could be saved.")
    cause = saving.problem or "No rank or snapshot still held a later step"
    sentences.append(f"{cause.removesuffix('.')}.")
    sentences.append(describe_lost(saved_step, finished_step))
    return LostSteps(finished_step - saved_step, save_failed, " ".join(sentences))


def describe_checkpoint(step: int, output: str) -> str:
    return f"The checkpoint of step {step} is in {output}."


def describe_lost(saved_step: int, finished_step: int) -> str:
    if finished_step <= saved_step:
        return ""
    if finished_step == saved_step + 1:
        return f"Step {finished_step} is lost."
    return f"Steps {saved_step + 1} to {finished_step} are lost."
