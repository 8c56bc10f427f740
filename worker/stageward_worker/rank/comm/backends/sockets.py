"""The CPU back end's wire: a TCP connection of its own.

gloo takes three messages and a thread's wake-up for each transfer, which is more than a small op computes.
And no abort releases a thread that is blocked in it, while shutting a socket down does.
"""

import secrets
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from stageward.addresses import Address
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup
from stageward_worker.rank.comm.polling import comes_soon

_LENGTH = struct.Struct("!Q")
_GREETING_S = 5


class SocketWire:
    """A `Wire` for tensors of bytes. Each is sent with its length, and may be shorter than the one that receives it."""

    def __init__(
        self,
        connection: socket.socket,
        hosts: HostGroup,
        cancellation: Cancellation,
        *,
        lockstep: bool,
        on_full: Callable[[], None],
    ) -> None:
        """Under `lockstep` a send waits for its receive. Otherwise it waits only for room, after calling `on_full`."""
        self._hosts, self._socket, self._lockstep, self._on_full = hosts, connection, lockstep, on_full
        self.last_bytes = 0
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        self._has_data = partial(readable.poll, 0)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # An abort only shuts the socket down. It is closed with this object, as until then a thread may be about to use
        # its descriptor.
        weakref.finalize(self, connection.close)
        cancellation.on_cancel(lambda: _shut(connection))

    def send(self, data: torch.Tensor) -> None:
        self._hosts.guarded(lambda: self._send(data.numpy().data))

    def receive(self, data: torch.Tensor) -> None:
        self._hosts.guarded(lambda: self._receive(data.numpy().data))

    def _send(self, message: memoryview) -> None:
        if self._lockstep:
            self._fill(memoryview(bytearray(1)))
        self.last_bytes, sent = len(message), 0
        header = _LENGTH.pack(len(message))
        with suppress(BlockingIOError):
            sent = self._socket.sendmsg((header, message), (), socket.MSG_DONTWAIT)
        if sent < len(header) + len(message):
            self._on_full()
            self._socket.sendall(header[sent:])
            self._socket.sendall(message[max(0, sent - len(header)) :])

    def _receive(self, room: memoryview) -> None:
        if self._lockstep:
            self._socket.sendall(b"\0")
        if threading.current_thread() is threading.main_thread():  # A stream's own thread would take the GIL from it.
            comes_soon(self._has_data)
        self._fill(header := memoryview(bytearray(_LENGTH.size)))
        (self.last_bytes,) = _LENGTH.unpack(header)
        assert self.last_bytes <= len(room)
        self._fill(room[: self.last_bytes])

    def _fill(self, room: memoryview) -> None:
        while room:
            if not (count := self._socket.recv_into(room, 0, socket.MSG_WAITALL)):
                raise ConnectionError("The other rank closed the connection.")
            room = room[count:]


def connect(hosts: HostGroup, name: str) -> socket.socket:
    """Connect to the rank that calls `accept` with the same name."""
    address, greeting = hosts.wait(lambda: hosts.store.get(name)).split()

    def greet() -> socket.socket:
        while True:  # `accept` drops a connection whose greeting comes late, so try again.
            connection = socket.create_connection(Address.parse(address.decode()), None)
            with suppress(ConnectionError):
                connection.sendall(greeting)
                if connection.recv(1):
                    return connection
            connection.close()

    return hosts.wait(greet)


def accept(hosts: HostGroup, name: str) -> socket.socket:
    """Wait for the rank that calls `connect` with the same name.

    The address goes into the ranks' store with a random greeting, which tells the peer from anything else that finds
    the port.
    """
    greeting = secrets.token_hex(16)

    def wait_for_peer() -> socket.socket:
        hosts.store.set(name, f"{Address(*listener.getsockname()[:2])} {greeting}")
        while True:
            connection, _ = listener.accept()
            connection.settimeout(_GREETING_S)
            with suppress(OSError):
                if connection.recv(len(greeting)) == greeting.encode():
                    connection.settimeout(None)
                    connection.sendall(b"\0")
                    return connection
            connection.close()

    with socket.create_server((hosts.host, 0), family=Address(hosts.host, 0).family) as listener:
        listener.settimeout(None)  # A workload may have set a default.
        try:
            return hosts.wait(wait_for_peer)
        finally:
            _shut(listener)  # Closing it would not release the thread that an abort leaves waiting.


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):  # It is closed already.
        connection.shutdown(socket.SHUT_RDWR)
