"""Tells which of an ended job's checkpoints are still there, where the coordinator can see its output folder."""

import asyncio
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from stageward.checkpoint_names import CHECKPOINTS, checkpoints_in
from stageward_coordinator import storage
from stageward_coordinator.records import JobRecord
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.jobs.lost_steps import describe_checkpoint


class LeftCheckpoints:
    """Looks anew for each request, since people also move checkpoints back."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        """The output folders that have been there. Any other may only lie on storage that this machine lacks."""
        self._listings: dict[str, Future[set[int] | None]] = {}
        """Those under way. On storage that hangs, there is no use in a second one."""

    async def in_record(self, record: JobRecord) -> JobRecord:
        """Return the record, or a copy without the checkpoints that are gone."""
        steps = await self._steps_in(record.output) if record.ended and record.checkpoints else None
        if steps is None or steps.issuperset(record.checkpoints or ()):
            return record
        record = record.model_copy()
        forget_checkpoints(record, set(record.checkpoints or ()) - steps, "it has been moved or deleted")
        return record

    async def _steps_in(self, output: str) -> set[int] | None:
        listing = self._listings.get(output)
        if listing is None or listing.done():
            listing = self._listings[output] = storage.begin(partial(self._list, output))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(listing), deadlines.STORAGE_S)
        except OSError:  # This includes the time-out.
            return None
        finally:
            if listing.done():
                self._listings.pop(output, None)

    def _list(self, output: str) -> set[int] | None:
        if Path(output).is_dir():
            self._seen.add(output)
        return set(checkpoints_in(Path(output, CHECKPOINTS))) if output in self._seen else None


def forget_checkpoints(record: JobRecord, steps: set[int], cause: str) -> None:
    record.checkpoints = [step for step in record.checkpoints or () if step not in steps]
    for step in steps:
        gone = f"Its checkpoint of step {step} is gone, as {cause}."
        record.reason = record.reason.replace(describe_checkpoint(step, record.output), gone)
