"""Works out which step a script has gone on from after a restart, and says what that has cost."""

from stageward_coordinator.watchdog.jobs.lost_steps import ResumptionNote, describe_redone
from stageward_proto import control_pb2 as pb

_HOW_TO_AVOID = (
    "give --keep-state (script.keep_state) if the script uses a Trainer or Lightning, and otherwise call stageward.keep"
)


class Resumptions:
    """Follows rank 0's reports. A count of steps that begins at 1 proves nothing, as weights may have been loaded."""

    def __init__(self) -> None:
        self._report = pb.Report()
        self._initial_weights: str | None = None
        """Their fingerprint in the first attempt that has stepped, or nothing if that attempt had resumed already."""

    def note(self, report: pb.Report) -> None:
        self._report = report
        if self._initial_weights is None and report.first_weights:
            self._initial_weights = "" if report.resumed_step else report.first_weights

    def knows_steps(self, report: pb.Report) -> bool:
        """Whether the step numbers in a report count from the beginning of the training, and not of the attempt."""
        has_initial_weights = bool(report.first_weights) and report.first_weights == self._initial_weights
        return bool(report.resumed_step or report.has_begun_anew or has_initial_weights)

    def describe(self, step: int, steps_lost: int) -> ResumptionNote:
        report = self._report
        if not self.knows_steps(report):
            text = "The script is running again. It is not known from which step, or whether it has lost any."
            if not report.keeps_state:
                text += f" To be sure of losing few, {_HOW_TO_AVOID}."
            return ResumptionNote(text, steps_lost=None)
        going_on = f"Went on from step {step + 1}." if step else "The script has begun again from step 1."
        text = f"{going_on} {describe_redone(steps_lost)}"
        if steps_lost and not report.keeps_state:
            text += f" To avoid that, {_HOW_TO_AVOID}."
        return ResumptionNote(text, steps_lost)
