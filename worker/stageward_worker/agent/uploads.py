"""The uploaded code of the jobs that have ranks on this node."""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from stageward.uploads import unpack
from stageward_proto import control_pb2 as pb


class Uploads:
    """Unpacks each job's code into a folder of its own, and removes that when the job has left the node."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.folders: dict[str, Path] = {}

    def add(self, upload: pb.Upload) -> None:
        if upload.job not in self.folders:
            self.folders[upload.job] = folder = Path(tempfile.mkdtemp(prefix="code-", dir=self._scratch))
            unpack(upload.files, folder)

    def keep_only(self, jobs: Collection[str]) -> None:
        for job in self.folders.keys() - jobs:
            shutil.rmtree(self.folders.pop(job), ignore_errors=True)
