"""A checkpoint's `stageward.json`, which is written last and tells whether the folder is whole and sound."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stageward.checkpoint_names import CHECKPOINTS, checkpoints_in
from stageward.errors import BadInput
from stageward_worker.rank.storage.output import MANIFEST, OWNER_ONLY, sync, write_durably

VERSION = 1
_BLOCK_BYTES = 4 << 20


class Damaged(Exception):
    """A checkpoint does not hold what was written to it. The text says what is wrong."""


class Manifest(BaseModel):
    """What a checkpoint says about itself. Older checkpoints lack all the fields that have a default."""

    version: int
    step: int
    """The last step that was trained. It also stands for the scheduler's state and the random state."""
    data: dict[str, Any] = {}
    """The place in the data, if the step alone does not tell that."""
    skipped: int = 0
    """How many steps have been skipped for values that were not finite."""
    unfinished_commit: str = ""
    """If it was made from a snapshot, the step's commit in hex. Its evaluation and its metrics are then still due."""
    workload: dict[str, Any] = {}
    """As much of the job file's `workload` as tells `stageward export` what model this is."""
    settings: dict[str, str] = {}
    """See `settings.Settings`."""
    files: dict[str, int] = {}
    """The CRC-32 of each other file, by its path within the checkpoint."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        try:
            fields = json.loads((checkpoint / MANIFEST).read_bytes())
            checksum = fields.pop("checksum", None)
            if checksum is not None and checksum != _checksum_of(fields):
                raise ValueError("The checksum does not match.")
            if fields["version"] > VERSION:
                raise BadInput(
                    f"resume: {checkpoint} has format version {fields['version']}. It needs a newer Stageward."
                )
            return cls.model_validate(fields)
        except BadInput:
            raise
        except FileNotFoundError:
            _confirm_missing(checkpoint, MANIFEST)
            raise Damaged(f"it has no {MANIFEST}") from None
        except PermissionError:
            raise BadInput(
                f"resume: only its owner may read {checkpoint / MANIFEST}. Ask them to let you, with chmod."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"its {MANIFEST} is damaged") from None

    def write(self, checkpoint: Path) -> None:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        text = json.dumps(fields | {"checksum": _checksum_of(fields)})
        write_durably(checkpoint / MANIFEST, text.encode(), OWNER_ONLY)
        sync(checkpoint)

    def verify(self, checkpoint: Path, share: slice = slice(None)) -> None:
        """Raise `Damaged` unless this share of the files is as it was written."""
        for name in sorted(self.files)[share]:
            try:
                if _checksum_of_file(checkpoint / name) != self.files[name]:
                    raise Damaged(f"{name} does not match its checksum")
            except FileNotFoundError:
                _confirm_missing(checkpoint, name)
                raise Damaged(f"{name} is missing") from None


def checksums(checkpoint: Path, files: Iterable[Path]) -> dict[str, int]:
    return {str(path.relative_to(checkpoint)): _checksum_of_file(path) for path in files}


def passed_over(resume: Path, chosen: Path) -> list[str]:
    """Return a sentence on each checkpoint of the output folder `resume` that is newer than the `chosen` one."""
    newer = [path for path in checkpoints_in(resume / CHECKPOINTS).values() if path.name > chosen.name]
    return [damage_of(path, f"it has no {MANIFEST}") for path in newer]


def damage_of(checkpoint: Path, damage: str) -> str:
    return f"The checkpoint {checkpoint} is damaged, and was passed over: {damage}."


def find_checkpoint(resume: Path) -> Path:
    """Return the checkpoint that a `resume` path names: itself, or the newest whole one in that output folder."""
    newest_first = reversed(checkpoints_in(resume / CHECKPOINTS).values())
    for path in (resume, *newest_first):
        if (path / MANIFEST).exists():
            return path.resolve()
    beside = [path.name for path in checkpoints_in(resume.parent).values()]
    if beside and not resume.exists():
        advice = f"That folder is missing. Beside it are {', '.join(beside)}."
    else:
        advice = "Name a job's output folder, or one checkpoint."
    raise BadInput(f"resume: there is no whole checkpoint in {resume}. {advice}")


def _confirm_missing(checkpoint: Path, name: str) -> None:
    """Raise `OSError` unless a listing lacks the file too. Storage that is away can make any file seem missing."""
    folder = checkpoint
    for part in Path(name).parts:
        if part not in os.listdir(folder):
            return
        folder /= part
    raise OSError(f"{folder} is listed, but cannot be opened")


def _checksum_of(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _checksum_of_file(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
