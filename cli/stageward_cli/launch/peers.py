"""The connection between the first node of a launch and another, which carries lines of JSON.

Each end draws a challenge, and proves that it knows the token by an HMAC of both challenges. The token is never sent.
All later messages are encrypted and signed with keys that hold for this connection alone, so nothing in a recording
can be read or used again.
"""

import asyncio
import hmac
import itertools
import json
import secrets
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

GREETING_S = 5.0
_CHALLENGE_BYTES = 32
_NONCE_BYTES = 12


class WrongToken(Exception):
    """The two nodes have different tokens. The message says what the first has done."""


class _Seal:
    """Encrypts and signs the messages of one direction. Each has its number as its nonce, so none can be repeated."""

    def __init__(self, key: bytes) -> None:
        self._cipher = ChaCha20Poly1305(key)
        self._nonces = (number.to_bytes(_NONCE_BYTES) for number in itertools.count())

    def close(self, plain: bytes) -> bytes:
        return self._cipher.encrypt(next(self._nonces), plain, None)

    def open(self, sealed: bytes) -> bytes:
        return self._cipher.decrypt(next(self._nonces), sealed, None)


class Peer:
    """One end of such a connection. The first node begins with `admit`, and the other with `introduce`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self._sending: _Seal | None = None
        self._hearing: _Seal | None = None

    async def admit(self, token: str) -> bool:
        """Return whether the other node has proved that it knows the token. Only then does this one prove the same."""
        if theirs := await self._hear_challenge():
            ours = secrets.token_hex(_CHALLENGE_BYTES)
            key = _derive(token.encode(), f"stageward launch {ours} {theirs}")
            self.tell(challenge=ours)
            answer = await self.hear(GREETING_S)
            if answer is None:  # It may only be slow, and will then try again.
                return False
            if _is_proof(answer, key, "other"):
                self.tell(proof=_proof(key, "first"))
                self._seal(key, "first", "other")
                return True
        elif theirs is None:
            return False
        self.tell(refused_token=True)
        return False

    async def introduce(self, token: str) -> bool:
        """Return whether the first node has answered. Raise `WrongToken` if it has another token."""
        ours = secrets.token_hex(_CHALLENGE_BYTES)
        self.tell(challenge=ours)
        if not (theirs := await self._hear_challenge()):
            return False
        key = _derive(token.encode(), f"stageward launch {theirs} {ours}")
        self.tell(proof=_proof(key, "other"))
        if not (answer := await self.hear(GREETING_S)):
            return False
        if "refused_token" in answer:
            raise WrongToken("has refused the token")
        if not _is_proof(answer, key, "first"):
            raise WrongToken("has not proved that it knows the token")
        self._seal(key, "other", "first")
        return True

    def tell(self, **message: object) -> None:
        if not self.writer.is_closing():
            line = json.dumps(message).encode()
            self.writer.write((self._sending.close(line).hex().encode() if self._sending else line) + b"\n")

    async def hear(self, timeout_s: float | None) -> dict[str, Any] | None:
        """Return None if the other end is silent, and an empty message if it has gone or is no Stageward."""
        with suppress(OSError, ValueError, RecursionError, InvalidTag):
            try:
                async with asyncio.timeout(timeout_s) as patience:
                    line = await self.reader.readline()
            except TimeoutError:
                return None if patience.expired() else {}
            message = json.loads(self._hearing.open(bytes.fromhex(line.decode())) if self._hearing else line)
            return message if isinstance(message, dict) else {}
        return {}

    async def close(self) -> None:
        self.writer.close()
        with suppress(OSError):
            await asyncio.wait_for(self.writer.wait_closed(), GREETING_S)

    async def _hear_challenge(self) -> str | None:
        """Return None if the other end is silent, and no text if it has sent anything else."""
        if (message := await self.hear(GREETING_S)) is None:
            return None
        challenge = message.get("challenge")
        is_sound = isinstance(challenge, str) and len(challenge) == 2 * _CHALLENGE_BYTES and challenge.isascii()
        return str(challenge) if is_sound else ""

    def _seal(self, key: bytes, ours: str, theirs: str) -> None:
        self._sending = _Seal(_derive(key, f"messages of the {ours} node"))
        self._hearing = _Seal(_derive(key, f"messages of the {theirs} node"))


def _derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


def _proof(key: bytes, node: str) -> str:
    return _derive(key, f"proof of the {node} node").hex()


def _is_proof(message: dict[str, Any], key: bytes, node: str) -> bool:
    return hmac.compare_digest(str(message.get("proof")).encode(errors="replace"), _proof(key, node).encode())
