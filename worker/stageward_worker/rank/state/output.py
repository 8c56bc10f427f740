"""A job's output folder.

An attempt writes under a staging folder of its own, and publishes by renaming out of it. A new attempt
replaces every other staging folder with a plain file. A rank that wakes up after the job has moved on therefore
finds that it can neither publish nor start over.
"""

import json
import os
import shutil
import time
import uuid
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageward.errors import BadInput

METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
EXTRA_STATE = "extra_state.pt"
CHECKPOINTS = "checkpoints"
_SHARING_DELAY_S = 10
_PRIVATE = ".stageward"


def check_output(folder: Path, job: str) -> None:
    """Refuse a folder that cannot be written, or that holds what another job made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BadInput(f"output: cannot write to {folder}, as {nearest} is not a writable folder. Choose another.")
    owner = folder / _PRIVATE / "job"
    if owner.exists() and owner.read_text() == job:
        return
    leftovers = [MODEL, CHECKPOINTS, "config.json", *([] if owner.exists() else ["plan.json"])]
    has_metrics = (folder / METRICS).exists() and (folder / METRICS).stat().st_size > 0
    if has_metrics or any((folder / name).exists() for name in leftovers):
        raise BadInput(
            f"output: {folder} holds another job's results, which are never overwritten. Choose another folder, "
            "or leave 'output' out. To continue that job, name the folder under 'resume'."
        )


class Output:
    """One attempt's access to the output folder. Files are written under `staging`, and then published."""

    def __init__(self, folder: Path, job: str, attempt: int) -> None:
        self.folder, self._job, self._attempt = folder, job, attempt
        self.staging = folder / _PRIVATE / f"{job}.{attempt}"

    def claim(self) -> None:
        """Take the folder over for this attempt, and lock all others out. Rank 0 calls it before any rank writes."""
        check_output(self.folder, self._job)
        self.staging.mkdir(parents=True)
        private = self.staging.parent
        self.publish_text(f"{_PRIVATE}/job", self._job)
        earlier = [private / f"{self._job}.{attempt}" for attempt in range(1, self._attempt)]
        foreign = [path for path in private.glob("*.*") if path.stem != self._job]
        for path in earlier + foreign:
            if path.is_dir():
                shutil.rmtree(path.rename(self.staging / uuid.uuid4().hex), ignore_errors=True)
            path.touch()

    def check_shared(self) -> None:
        """Wait until this node sees rank 0's claim, and refuse the folder if it does not in time.

        Listing each folder on the way makes a network file system forget what it has cached.
        """
        deadline = time.monotonic() + _SHARING_DELAY_S
        while not self.staging.is_dir():
            if time.monotonic() > deadline:
                raise BadInput(
                    f"output: the job's nodes do not all see the same {self.folder}. Put it on shared storage."
                )
            time.sleep(0.1)
            for parent in reversed(self.staging.parents):
                with suppress(OSError):
                    os.listdir(parent)

    def publish(self, name: str) -> None:
        """Move a staged file or folder to `name` within the output folder. It is staged under the name's last part."""
        (self.staging / Path(name).name).replace(self.folder / name)

    def publish_text(self, name: str, text: str) -> None:
        (self.staging / Path(name).name).write_text(text)
        self.publish(name)


class Metrics:
    """`metrics.jsonl`: one line for each step, however often it was replayed."""

    def __init__(self, output: Output) -> None:
        self._path = path = output.folder / METRICS
        text = path.read_text() if path.exists() else ""
        whole_lines = text[: text.rfind("\n") + 1]
        self.last_step: int = json.loads(whole_lines.splitlines()[-1])["step"] if whole_lines else 0
        # A fresh copy takes the name, which leaves any earlier writer appending to a file that nobody sees.
        self._file = (output.staging / METRICS).open("w", buffering=1)
        self._file.write(whole_lines)
        output.publish(METRICS)

    def after(self, step: int) -> dict[int, dict[str, Any]]:
        """Return the lines of later steps, which a recovery is about to run again."""
        if step >= self.last_step:
            return {}
        with self._path.open() as file:
            return {line["step"]: line for line in map(json.loads, deque(file, self.last_step - step))}

    def append(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line) + "\n")
        self.last_step = line["step"]
