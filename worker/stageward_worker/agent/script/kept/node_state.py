"""The kept state of all scripts that have had ranks on one node."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from stageward_proto import control_pb2 as pb
from stageward_worker.agent.keeper import Keeper
from stageward_worker.agent.script.kept.disk import StateOnDisk
from stageward_worker.agent.script.kept.job_state import KeptJobState
from stageward_worker.agent.script.setup import RankSetup

log = logging.getLogger(__name__)

_HAND_OVER_S = 15.0
"""Slurm and Kubernetes kill a process 30 s after SIGTERM, and there has to be time left for writing."""
_POLL_S = 0.05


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

    async def hand_over(self, finished: Collection[str], is_attached: Callable[[], bool]) -> None:
        """Serve this node's snapshots until their jobs have gone on or saved them. Failing that, write them to disk."""
        deadline = time.monotonic() + _HAND_OVER_S
        while self._jobs_with_snapshots() and is_attached() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
        for state in [self._jobs[job] for job in self._jobs_with_snapshots() if job not in finished]:
            try:
                await asyncio.to_thread(state.write_all_held)
            except OSError as error:
                log.error("A script's kept state could not be written to %s: %s", state.disk.folder, error)

    def _jobs_with_snapshots(self) -> set[str]:
        return {snapshot.job for snapshot in self._keeper.held()} & self._jobs.keys()
