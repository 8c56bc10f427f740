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
import socket
from contextlib import suppress
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

GREETING_S = 5.0
_CHALLENGE_BYTES = 32
_NONCE_BYTES = 12
_PROBE_EVERY_S = 5
_PROBES = 7


class WrongToken(Exception):
    """The two nodes have different tokens. The message says what the first has done."""


class _Cipher:
    """Encrypts and signs the messages of one direction. Each has its number as its nonce, so none can be repeated."""

    def __init__(self, key: bytes) -> None:
        self._cipher = ChaCha20Poly1305(key)
        self._nonces = (number.to_bytes(_NONCE_BYTES) for number in itertools.count())

    def encrypt(self, plain: bytes) -> bytes:
        return self._cipher.encrypt(next(self._nonces), plain, None)

    def decrypt(self, encrypted: bytes) -> bytes:
        return self._cipher.decrypt(next(self._nonces), encrypted, None)


class Peer:
    """One end of such a connection. The first node begins with `admit`, and the other with `introduce`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self._sending: _Cipher | None = None
        self._receiving: _Cipher | None = None

    @property
    def is_connected(self) -> bool:
        return not (self.reader.at_eof() or self.writer.is_closing())

    def probe_machine(self, *, on: bool) -> None:
        """Have the system break the connection if the other machine stops answering. A suspended process's answers."""
        connection = self.writer.get_extra_info("socket")
        with suppress(OSError):  # It has closed, which the next read tells.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, on)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_EVERY_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_EVERY_S)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)

    async def admit(self, token: str) -> bool:
        """Return whether the other node has proved that it knows the token. Only then does this one prove the same."""
        theirs = await self._hear_challenge()
        if theirs is None:
            return False
        if theirs:
            ours = secrets.token_hex(_CHALLENGE_BYTES)
            key = _derive(token.encode(), f"stageward launch {ours} {theirs}")
            self.tell(challenge=ours)
            answer = await self.hear(GREETING_S)
            if answer is None:  # It may only be slow, and will then try again.
                return False
            if _is_proof(answer, key, "other"):
                self.tell(proof=_proof(key, "first"))
                self._start_encryption(key, "first", "other")
                return True
        self.tell(refused_token=True)
        return False

    async def introduce(self, token: str) -> bool:
        """Return whether the first node has answered. Raise `WrongToken` if it has another token."""
        ours = secrets.token_hex(_CHALLENGE_BYTES)
        self.tell(challenge=ours)
        theirs = await self._hear_challenge()
        if not theirs:
            return False
        key = _derive(token.encode(), f"stageward launch {theirs} {ours}")
        self.tell(proof=_proof(key, "other"))
        answer = await self.hear(GREETING_S)
        if not answer:
            return False
        if "refused_token" in answer:
            raise WrongToken("has refused the token")
        if not _is_proof(answer, key, "first"):
            raise WrongToken("has not proved that it knows the token")
        self._start_encryption(key, "other", "first")
        return True

    def tell(self, **message: object) -> None:
        if self.writer.is_closing():
            return
        line = json.dumps(message).encode()
        if self._sending:
            line = self._sending.encrypt(line).hex().encode()
        self.writer.write(line + b"\n")

    async def hear(self, timeout_s: float | None) -> dict[str, Any] | None:
        """Return the next message. It is None if the other end is silent, and empty if it has gone or is not ours."""
        with suppress(OSError, ValueError, RecursionError, InvalidTag):
            try:
                async with asyncio.timeout(timeout_s) as timeout:
                    line = await self.reader.readline()
            except TimeoutError:
                return None if timeout.expired() else {}
            if self._receiving:
                line = self._receiving.decrypt(bytes.fromhex(line.decode()))
            message = json.loads(line)
            return message if isinstance(message, dict) else {}
        return {}

    async def close(self) -> None:
        self.writer.close()
        with suppress(OSError):
            await asyncio.wait_for(self.writer.wait_closed(), GREETING_S)

    async def _hear_challenge(self) -> str | None:
        """Return the other end's challenge. It is None if that end is silent, and empty if it sent anything else."""
        message = await self.hear(GREETING_S)
        if message is None:
            return None
        challenge = message.get("challenge")
        is_sound = isinstance(challenge, str) and len(challenge) == 2 * _CHALLENGE_BYTES and challenge.isascii()
        return str(challenge) if is_sound else ""

    def _start_encryption(self, key: bytes, ours: str, theirs: str) -> None:
        self._sending = _Cipher(_derive(key, f"messages of the {ours} node"))
        self._receiving = _Cipher(_derive(key, f"messages of the {theirs} node"))


def _derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, purpose.encode(), "sha256")


def _proof(key: bytes, node: str) -> str:
    return _derive(key, f"proof of the {node} node").hex()


def _is_proof(message: dict[str, Any], key: bytes, node: str) -> bool:
    return hmac.compare_digest(str(message.get("proof")).encode(errors="replace"), _proof(key, node).encode())
