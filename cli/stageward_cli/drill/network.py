"""A private network on this machine, in which each node has a namespace of its own and links can be harmed."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations

HUB = "hub"
"""The namespace that has the switch. Its links to the nodes are never cut."""

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_UNUSED_MAC_ADDRESS = "02:00:00:00:00:ff"
_libc = ctypes.CDLL(None, use_errno=True)


def can_make_network() -> bool:
    """Whether a `Network` can be made here, which takes root and iproute2."""
    with suppress(OSError, subprocess.CalledProcessError):
        if shutil.which("tc"):
            Network(["trial"]).close()
            return True
    return False


class Network:
    """A network namespace for each node, joined by a switch, with no route to the outside.

    The namespaces have no names, so they end with the last process that uses them.
    """

    def __init__(self, nodes: Sequence[str]) -> None:
        self.addresses = {name: f"10.213.0.{number}" for number, name in enumerate((HUB, *nodes), start=1)}
        self._namespaces = {name: _new_namespace() for name in self.addresses}
        self._run(HUB, "ip link add eth0 up type bridge")
        for node in nodes:
            far_end = f"/proc/{os.getpid()}/fd/{self._namespaces[node]}"
            self._run(HUB, f"ip link add name to-{node} master eth0 up type veth peer name eth0 netns {far_end}")
        for name, address in self.addresses.items():
            for command in ("ip link set lo up", f"ip address add {address}/24 dev eth0", "ip link set eth0 up"):
                self._run(name, command)
        self._repairs: list[tuple[str, str]] = []

    def close(self) -> None:
        for descriptor in self._namespaces.values():
            os.close(descriptor)

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Put the sockets that this thread opens, and the processes that it starts, into a namespace."""
        with _restoring_namespace():
            _check(_libc.setns(self._namespaces[name], _CLONE_NEWNET))
            yield

    def cut(self, node: str, others: Iterable[str]) -> None:
        """Drop all traffic between a node and each of these, in silence."""
        for other in others:
            for one, peer in permutations((node, other)):
                neighbour = f"{self.addresses[peer]} dev eth0"
                self._run(one, f"ip neighbour replace {neighbour} lladdr {_UNUSED_MAC_ADDRESS} nud permanent")
                self._repairs.append((one, f"ip neighbour delete {neighbour}"))

    def unplug(self, node: str) -> None:
        """Cut a node off from the hub too."""
        self._run(HUB, f"ip link set to-{node} down")
        self._repairs.append((HUB, f"ip link set to-{node} up"))

    def slow_down(self, node: str, mbit_per_s: int) -> None:
        for name, device in ((node, "eth0"), (HUB, f"to-{node}")):
            self._run(name, f"tc qdisc add dev {device} root tbf rate {mbit_per_s}mbit burst 16kb latency 100ms")
            self._repairs.append((name, f"tc qdisc delete dev {device} root"))

    def heal(self) -> None:
        while self._repairs:
            self._run(*self._repairs.pop())

    def _run(self, name: str, command: str) -> None:
        with self.inside(name):
            subprocess.run(command.split(), check=True, capture_output=True)


def _new_namespace() -> int:
    with _restoring_namespace():
        _check(_libc.unshare(_CLONE_NEWNET))
        return os.open(_OWN_NAMESPACE, os.O_RDONLY)


@contextmanager
def _restoring_namespace() -> Iterator[None]:
    with open(_OWN_NAMESPACE, "rb") as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


def _check(result: int) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
