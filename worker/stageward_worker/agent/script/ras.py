"""Asks NCCL's RAS what it sees of a script's communicators. The answer is evidence for a person, and decides nothing.

From NCCL 2.24 on, each process has a RAS thread unless `NCCL_RAS_ENABLE=0`. It answers a client for the whole job,
whatever the process's other threads are doing. This module reads only the answer in JSON, which came with 2.28.7.

RAS counts the collectives that each rank has launched, and not those that have ended. It leaves out sends, receives,
all-to-alls and CUDA graphs.
"""

import ipaddress
import json
import os
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_DEFAULT_ADDRESS = "localhost:28028"
_REQUEST = b"CLIENT PROTOCOL 2\nTIMEOUT 1\nSET FORMAT json\nSTATUS\n"
"""The time-out is how many seconds RAS waits for a silent process."""
_TIME_LIMIT_S = 2.5
_MOST_BYTES = 8 << 20
"""An answer has about 600 bytes for each rank of each communicator."""
_MOST_TRIES = 4
_MOST_SENTENCES = 2
_MOST_RANKS_NAMED = 3

_LISTENING = "0A"
"""The state of a listening socket in /proc/net/tcp."""
_NCCL_SUCCESS = 0
_NCCL_IN_PROGRESS = 7
_ERRORS = {
    1: "unhandled CUDA error",
    2: "system error",
    3: "internal error",
    4: "invalid argument",
    5: "invalid usage",
    6: "a remote process exited or the network failed",
}
_COLLECTIVES = {
    "AllReduce": "all-reduce",
    "AllGather": "all-gather",
    "ReduceScatter": "reduce-scatter",
    "Broadcast": "broadcast",
    "Reduce": "reduce",
}

Communicator = Mapping[str, Any]
Rank = Mapping[str, Any]


def ask_ras(pid: int, environment: Mapping[str, str], time_limit_s: float = _TIME_LIMIT_S) -> str:
    """Return a sentence or two on what is amiss in the job of the process `pid`, which has that environment.

    The text is empty if RAS sees nothing, or does not answer in time. This blocks, and never raises.
    """
    deadline = time.monotonic() + time_limit_s
    with suppress(Exception):  # Whatever listens there may answer anything.
        port = int(environment.get("NCCL_RAS_ADDR", _DEFAULT_ADDRESS).rpartition(":")[2])
        host = _loopback_listened_on(pid, port)
        if host is None:
            return ""
        # All of one user's NCCL processes on a node share the port, and the system gives each call to any of them.
        for _ in range(_MOST_TRIES):
            communicators = _parse(_request_status(host, port, deadline))
            if any(_has_local_process(communicator, pid) for communicator in communicators):
                return _describe(communicators)
    return ""


def _loopback_listened_on(pid: int, port: int) -> str | None:
    """Return the loopback address at which the process takes calls to this port, if it does.

    So nothing is sent for a script that has not started NCCL, or that has RAS switched off.
    """
    open_files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            open_files.add(os.readlink(descriptor))
    for host, listening_port, inode in _listening_sockets():
        if listening_port != port or f"socket:[{inode}]" not in open_files:
            continue
        if host.is_unspecified:
            return "127.0.0.1" if host.version == 4 else "::1"
        if host.is_loopback:
            return str(host)
    return None


def _listening_sockets() -> Iterator[tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int, str]]:
    """Yield the address, the port and the inode of each TCP socket that listens in this network namespace."""
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            fields = row.split()
            if fields[3] != _LISTENING:
                continue
            host, port = fields[1].split(":")
            packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", host))
            yield ipaddress.ip_address(packed), int(port, 16), fields[9]


def _request_status(host: str, port: int, deadline: float) -> bytes:
    """Return all that RAS says until it hangs up."""
    answer = bytearray()
    with socket.create_connection((host, port), timeout=_seconds_until(deadline)) as connection:
        connection.sendall(_REQUEST)
        while len(answer) <= _MOST_BYTES:
            connection.settimeout(_seconds_until(deadline))
            chunk = connection.recv(1 << 16)
            if not chunk:
                return bytes(answer)
            answer += chunk
    raise ValueError("The answer is too long.")


