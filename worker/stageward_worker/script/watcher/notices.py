"""Tells the agent of what cannot wait for a report, because the process may be gone by then, or sends none."""

import json
import socket
from contextlib import suppress

_PATIENCE_S = 2.0


def send_notice(address: str, **notice: object) -> None:
    """Send one line on a connection of its own, so that any thread may call this at any time."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.settimeout(_PATIENCE_S)
        agent.connect(address)
        agent.sendall(json.dumps(notice).encode() + b"\n", socket.MSG_NOSIGNAL)


def connect_at_once(address: str) -> socket.socket:
    """Return a new connection, or raise `OSError`. An agent that is suspended must not hold up the script."""
    agent = socket.socket(socket.AF_UNIX)
    agent.setblocking(False)
    try:
        agent.connect(address)
    except OSError:
        agent.close()
        raise
    return agent
