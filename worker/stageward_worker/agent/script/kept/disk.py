"""The kept state of a script that has not finished, on disk, where the next launch of the same command finds it.

Each snapshot is a folder with the files of all ranks, as their framework has written them. A rank's manifest comes
after its files, so a snapshot is whole once every rank's is there.
"""

import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import ValidationError

from stageward.spec.script_job import ScriptJob
from stageward_worker.agent.script.kept import parts
from stageward_worker.agent.script.kept.parts import PartFile, PartManifest

_MANIFESTS = ".stageward"


class SavedSnapshot(NamedTuple):
    """A snapshot's folder, with the manifests of the parts that have been written in full."""

    folder: Path
    manifests: list[PartManifest]

    @property
    def first(self) -> PartManifest:
        return self.manifests[0]

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.first.ranks)) - {manifest.rank for manifest in self.manifests})


class StateOnDisk:
    """The folder that belongs to one command."""

    def __init__(self, job: ScriptJob, working_folder: str) -> None:
        # The tasks of a Slurm array share their command, and read what they are to do from this variable.
        identity = json.dumps([job.script.command, job.env, os.environ.get("SLURM_ARRAY_TASK_ID")], sort_keys=True)
        stem = re.sub(r"[^\w.-]", "_", Path(job.script.file or "script").stem)[:100]
        name = f"{stem}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
        self.folder = Path(working_folder, os.path.expanduser(job.script.state_folder), name)

    def snapshots(self) -> list[SavedSnapshot]:
        """Return them from the latest step down."""
        found = [snapshot for snapshot in self._own_folders() if snapshot.manifests]
        return sorted(found, key=lambda snapshot: (snapshot.first.step, snapshot.folder.name), reverse=True)

    def unreadable(self) -> list[Path]:
        """Return the folders of the snapshots in which no part is intact."""
        return [snapshot.folder for snapshot in self._own_folders() if not snapshot.manifests]

    def _own_folders(self) -> Iterator[SavedSnapshot]:
        """Another user's are left out, since loading one can run code."""
        for folder in self.folder.glob("step-*"):
            with suppress(OSError):  # Another node is deleting it.
                if folder.stat().st_uid == os.getuid():
                    yield SavedSnapshot(folder, list(_intact_manifests(folder)))

    def has_whole(self, job: str, from_step: int) -> bool:
        return any(
            saved.first.job == job and saved.first.step >= from_step and not saved.missing_ranks
            for saved in self.snapshots()
        )

    def write(self, part: IO[bytes], witnesses: Mapping[str, str], on_block: Callable[[], None]) -> Path:
        """Add a part to its snapshot's folder, and return that. If this makes it whole, delete the earlier ones."""
        with parts.opened(part) as (manifest, files):
            folder = self.folder / f"step-{manifest.step}-{manifest.job}-{manifest.attempt}"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for file in files:
                write_file(file, folder, on_block, is_durable=True)
        text = manifest.model_copy(update={"witnesses": dict(witnesses)}).sealed().model_dump_json()
        name = f"{_MANIFESTS}/{manifest.rank}.json"
        write_file(PartFile(name, io.BytesIO(text.encode())), folder, on_block, is_durable=True)
        if len(list((folder / _MANIFESTS).glob("*.json"))) == manifest.ranks:
            self.delete(manifest.settings, before_step=manifest.step)
        return folder

    def delete(self, settings: Mapping[str, Any], before_step: float = float("inf")) -> None:
        for saved in self.snapshots():
            if saved.first.settings == settings and saved.first.step < before_step:
                shutil.rmtree(saved.folder / _MANIFESTS, ignore_errors=True)
                shutil.rmtree(saved.folder, ignore_errors=True)
        with suppress(OSError):  # It is not empty.
            self.folder.rmdir()

    def is_writable(self) -> bool:
        nearest = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        return os.access(nearest, os.W_OK)


def write_file(file: PartFile, folder: Path, on_block: Callable[[], None], *, is_durable: bool) -> None:
    """Have the file appear whole or not at all, since two ranks may each have one of the same name."""
    path = folder / file.name
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(dir=path.parent, prefix=".unfinished-")
    try:
        with open(descriptor, "wb") as output:
            for block in iter(lambda: file.content.read(parts.BLOCK_BYTES), b""):
                output.write(block)
                on_block()
            if is_durable:
                output.flush()
                os.fsync(descriptor)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _intact_manifests(folder: Path) -> Iterator[PartManifest]:
    for path in (folder / _MANIFESTS).glob("*.json"):
        with suppress(OSError, ValidationError):
            manifest = PartManifest.model_validate_json(path.read_bytes())
            if manifest.checksum != manifest.sealed().checksum:
                continue
            if all((folder / name).stat().st_size == size for name, size in manifest.sizes.items()):
                yield manifest
