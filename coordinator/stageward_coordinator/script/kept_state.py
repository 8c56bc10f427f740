"""Knows which snapshots the nodes hold of a script whose state is kept."""

from collections.abc import Iterable

from pydantic import BaseModel

from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.jobs.commands import LastSave
from stageward_coordinator.watchdog.jobs.events import StateChosen, UsableSnapshot
from stageward_coordinator.watchdog.jobs.lost_steps import LostSteps, describe_lost
from stageward_coordinator.watchdog.jobs.stored import StoredJob
from stageward_coordinator.watchdog.nodes.registry import Node, Nodes
from stageward_coordinator.watchdog.nodes.snapshots import holdings_of, newest_snapshot
from stageward_proto import control_pb2 as pb


class KeptStateNotes(BaseModel):
    """What the store has about it."""

    ranks_from_attempt: dict[int, int] = {}
    """How many ranks the job has had, by the first attempt with that number."""


class KeptScriptState:
    """Implements `KeepsSnapshots`."""

    def __init__(self, stored: StoredJob, nodes: Nodes) -> None:
        self._stored = stored
        self._record = stored.record
        self._nodes = nodes
        self._notes = stored.read_notes(KeptStateNotes)

    def note_attempt(self, attempt: int, ranks: int) -> None:
        if ranks != self._ranks_in(attempt):
            self._notes.ranks_from_attempt[attempt] = ranks
            self._stored.write_notes(self._notes)

    def usable_snapshot(self) -> UsableSnapshot | None:
        """Return the snapshot to go on from. A node that leaves is gone before any rank asks it for a part."""
        staying = [node for node in self._nodes if not node.leaving]
        return self._newest_on(staying) or self._newest_on(self._nodes)

    def is_in_use(self, job: JobView) -> bool:
        return job.ranks[0].report.keeps_state

    async def newest_state(self, job: JobView, spoiled_step: int | None) -> StateChosen:
        snapshot = self._newest_on(self._nodes)
        if snapshot is None:
            return StateChosen(0, None)
        save = pb.Order(kind=pb.Order.SAVE, snapshot=snapshot.id, snapshot_sources=snapshot.sources)
        return StateChosen(snapshot.id.step, save)

    def account_for(self, saving: LastSave, job: JobView) -> LostSteps:
        finished_step = self._record.step
        is_written = bool(job.ranks) and all(view.done and view.order[1] == pb.Order.SAVE for view in job.ranks)
        if is_written and not any(view.cannot_write for view in job.ranks):
            folder = job.ranks[0].report.saved_in
            saved = f"The state of step {saving.held_step} is in {folder}, and the same command goes on from it."
            lost = describe_lost(saving.held_step, finished_step)
            return LostSteps(max(0, finished_step - saving.held_step), False, f"{saved} {lost}".rstrip())
        began_after = self._stored.supervision.began_after or 0
        if finished_step <= began_after:
            return LostSteps(0, False, "")
        cause = saving.problem or "No node still held the whole of any step's state"
        return LostSteps(0, True, f"Nothing could be saved. {cause.removesuffix('.')}.")

    def discard(self) -> None:
        self._nodes.succeeded.append(self._record.id)

    def _newest_on(self, nodes: Iterable[Node]) -> UsableSnapshot | None:
        """Return the newest whole snapshot, with a source for every part. Any number of ranks can go on from it."""
        snapshot = newest_snapshot(holdings_of(self._record.id, nodes), self._ranks_in)
        return UsableSnapshot(snapshot.id, snapshot.sources()) if snapshot else None

    def _ranks_in(self, attempt: int) -> int:
        sizes = self._notes.ranks_from_attempt
        return sizes.get(max((first for first in sizes if first <= attempt), default=0), 0)
