"""What is wrong with a rank's storage while it trains on."""

import time

from stageward_proto import control_pb2 as pb

_TOLD_FOR_S = 1.0


class StorageProblems:
    """A sentence on each kind of problem that the rank has now. Every report carries them, and each raises an alert."""

    def __init__(self) -> None:
        self.current: dict[pb.StorageProblem.Kind, str] = {}
        self._mended: dict[pb.StorageProblem.Kind, tuple[str, float]] = {}

    def note(self, kind: "pb.StorageProblem.Kind", text: str) -> None:
        self.current[kind] = text

    def add(self, kind: "pb.StorageProblem.Kind", sentence: str) -> None:
        if sentence not in (text := self.current.get(kind, "")):
            self.current[kind] = f"{text} {sentence}".lstrip()

    def clear(self, kind: "pb.StorageProblem.Kind") -> None:
        if text := self.current.get(kind):
            self._mended[kind] = text, time.monotonic()
            self.current.pop(kind, None)

    def for_report(self) -> list[pb.StorageProblem]:
        """A problem is still told for a moment after its end, or one that is soon over might never be heard of."""
        current, recently = dict(self.current), time.monotonic() - _TOLD_FOR_S
        mended = {kind: text for kind, (text, at) in dict(self._mended).items() if at > recently}
        return [
            pb.StorageProblem(kind=kind, text=text, mended=kind not in current)
            for kind, text in (mended | current).items()
        ]


def root_cause(error: BaseException) -> BaseException:
    """Return the system's own error if one lies behind `error`. Torch wraps it in errors that do not name it."""
    if failures := getattr(error, "failures", None):  # As `CheckpointException` has.
        error = next(iter(failures.values()))[0]
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return cause or error
