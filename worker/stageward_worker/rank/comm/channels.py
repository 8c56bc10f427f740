"""Channels carry messages over a wire, and tell the receiver each message's layout."""

from typing import Any, Protocol

import torch

from stageward_worker.rank.comm.backends.base import Wire
from stageward_worker.rank.comm.host_group import HostGroup, from_bytes, to_bytes
from stageward_worker.rank.comm.messages import EMPTY, Buffer, MessageLayout, layout_from_text


class Channel(Protocol):
    """Carries messages in order from one stage to a neighbour. `receive` fits its buffer to the message's layout."""

    layout: MessageLayout
    """The layout of the last message."""

    def send(self, buffer: Buffer) -> None: ...

    def receive(self, buffer: Buffer) -> None: ...

    def flush(self) -> None:
        """Called before each run of an op list, when the streams have drained from the last."""


class InlineChannel:
    """The channel for a wire whose data the host can read, which announces layouts on that same wire.

    While the layout stays the same, a message is one transfer. To change it, the sender puts a short header in place of
    the expected message, which the wire allows, and follows it with the new layout's text and then the message. The
    header is the length of that text, whereas a real message starts with zeros.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.layout = EMPTY

    def send(self, buffer: Buffer) -> None:
        if buffer.layout is not self.layout:
            self.layout = buffer.layout
            self._wire.send(from_bytes(len(self.layout.text).to_bytes(8)))
            self._wire.send(from_bytes(self.layout.text))
        self._wire.send(buffer.frame)

    def receive(self, buffer: Buffer) -> None:
        buffer.fit(self.layout)
        self._wire.receive(buffer.frame)
        if length := int.from_bytes(buffer.frame.numpy()[:8]):
            text = torch.empty(length, dtype=torch.uint8)
            self._wire.receive(text)
            self.layout = layout_from_text(to_bytes(text))
            buffer.fit(self.layout)
            self._wire.receive(buffer.frame)

    def flush(self) -> None:
        pass


class AnnouncedChannel:
    """The channel for a GPU's wire, whose data the host cannot read without waiting for the device.

    So each send is announced from host to host when it is issued. The announcement is a header with the length of the
    layout's text, followed by that text. A length of 0 means that the layout has not changed.
    """

    def __init__(self, wire: Wire, hosts: HostGroup, peer: int, number: int) -> None:
        self.wire, self._hosts, self._peer, self._tag = wire, hosts, peer, number
        self._words: list[Any] = []  # gloo drops a message whose handle is dropped.
        self.layout = EMPTY

    def send(self, buffer: Buffer) -> None:
        text = b"" if buffer.layout is self.layout else buffer.layout.text
        self.layout = buffer.layout
        self._tell(len(text).to_bytes(8))
        if text:
            self._tell(text)
        self.wire.send(buffer.frame)

    def receive(self, buffer: Buffer) -> None:
        if length := int.from_bytes(self._hear(8)):
            self.layout = layout_from_text(self._hear(length))
        buffer.fit(self.layout)
        self.wire.receive(buffer.frame)

    def flush(self) -> None:
        words, self._words = self._words, []
        if words:
            self._hosts.wait(lambda: [word.wait() for word in words])

    def _tell(self, word: bytes) -> None:
        self._words.append(
            self._hosts.guarded(lambda: self._hosts.world.send([from_bytes(word)], self._peer, self._tag))
        )

    def _hear(self, length: int) -> bytes:
        word = torch.empty(length, dtype=torch.uint8)
        self._hosts.wait(lambda: self._hosts.world.recv([word], self._peer, self._tag).wait())
        return to_bytes(word)
