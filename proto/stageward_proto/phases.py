"""The phases that a rank reports to the coordinator."""

from enum import StrEnum


class Phase(StrEnum):
    """What a rank is doing. Messages put the value after "is", as in "rank 2 is saving a checkpoint"."""

    IDLE = "idle"
    STARTING = "starting"
    TOKENISING = "tokenising the text"
    DOWNLOADING = "downloading"
    COMPILING = "compiling"
    PROBING = "probing"
    CONNECTING = "connecting"
    TRAINING = "training"
    COMMITTING = "committing"
    UPDATING = "updating weights"
    EVALUATING = "evaluating"
    SNAPSHOTTING = "taking a snapshot"
    SAVING = "saving a checkpoint"
    EXPORTING = "saving the model"
