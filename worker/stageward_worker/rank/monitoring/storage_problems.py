"""Keeps track of what is wrong with a rank's storage while it goes on training."""

import time

from stageward_proto import control_pb2 as pb

_REPORTED_AFTER_MENDING_S = 1.0
"""Without this, a problem that is soon over might be in no report."""


class StorageProblems:
    """A sentence on each kind of problem that the rank has now. Every report carries them, and each raises an alert."""

    def __init__(self) -> None:
        self.current: dict[pb.StorageProblem.Kind, str] = {}
        self._mended: dict[pb.StorageProblem.Kind, tuple[str, float]] = {}
        """The last problem of each kind that has ended, and when it did."""

    def note(self, kind: "pb.StorageProblem.Kind", text: str) -> None:
        self.current[kind] = text

    def add(self, kind: "pb.StorageProblem.Kind", sentence: str) -> None:
        """Append a sentence to the text of a problem, unless it is there already."""
        text = self.current.get(kind, "")
        if sentence not in text:
            self.current[kind] = f"{text} {sentence}".lstrip()

    def clear(self, kind: "pb.StorageProblem.Kind") -> None:
        text = self.current.get(kind)
        if text:
            self._mended[kind] = text, time.monotonic()
            self.current.pop(kind, None)

    def for_report(self) -> list[pb.StorageProblem]:
        """Return the current problems, and those that have just ended. Other threads may change them meanwhile."""
        current = dict(self.current)
        recently = time.monotonic() - _REPORTED_AFTER_MENDING_S
        mended = {kind: text for kind, (text, mended_at) in dict(self._mended).items() if mended_at > recently}
        return [
            pb.StorageProblem(kind=kind, text=text, mended=kind not in current)
            for kind, text in (mended | current).items()
        ]


def root_cause(error: BaseException) -> BaseException:
    """Return the system's own error if one lies behind `error`. Torch wraps it in errors that do not name it."""
    failures_by_rank = getattr(error, "failures", None)  # As `CheckpointException` has.
    if failures_by_rank:
        error, _stack = next(iter(failures_by_rank.values()))
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return cause or error
