"""Keeps the last report of a rank's watcher, and notes what happens to the rank afterwards."""

from dataclasses import replace

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.script.report import OutsideLook, WatcherFacts
from stageward_worker.agent.script.time_outs import OverdueWait


class LastReport:
    """The owner of a rank's `WatcherFacts`."""

    def __init__(self) -> None:
        self.facts = WatcherFacts(pb.Report())
        self._overdue = OverdueWait()

    def hear(self, report: pb.Report, now: float, *, is_last: bool) -> None:
        place = pb.Place()  # A copy, since a part of a message would keep the whole in memory.
        if report.script.HasField("place"):
            place.CopyFrom(report.script.place)
        elif self.facts.newest_place is not None:
            place = self.facts.newest_place
        self.facts = WatcherFacts(report, place, is_last)
        self._overdue.hear(self.facts, now)

    def note_outside_look(self, look: OutsideLook, after: pb.Report) -> None:
        """Keep a look that was begun after that report, unless a newer report has arrived meanwhile."""
        if self.facts.report is after:
            self.facts = replace(self.facts, outside=look)

    def note_hang_up(self) -> None:
        """Note that the watcher is gone. Unless it has sent a last report, the waits that it told of are over."""
        if not self.facts.is_last:
            self.facts = replace(self.facts, is_cut_off=True)

    def note_exit(self, exit_code: int, now: float) -> None:
        fatal_wait = self._overdue.cause_of(exit_code, now)
        if fatal_wait:
            self.facts = replace(fatal_wait, is_last=True, is_aborted_for_time_out=True)
        else:
            self.note_hang_up()
