"""Names uploaded code by the user's own paths, since its copy on a node is temporary and means nothing to them."""

import os
import re
from collections.abc import Iterable

from stageward_proto import control_pb2 as pb


class OwnPaths:
    """Rewrites the paths in what is said about one rank. Without an upload, it changes nothing."""

    def __init__(self, assignment: pb.Assignment) -> None:
        self._copy = os.path.join(assignment.code_folder, "")
        self._origin = os.path.join(assignment.code_origin, "")

    def in_state(self, state: pb.ProcessState) -> None:
        if not self._copy:
            return
        for inner in state.inner_ranks:
            self.in_state(inner.state)
        script = state.report.script
        if script.place.file:
            script.place.file = self._of_file(script.place.file)
        self.in_stack(script.stack)
        if state.report.warnings:
            state.report.warnings[:] = map(self._in_lines, state.report.warnings)
        failure = state.report.failure
        if failure.refusal:
            failure.summary = self._in_lines(failure.summary)
        if failure.traceback:
            failure.traceback = self.in_traceback(failure.traceback)
            failure.origin = failure.origin.replace(self._copy, self._origin)
            self._in_frames(failure.frames)

    def in_stack(self, stack: pb.RankStack) -> None:
        for thread in stack.threads:
            self._in_frames(thread.frames)

    def in_traceback(self, text: str) -> str:
        """Only the frames change. Any other path, as that of a missing file, is one that was really used."""
        return text.replace(f'File "{self._copy}', f'File "{self._origin}') if self._copy else text

    def _in_lines(self, text: str) -> str:
        """Rewrite each place that is given as `file:line`."""
        return re.sub(rf"{re.escape(self._copy)}(?=[^:]*:\d)", lambda _: self._origin, text)

    def _in_frames(self, frames: Iterable[pb.StackFrame]) -> None:
        for frame in frames:
            frame.file = self._of_file(frame.file)

    def _of_file(self, file: str) -> str:
        if self._copy and file.startswith(self._copy):
            return self._origin + file.removeprefix(self._copy)
        return file
