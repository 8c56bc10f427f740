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
from stageward_worker.rank.comm.polling import poll_briefly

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
        self._hosts = hosts
        self._socket = connection
        self._lockstep = lockstep
        self._on_full = on_full
        self.last_bytes = 0
        """The size of the last message."""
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
            self._read_into(memoryview(bytearray(1)))  # The receiver sends this byte when it is ready.
        self.last_bytes = len(message)
        header = _LENGTH.pack(len(message))
        try:
            sent_bytes = self._socket.sendmsg((header, message), (), socket.MSG_DONTWAIT)
        except BlockingIOError:
            sent_bytes = 0
        if sent_bytes < len(header) + len(message):
            self._on_full()
            self._socket.sendall(header[sent_bytes:])
            self._socket.sendall(message[max(0, sent_bytes - len(header)) :])

    def _receive(self, buffer: memoryview) -> None:
        if self._lockstep:
            self._socket.sendall(b"\0")
        # Only the training thread polls. A stream's own thread would take the GIL from it.
        if threading.current_thread() is threading.main_thread():
            poll_briefly(self._has_data)
        header = memoryview(bytearray(_LENGTH.size))
        self._read_into(header)
        (self.last_bytes,) = _LENGTH.unpack(header)
        assert self.last_bytes <= len(buffer)
        self._read_into(buffer[: self.last_bytes])

    def _read_into(self, buffer: memoryview) -> None:
        """Block until the whole buffer is filled."""
        while buffer:
            read_bytes = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not read_bytes:
                raise ConnectionError("The other rank closed the connection.")
            buffer = buffer[read_bytes:]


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
