"""The kept state of all scripts that have had ranks on one node."""

import asyncio
import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.keeper import Keeper
from stageward_worker.agent.script.kept.disk import StateOnDisk
from stageward_worker.agent.script.kept.job_state import KeptJobState
from stageward_worker.agent.script.setup import RankSetup

log = logging.getLogger(__name__)


class KeptNodeState:
    """Makes each job's state when its first rank comes, and closes it when the job has ended."""

    def __init__(self, keeper: Keeper, scratch: Path) -> None:
        self._keeper = keeper
        self._scratch = scratch
        self._jobs: dict[str, KeptJobState] = {}

    def of_job(self, job: str, setup: RankSetup) -> KeptJobState:
        if job not in self._jobs:
            self._jobs[job] = KeptJobState(job, StateOnDisk(setup.job, setup.folder), self._keeper, self._scratch)
        return self._jobs[job]

    def follow(self, assignments: pb.Assignments, running: Collection[str]) -> None:
        """Close the state of the jobs that are neither `running` here nor going on elsewhere."""
        for job in self._jobs.keys() - {*running, *assignments.snapshots_from}:
            close = partial(self._jobs.pop(job).close, has_succeeded=job in assignments.succeeded)
            asyncio.get_running_loop().run_in_executor(None, close)

    async def write_unasked(self, jobs: Collection[str]) -> None:
        """Write what the node holds of these jobs to disk. It is for an agent that ends without a coordinator."""
        for job in self._jobs.keys() & jobs:
            state = self._jobs[job]
            try:
                await asyncio.to_thread(state.write_all_held)
            except OSError as error:
                log.error("The kept state of job %s could not be written to %s: %s", job, state.disk.folder, error)
