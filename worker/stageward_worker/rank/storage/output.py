"""A job's output folder, and who may write to it.

An attempt writes under a staging folder of its own, and publishes by renaming out of it. A new attempt
replaces every other staging folder with a plain file. A rank that wakes up after the job has moved on therefore
finds that it can neither publish nor start over.

Each rank holds a shared lock on a file named after its job, and so does the coordinator if it can see the folder. That
tells a job that runs from one that was cut off.
"""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stageward.checkpoint_names import CHECKPOINTS
from stageward.errors import BadInput
from stageward_proto.output_folder import PRIVATE, lock_file

METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
TENSORBOARD = "tensorboard"
PLAN = "plan.json"
EXTRA_STATE = "extra_state.pt"
MANIFEST = "stageward.json"
SETTINGS = f"{PRIVATE}/settings"
MODEL_STEP = f"{PRIVATE}/model-step"
"""Holds the step after which the folder's model was written."""
OWNER_ONLY = 0o600
_SHARING_DELAY_S = 10
_DYING_S = 5
"""How long the ranks of a job that has just been killed may take to end."""


def check_output(folder: Path, job: str, *, goes_on: bool = False) -> None:
    """Refuse a folder that cannot be written, or that holds what another job made.

    With `goes_on`, that other job's results are this one's to continue, provided that it no longer runs.
    """
    with suppress(OSError):
        if _owner_of(folder) == job:
            return
    _check_writable(folder)
    owner = _owner_of(folder)
    if owner:
        _refuse_if_running(folder, owner)
    is_from_stageward = owner is not None
    if goes_on and (is_from_stageward or any(folder.glob(f"{CHECKPOINTS}/*/{MANIFEST}"))):
        return
    # A plan alone is no result if a job of Stageward's has left it there.
    if not _has_results(folder, counting_plan=not is_from_stageward):
        return
    if goes_on:
        raise BadInput(f"output: {folder} holds results that Stageward has not written. Choose another folder.")
    raise BadInput(
        f"output: {folder} holds another job's results, which are never overwritten. Choose another folder, "
        "or leave 'output' out. To continue that job, set 'resume: true', or name the folder under 'resume'."
    )


def _check_writable(folder: Path) -> None:
    existing = [path for path in (folder, *folder.parents) if os.path.exists(path)]
    nearest = existing[0]
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BadInput(f"output: cannot write to {folder}, as {nearest} is not a writable folder. Choose another.")


def _has_results(folder: Path, *, counting_plan: bool) -> bool:
    metrics = folder / METRICS
    if metrics.exists() and metrics.stat().st_size > 0:
        return True
    names = [MODEL, ADAPTER, CHECKPOINTS, "config.json"]
    if counting_plan:
        names.append(PLAN)
    return any((folder / name).exists() for name in names)


def _owner_of(folder: Path) -> str | None:
    """Return the id of the job that has last claimed the folder, if any has."""
    with suppress(FileNotFoundError):
        return (folder / PRIVATE / "job").read_text(errors="replace")
    return None


def _refuse_if_running(folder: Path, owner: str) -> None:
    deadline = time.monotonic() + _DYING_S
    while True:
        try:
            with lock_file(folder, owner).open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except (FileNotFoundError, ValueError):  # A power cut can leave null bytes in place of the owner's name.
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise BadInput(
                    f"output: job {owner} is still running in {folder}. Stop it first, or choose another folder."
                ) from None
            time.sleep(0.1)


