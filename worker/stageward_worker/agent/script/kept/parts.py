"""One rank's part of a script's snapshot. In a slot it is a tar archive of the rank's files, behind a manifest."""

import io
import json
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

BLOCK_BYTES = 4 << 20


class PartManifest(BaseModel):
    """What a part says about itself. It is stored on disk too, so its keys must not change."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # A setting may be infinite.

    version: Literal[1] = 1
    job: str
    attempt: int
    step: int
    rank: int
    ranks: int
    settings: dict[str, Any]
    """What tells this script's state from that of another with the same command."""
    note: dict[str, Any]
    """What the rank wants to be told when it gets the files back."""
    sizes: dict[str, int] = {}
    """The size of each file, by its relative path."""
    witnesses: dict[str, str] = {}
    """On disk: fingerprints of the weights at later steps, which tell whether those come out the same again."""
    checksum: int = 0
    """On disk: that of all other fields."""

    def sealed(self) -> "PartManifest":
        """Return it with the checksum that fits."""
        text = json.dumps(self.model_dump(exclude={"checksum"}), sort_keys=True)
        return self.model_copy(update={"checksum": zlib.crc32(text.encode())})


class PartFile(NamedTuple):
    """One file of a part that is being read."""

    name: str
    content: IO[bytes]


def pack(folder: Path, manifest: PartManifest, slot: IO[bytes]) -> None:
    files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    text = manifest.model_copy(update={"sizes": sizes}).model_dump_json().encode()
    with tarfile.TarFile(fileobj=slot, mode="w", copybufsize=BLOCK_BYTES) as archive:
        _add(archive, "manifest", len(text), io.BytesIO(text))
        for name, path in files.items():
            with path.open("rb") as content:
                _add(archive, name, sizes[name], content)
    slot.truncate()


@contextmanager
def opened(part: IO[bytes]) -> Iterator[tuple[PartManifest, Iterator[PartFile]]]:
    """Yield a part's manifest and its files, none of whose names leads out of a folder."""
    part.seek(0)
    with part, tarfile.TarFile(fileobj=part) as archive:
        files = _files_in(archive)
        yield PartManifest.model_validate_json(next(files).content.read()), files


def _files_in(archive: tarfile.TarFile) -> Iterator[PartFile]:
    for member in archive:
        content = archive.extractfile(member)
        if content is None or Path(member.name).is_absolute() or ".." in Path(member.name).parts:
            raise OSError(f"the snapshot has an entry that is no file of its own: {member.name!r}")
        yield PartFile(member.name, content)


def _add(archive: tarfile.TarFile, name: str, size: int, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = size
    archive.addfile(member, content)
