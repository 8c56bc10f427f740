"""The uploaded code of the jobs that have ranks on this node."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from stageward.spec.uploads import unpack
from stageward_proto import control_pb2 as pb
from stageward_worker.agent.link.stream import Link


class Uploads:
    """Fetches each job's code and unpacks it into a folder of its own, which goes when the job has left the node."""

    def __init__(self, scratch: Path, link: Link, on_arrival: Callable[[], None]) -> None:
        self._scratch = scratch
        self._link = link
        self._on_arrival = on_arrival
        self.folders: dict[str, Path] = {}
        self.arriving: dict[str, bytearray] = {}
        """What has come so far of the code that is still on its way."""
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def fetch(self, job: str, parcel: pb.Parcel, tasks: asyncio.TaskGroup) -> None:
        if job not in self._tasks:
            self.arriving[job] = bytearray()
            self._tasks[job] = tasks.create_task(self._fetch(job, parcel))

    def keep_only(self, jobs: Collection[str]) -> None:
        for job in self._tasks.keys() - jobs:
            self._tasks.pop(job).cancel()
            self.arriving.pop(job, None)
            if job in self.folders:
                shutil.rmtree(self.folders.pop(job), ignore_errors=True)

    async def _fetch(self, job: str, parcel: pb.Parcel) -> None:
        await self._link.fetch_patiently(parcel, self.arriving[job])
        self.folders[job] = Path(tempfile.mkdtemp(prefix="code-", dir=self._scratch))
        upload = pb.Upload.FromString(bytes(self.arriving[job]))
        await asyncio.to_thread(unpack, upload.files, self.folders[job])
        del self.arriving[job]
        self._on_arrival()