def _seconds_until(deadline: float) -> float:
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError
    return left_s


def _parse(answer: bytes) -> list[Communicator]:
    """The JSON follows a line in reply to each of the first commands. An NCCL that has no JSON makes this raise."""
    document = answer[answer.index(b"\n{") :]
    document = re.sub(rb'("nvml_dev": -?\d+)\n', rb"\1,\n", document)  # NCCL 2.28 omits this comma for a missing rank.
    return list(json.loads(document)["communicators"])


def _has_local_process(communicator: Communicator, pid: int) -> bool:
    """Another job may have a process with the same id on another node."""
    ranks = [*communicator["ranks"], *communicator["missing_ranks"]]
    return any(rank["pid"] == pid and _is_this_nodes(rank["host"]) for rank in ranks)


def _is_this_nodes(host: str) -> bool:
    """A socket can be bound only to one of the node's own addresses. Nothing is sent."""
    family = socket.AF_INET if ipaddress.ip_address(host).version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False


def _describe(communicators: list[Communicator]) -> str:
    """Take the first communicator that shows each kind of fault, with the graver kinds and the larger ones first."""
    largest_first = sorted(communicators, key=lambda communicator: -communicator["size"])
    sentences = []
    for describe_fault in (_missing_ranks, _failed_ranks, _unequal_counts):
        for communicator in largest_first:
            fault = describe_fault(communicator)
            if fault:
                sentences.append(f"NCCL's own report: in a communicator of {communicator['size']} ranks, {fault}.")
                break
    return "\n".join(sentences[:_MOST_SENTENCES])


def _missing_ranks(communicator: Communicator) -> str:
    """A rank whose process answers is also listed as missing, before it has made the communicator and afterwards."""
    missing = communicator["missing_ranks"]
    dead = [rank for rank in missing if rank["status"]["considered_dead"]]
    if dead:
        return f"it takes {_name(dead)} for dead"
    silent = [rank for rank in missing if rank["status"]["unresponsive"]]
    if silent:
        return f"no answer came from {_name(silent)}"
    return ""


def _failed_ranks(communicator: Communicator) -> str:
    for rank in communicator["ranks"]:
        code = rank["status"]["async_error"]
        if code not in (_NCCL_SUCCESS, _NCCL_IN_PROGRESS):
            return f"{_name([rank])} has an asynchronous error: {_ERRORS.get(code, f'number {code:d}')}"
    return ""


def _unequal_counts(communicator: Communicator) -> str:
    """Name the ranks that differ from most others. In a tie, name those that are behind."""
    for key, collective in _COLLECTIVES.items():
        counts = [rank["collective_counts"][key] for rank in communicator["ranks"]]
        frequencies = Counter(counts)
        if len(frequencies) <= 1:
            continue
        rarest = min(frequencies, key=lambda count: (frequencies[count], count))
        outliers = [rank for rank in communicator["ranks"] if rank["collective_counts"][key] == rarest]
        others = sorted(frequencies.keys() - {rarest})
        of_others = f"{others[0]}" if len(others) == 1 else f"{others[0]} to {others[-1]}"
        plural = "" if rarest == 1 else "s"
        return f"{_name(outliers)} launched {rarest} {collective}{plural}, and the rest {of_others}"
    return ""


def _name(ranks: list[Rank]) -> str:
    """A rank's number in a communicator need not be its number in the job, so its process is given too."""
    names = [f"rank {rank['rank']} (process {rank['pid']} on {rank['host']})" for rank in ranks[:_MOST_RANKS_NAMED]]
    if len(ranks) > len(names):
        names.append(f"{len(ranks) - len(names)} more")
    return " and ".join(names)
