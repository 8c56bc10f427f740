"""The coordinator's default addresses, and where the state folder, the token and the TLS certificates are found."""

import os
import secrets
import ssl
from contextlib import suppress
from pathlib import Path

from stageward.errors import BadInput, Unreachable

DEFAULT_HTTP = "127.0.0.1:7410"
DEFAULT_GRPC = "127.0.0.1:7411"


def state_folder() -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "stageward")
    return Path(os.environ.get("STAGEWARD_STATE") or default)


def token_file() -> Path:
    return Path(os.environ.get("STAGEWARD_TOKEN_FILE") or state_folder() / "token")


def find_token() -> str:
    try:
        token = os.environ.get("STAGEWARD_TOKEN", "").strip() or token_file().read_text("utf-8-sig").strip()
    except (OSError, UnicodeError):
        raise Unreachable(
            f"There is no token: {token_file()} cannot be read. Set STAGEWARD_TOKEN or STAGEWARD_TOKEN_FILE. "
            "A coordinator writes that file when it first starts."
        ) from None
    if not (token and token.isascii() and token.isprintable()):
        raise BadInput("The token should be one line of ASCII text. Check STAGEWARD_TOKEN or its file.")
    return token


def find_or_make_token() -> str:
    if not os.environ.get("STAGEWARD_TOKEN", "").strip() and not token_file().exists():
        # Several nodes may do this at once in a shared home folder. The first to link its draft wins.
        draft = token_file().with_name(f".token-{secrets.token_hex(8)}")
        write_secret(draft, secrets.token_urlsafe(32))
        with suppress(FileExistsError):
            os.link(draft, token_file())
        draft.unlink()
    return find_token()


def find_authority() -> bytes | None:
    """Return the certificates that STAGEWARD_TLS_CA names, if any. With them, the coordinator is reached over TLS."""
    path = os.environ.get("STAGEWARD_TLS_CA")
    if not path:
        return None
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise BadInput(f"STAGEWARD_TLS_CA: {path} should be a file of PEM certificates ({error}).") from None
    return Path(path).read_bytes()


def write_secret(path: Path, text: str) -> None:
    """Write `text` as a line to `path`. Only its owner can read it."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(text + "\n")
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Set STAGEWARD_STATE to a writable folder.") from None
