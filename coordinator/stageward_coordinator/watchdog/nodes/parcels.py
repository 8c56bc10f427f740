"""Holds what is too large for an agent's stream, which has to stay free for heartbeats, until the agent fetches it."""

import secrets
from collections import Counter
from collections.abc import Mapping

from stageward_proto import control_pb2 as pb

_INSTRUCTION = "instruction-"


class Parcels:
    """Keeps a parcel while any stream holds it. An instruction is for one agent, so it goes once it is fetched."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}
        self._holders = Counter[str]()

    def hold_upload(self, job: str, files: Mapping[str, str]) -> pb.Parcel:
        content = self._contents.get(job) or pb.Upload(files=files).SerializeToString(deterministic=True)
        return self._hold(job, content)

    def hold_instruction(self, instruction: pb.Instruction) -> pb.Parcel:
        return self._hold(_INSTRUCTION + secrets.token_hex(8), instruction.SerializeToString())

    def is_instruction(self, name: str) -> bool:
        return name.startswith(_INSTRUCTION)

    def release(self, parcel: pb.Parcel) -> None:
        self._holders[parcel.name] -= 1
        if not self._holders[parcel.name]:
            del self._holders[parcel.name]
            self._contents.pop(parcel.name, None)

    def piece(self, wanted: pb.ParcelRange) -> bytes | None:
        content = self._contents.get(wanted.name)
        if content is None:
            return None
        end = wanted.start + wanted.length
        if end >= len(content) and self.is_instruction(wanted.name):
            del self._contents[wanted.name]
        return content[wanted.start : end]

    def _hold(self, name: str, content: bytes) -> pb.Parcel:
        self._contents[name] = content
        self._holders[name] += 1
        return pb.Parcel(name=name, size=len(content))