class Output:
    """One attempt's access to the output folder. Files are written under `staging`, and then published."""

    def __init__(self, folder: Path, job: str, attempt: int, *, goes_on: bool = False) -> None:
        """`job` is the job's id, and `goes_on` is as for `check_output`."""
        self.folder = folder
        self._job = job
        self._attempt = attempt
        self._goes_on = goes_on
        self._private = folder / PRIVATE
        self.staging = self._private / f"{job}.{attempt}"
        self.is_claimed = False
        self._is_first_claim = _owner_of(folder) != job
        self._inherited = self._private / "inherited"
        """This file exists from the job's first claim until it has published metrics of its own."""

    @property
    def has_anothers_metrics(self) -> bool:
        """Whether `metrics.jsonl` is still as an earlier job has left it."""
        return _owner_of(self.folder) != self._job or self._inherited.exists()

    def publish_metrics(self, text: str) -> None:
        self.publish_text(METRICS, text)
        self._inherited.unlink(missing_ok=True)

    def show_running(self) -> IO[str] | None:
        """Return a file that shows the job as running for as long as it is open, or None if it cannot be locked."""
        with suppress(OSError):
            self._private.mkdir(parents=True, exist_ok=True)
            file = lock_file(self.folder, self._job).open("a+")
            try:
                fcntl.flock(file, fcntl.LOCK_SH)
            except OSError:
                lock_file(self.folder, self._job).unlink()
                file.close()
            else:
                return file
        return None

    def claim(self) -> None:
        """Take the folder over for this attempt, and lock all others out. Rank 0 calls it before it publishes anything.

        This also clears what earlier attempts have left half written. On a full disk it may fail, and can be repeated.
        """
        if self.is_claimed:
            return
        with self._one_at_a_time():
            check_output(self.folder, self._job, goes_on=self._goes_on)
            if self.staging.is_file():
                raise FileExistsError(f"A later attempt has taken {self.folder} over.")
            self._block_other_attempts()
            self.staging.mkdir(exist_ok=True)
            if _owner_of(self.folder) != self._job:
                self._inherited.touch()
                self.publish_text(f"{PRIVATE}/job", self._job)
                sync(self._private)
        self.is_claimed = True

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
        mode = OWNER_ONLY if name == SETTINGS else 0o666
        write_durably(self.staging / Path(name).name, text.encode(), mode)
        self.publish(name)

    def discard(self, folder: Path) -> None:
        """Remove a folder. It is moved first, so that it is never seen half gone."""
        shutil.rmtree(folder.rename(self.staging / uuid.uuid4().hex), ignore_errors=True)

    def set_aside(self, checkpoint: Path) -> Path:
        """Move a damaged checkpoint out of the way, in place of any earlier one of its name, and say where to."""
        target = self._private / "damaged" / checkpoint.name
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            self.discard(target)
        return checkpoint.rename(target)

    def _block_other_attempts(self) -> None:
        """Put a plain file in place of the staging folder of each earlier attempt, of this job or of any other."""
        present = set(self._private.iterdir())
        of_this_job = {self._private / f"{self._job}.{attempt}" for attempt in range(1, self._attempt)}
        of_other_jobs = {path for path in present if path.suffix and path.stem != self._job}
        to_block = of_this_job | of_other_jobs
        for path in to_block & present:  # This comes first, as it makes room on the disk.
            if path.is_dir():
                moved = path.rename(self._private / f"{uuid.uuid4().hex}.gone")
                shutil.rmtree(moved, ignore_errors=True)
        for path in to_block:
            if not path.exists():
                path.touch()

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """Keep two jobs that start together from both finding the folder free. Only a job's first claim needs that."""
        self._private.mkdir(parents=True, exist_ok=True)
        with (self._private / "claiming").open("a") as file:
            if self._is_first_claim:
                with suppress(OSError):  # Not every file system has locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield


def write_durably(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write a file so that its content outlasts a power cut. `mode` is that of a new file, before the umask."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_whole(file: IO[bytes], data: bytes) -> None:
    """Append all of `data` to an unbuffered file, or nothing. A part that a full disk has taken is removed again."""
    end = file.seek(0, os.SEEK_END)
    try:
        while data:
            written_bytes = file.write(data)
            data = data[written_bytes:]
    except OSError:
        file.truncate(end)
        raise


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # Some file systems sync only files.
            raise
    finally:
        os.close(descriptor)
