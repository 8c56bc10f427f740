"""Keeps a port free for the store that a script will open."""

import socket


class ReservedPort:
    """A port that the kernel gives to no one who asks for any, on all of the node's addresses, until it is released.

    Nothing listens on it. So a server that asks for it by number can have it, if it sets SO_REUSEADDR as torch's do.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
        if self._socket.family is socket.AF_INET6:
            self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("", 0))
        self.number: int = self._socket.getsockname()[1]

    def release(self) -> None:
        self._socket.close()
