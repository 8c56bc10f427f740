"""Reads the flags that say how the nodes of a launch find each other."""

import argparse
from dataclasses import dataclass
from urllib.parse import urlsplit

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward_cli.launch.parser import whole_number

_MASTER_PORT = 29500
_C10D_PORT = 29400
_JOIN_TIMEOUT_S = 600.0
_JOIN_TIMEOUT_KEYS = ("join_timeout", "timeout")
_LAST_CALL_S = 30.0
_IGNORED_KEYS = ("read_timeout", "close_timeout", "heartbeat_timeout", "keep_alive_interval", "keep_alive_max_attempt")
"""These keys of `--rdzv-conf` are accepted, and have no effect."""


@dataclass(frozen=True)
class RendezvousFlags:
    """How the nodes of a job find each other."""

    address: Address
    node_rank: int | None
    """None if the nodes are numbered as they come."""
    is_host: bool | None
    """None if that is whoever can listen on the address first."""
    join_timeout_s: float
    """How long a job waits for the fewest nodes that it needs, at its start and after a loss."""
    last_call_s: float = _LAST_CALL_S
    """How long it then waits for more, before it starts."""

    @property
    def stays_open(self) -> bool:
        """Whether nodes may come and go while the job runs. Under the static backend, the script needs the port."""
        return self.node_rank is None


def is_static_rendezvous(given: argparse.Namespace, nodes: int) -> bool:
    """Whether the nodes have numbers and a fixed port. As under torchrun, one that names no port takes a free one."""
    has_port = bool(nodes > 1 or given.master_port or given.rdzv_endpoint)
    return given.rdzv_backend == "static" and has_port and not given.standalone


def read_rendezvous(given: argparse.Namespace, nodes: int) -> RendezvousFlags:
    if given.standalone and nodes > 1:
        raise BadInput("--standalone: it means one node, but --nnodes asks for more.")
    if given.rdzv_backend not in ("static", "c10d") and not given.standalone:
        raise BadInput(f"--rdzv-backend: Stageward cannot honour '{given.rdzv_backend}'. Use c10d or static.")
    is_static = is_static_rendezvous(given, nodes)
    address = _address(given, is_static=is_static)
    if address.port > 65535 or (nodes > 1 and not address.port):
        raise BadInput(f"--master-port or --rdzv-endpoint: the nodes cannot meet on port {address.port}.")
    options = _options(given.rdzv_conf)
    timeouts_s = [whole_number(f"--rdzv-conf {key}", options[key]) for key in _JOIN_TIMEOUT_KEYS if key in options]

    node_rank = None
    is_host = None
    if is_static:
        node_rank = whole_number("--node-rank", given.node_rank)
        if node_rank >= nodes:
            raise BadInput(f"--node-rank: it is {node_rank}, but with --nnodes {nodes} it has to be less than {nodes}.")
        is_host = node_rank == 0
    elif "is_host" in options:
        is_host = options["is_host"].lower() in ("1", "true", "t", "yes", "y")
    last_call_s = _LAST_CALL_S
    if "last_call_timeout" in options:
        last_call_s = whole_number("--rdzv-conf last_call_timeout", options["last_call_timeout"])
    return RendezvousFlags(address, node_rank, is_host, max(timeouts_s, default=_JOIN_TIMEOUT_S), last_call_s)


def _address(given: argparse.Namespace, *, is_static: bool) -> Address:
    """Return `--rdzv-endpoint`, or else the master's address and port."""
    master_port = whole_number("--master-port", given.master_port) if given.master_port else _MASTER_PORT
    try:
        endpoint = urlsplit(f"//{given.rdzv_endpoint.strip()}")
        if not endpoint.hostname:
            return Address(given.master_addr.strip("[]"), master_port)
        if endpoint.port is not None:
            return Address(endpoint.hostname, endpoint.port)
    except ValueError:
        raise BadInput(f"--rdzv-endpoint: write HOST:PORT, not {given.rdzv_endpoint!r:.60}.") from None
    return Address(endpoint.hostname, master_port if is_static else _C10D_PORT)


def _options(rdzv_conf: str) -> dict[str, str]:
    options = {}
    for pair in rdzv_conf.split(","):
        if pair.strip():
            key, _, value = pair.strip().partition("=")
            options[key] = value
    unknown = options.keys() - {*_JOIN_TIMEOUT_KEYS, *_IGNORED_KEYS, "last_call_timeout", "is_host"}
    if unknown:
        raise BadInput(
            f"--rdzv-conf: Stageward cannot honour {min(unknown)}. It takes join_timeout, last_call_timeout and "
            "is_host."
        )
    return options
