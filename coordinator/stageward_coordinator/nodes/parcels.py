"""Holds what is too large for an agent's stream, which has to stay free for heartbeats, until the agent fetches it."""

import secrets
from collections import Counter

from stageward_proto import control_pb2 as pb


class Parcels:
    """Keeps each parcel for as long as any stream holds it."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}
        self._holders = Counter[str]()

    def hold(self, content: bytes | None, name: str = "") -> pb.Parcel:
        """`content` may be None if another stream holds a parcel of that name. `release` has to follow."""
        name = name or secrets.token_hex(8)
        self._contents[name] = self._contents.get(name) or content or b""
        self._holders[name] += 1
        return pb.Parcel(name=name, size=len(self._contents[name]))

    def release(self, parcel: pb.Parcel) -> None:
        self._holders[parcel.name] -= 1
        if not self._holders[parcel.name]:
            del self._holders[parcel.name], self._contents[parcel.name]

    def get(self, name: str) -> bytes | None:
        return self._contents.get(name)
