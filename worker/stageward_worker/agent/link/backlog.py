"""The lines that a node's ranks have printed, and that the coordinator has yet to get."""

from collections import deque

from stageward_proto import control_pb2 as pb

_MOST_LINES = 5000
_BYTES_AT_ONCE = 32 << 10
_BYTES_WITHOUT_RECEIPT = 2 << 10


class Backlog:
    """Hands out lines for heartbeats, but only as fast as the link carries them, so that no heartbeat waits long."""

    def __init__(self) -> None:
        self.lines: deque[pb.LogLine] = deque(maxlen=_MOST_LINES)
        self.awaits_receipt = False

    def add(self, assignment: pb.Assignment, text: str) -> None:
        self.lines.append(pb.LogLine(job=assignment.job, rank=assignment.rank, text=text))

    def put_into(self, heartbeat: pb.Heartbeat) -> None:
        if self.awaits_receipt:
            return
        size = 0
        while self.lines and size < _BYTES_AT_ONCE:
            size += self.lines[0].ByteSize()
            heartbeat.lines.append(self.lines.popleft())
        self.awaits_receipt = size > _BYTES_WITHOUT_RECEIPT
        heartbeat.wants_receipt = self.awaits_receipt
