"""Channels carry messages over a wire, and tell the receiver each message's layout."""

from typing import Any, Protocol

import torch

from stageward_worker.rank.comm.backends.base import Wire
from stageward_worker.rank.comm.host_group import HostGroup, from_bytes, to_bytes
from stageward_worker.rank.comm.messages import EMPTY, Buffer, MessageLayout, layout_from_text

_HEADER_BYTES = 8
"""A header holds the length of a layout's text."""


class Channel(Protocol):
    """Carries messages in order from one stage to a neighbour. `receive` fits its buffer to the message's layout."""

    layout: MessageLayout
    """The layout of the last message."""

    def send(self, buffer: Buffer) -> None: ...

    def receive(self, buffer: Buffer) -> None: ...

    def flush(self) -> None:
        """Finish earlier sends. Call this before each run of an op list, once the streams have drained."""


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
            self._wire.send(from_bytes(len(self.layout.text).to_bytes(_HEADER_BYTES)))
            self._wire.send(from_bytes(self.layout.text))
        self._wire.send(buffer.frame)

    def receive(self, buffer: Buffer) -> None:
        buffer.fit(self.layout)
        self._wire.receive(buffer.frame)
        text_bytes = int.from_bytes(buffer.frame.numpy()[:_HEADER_BYTES])
        if text_bytes:
            text = torch.empty(text_bytes, dtype=torch.uint8)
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
        """`number` tells this channel's announcements from those of other channels between the same two hosts."""
        self.wire = wire
        self._hosts = hosts
        self._peer = peer
        self._tag = number
        self._pending_sends: list[Any] = []  # gloo drops a message whose handle is dropped.
        self.layout = EMPTY

    def send(self, buffer: Buffer) -> None:
        text = b"" if buffer.layout is self.layout else buffer.layout.text
        self.layout = buffer.layout
        self._send_to_host(len(text).to_bytes(_HEADER_BYTES))
        if text:
            self._send_to_host(text)
        self.wire.send(buffer.frame)

    def receive(self, buffer: Buffer) -> None:
        text_bytes = int.from_bytes(self._receive_from_host(_HEADER_BYTES))
        if text_bytes:
            self.layout = layout_from_text(self._receive_from_host(text_bytes))
        buffer.fit(self.layout)
        self.wire.receive(buffer.frame)

    def flush(self) -> None:
        sends = self._pending_sends
        self._pending_sends = []
        if sends:
            self._hosts.wait(lambda: [send.wait() for send in sends])

    def _send_to_host(self, data: bytes) -> None:
        send = self._hosts.guarded(lambda: self._hosts.world.send([from_bytes(data)], self._peer, self._tag))
        self._pending_sends.append(send)

    def _receive_from_host(self, size_bytes: int) -> bytes:
        data = torch.empty(size_bytes, dtype=torch.uint8)
        self._hosts.wait(lambda: self._hosts.world.recv([data], self._peer, self._tag).wait())
        return to_bytes(data)
