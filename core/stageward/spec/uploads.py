"""The files that travel with a job, so that nodes need no copy of its code."""

import base64
import binascii
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePosixPath

from stageward.errors import BadInput

MAX_FILES = 2000
MAX_BYTES = 16 << 20
_NOT_CODE = ("__pycache__", "node_modules", "site-packages")


def check_upload(files: Mapping[str, str]) -> Mapping[str, str]:
    """Refuse an upload that is too large, a name that is not a plain relative path, or content that is not base64.

    An upload cannot hold links, so nothing in one that passes can lead outside the folder into which it is unpacked.
    """
    if len(files) > MAX_FILES or sum(map(len, files.values())) * 3 // 4 > MAX_BYTES:
        raise BadInput(
            f"an upload may hold {MAX_FILES:,} files and {MAX_BYTES >> 20} MiB. Put the rest on shared storage."
        )
    for name, content in files.items():
        parts = name.split("/")
        if len(name) > 200 or not name.isprintable() or len(name.encode()) > 250 or {"", ".", ".."} & set(parts):
            raise BadInput(f"{name!r:.80} is not a plain relative path.")
        if any(str(parent) in files for parent in PurePosixPath(name).parents):
            raise BadInput(f"{name!r} lies within another file.")
        try:
            base64.b64decode(content, validate=True)
        except (binascii.Error, ValueError):
            raise BadInput(f"the content of {name!r} is not base64.") from None
    return files


def unpack(files: Mapping[str, str], folder: Path) -> None:
    check_upload(files)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(base64.b64decode(content))


def pack(paths: Mapping[str, Path]) -> dict[str, str]:
    """Read these files, and return their content in base64 under the same names."""
    try:
        size = sum(path.stat().st_size for path in paths.values())
        if size > MAX_BYTES:
            raise BadInput(
                f"The job's files hold {size >> 20} MiB, and the limit is {MAX_BYTES >> 20}. Use --no-upload."
            )
        return {name: base64.b64encode(path.read_bytes()).decode() for name, path in paths.items()}
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}. Check the path.") from None


def code_beside(file: Path) -> dict[str, Path]:
    """Return `file` and the Python files in and below its folder, keyed by their paths relative to that folder."""
    python_files = list(islice(_python_files(file.parent), MAX_FILES))
    if len(python_files) == MAX_FILES:
        raise BadInput(
            f"There are {MAX_FILES:,} or more Python files below {file.parent}. Move the code, or use --no-upload."
        )
    return {path.relative_to(file.parent).as_posix(): path for path in (file, *python_files)}


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if not child.startswith(".") and child not in _NOT_CODE]
        yield from (Path(parent, name) for name in names if name.endswith(".py") and not name.startswith("."))
