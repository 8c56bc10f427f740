"""What a rank can be doing. The values read well after "is"."""

from enum import StrEnum


class Phase(StrEnum):
    IDLE = "idle"
    STARTING = "starting"
    PROBING = "probing"
    CONNECTING = "connecting"
    TRAINING = "training"
    COMMITTING = "committing"
    UPDATING = "updating weights"
    EVALUATING = "evaluating"
    SNAPSHOTTING = "taking a snapshot"
    SAVING = "saving a checkpoint"
    EXPORTING = "saving the model"
