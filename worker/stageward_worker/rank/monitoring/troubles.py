"""What is wrong with a rank's storage while it trains on."""

from stageward_proto import control_pb2 as pb

Troubles = dict["pb.Trouble.Kind", str]
"""A sentence on each kind of trouble that the rank has now. Every report carries them, and each raises an alert."""


def root_cause(error: BaseException) -> BaseException:
    """Return the system's own error if one lies behind `error`. Torch wraps it in errors that do not name it."""
    if failures := getattr(error, "failures", None):  # As `CheckpointException` has.
        error = next(iter(failures.values()))[0]
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return cause or error
