"""Parses and prints the HOST:PORT addresses that users give for the coordinator."""

import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from stageward.errors import BadInput


class Address(NamedTuple):
    """A TCP endpoint. In its text form an IPv6 host is in brackets, as in `[::1]:7411`."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @classmethod
    def parse(cls, text: str) -> "Address":
        try:
            parts = urlsplit(f"//{text.strip()}")
            if parts.hostname and parts.port is not None and not parts.path:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise BadInput(f"'{text}' is not an address. Write HOST:PORT, such as 127.0.0.1:7411.")
