"""The agent's end of the fork server, the process that has torch loaded and forks the ranks."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from stageward_worker.interprocess.entry_points import FORK_SERVER

_CLOSING_S = 30
_MOST_LINES = 20


class ServerKind(NamedTuple):
    """What a fork server has to be like, to start a certain rank."""

    module: str = FORK_SERVER
    environment: tuple[tuple[str, str], ...] = ()
    """The variables that it is started with, besides the agent's own."""
    job: str = ""
    """The only job that it serves, if it imports what that one needs."""


class ForkClient:
    """Starts the fork server, and asks it to spawn ranks.

    The server is started as soon as this is constructed, so that torch loads while the rest of the agent does.
    """

    def __init__(self, kind: ServerKind = ServerKind()) -> None:  # noqa: B008
        self.kind = kind
        self.job_environment = dict(kind.environment)
        self.scratch = Path(tempfile.mkdtemp(prefix="stageward-node-"))
        """A temporary folder that is removed when the agent ends. If the agent is killed, the fork server does it."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._complaints = self.scratch / "fork-server.log"
        with theirs, self._complaints.open("wb") as complaints:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", kind.module, str(theirs.fileno()), self.scratch],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                stderr=complaints if self.job_environment or kind.job else None,
                env=_environment_of(kind),
                start_new_session=True,  # Ctrl-C is for the agent, which ends its ranks in order.
            )
        self._socket.setblocking(False)
        self._has_spawned = False
        self._has_answered = False
        self._preloaded: set[str] = set()
        self.pid = self._process.pid

    async def news(self) -> dict[str, Any]:
        """Wait for the fork server's next message.

        The first holds `gpus`, the node's count. Each later one names a `process`, and holds its `pid` when it starts
        or its `exit_code` when it ends.
        """
        try:
            message = await asyncio.get_running_loop().sock_recv(self._socket, 4096)
        except ConnectionError:
            message = b""
        if not message:
            raise ChildProcessError("The process that starts ranks has ended; its last words, if any, are above.")
        self._has_answered = True
        return dict(json.loads(message))

    def why_it_never_ran(self) -> str:
        """Return the error of a server that a job's `env` has kept from starting, and otherwise nothing."""
        if self._has_answered or not self.job_environment:
            return ""
        output = self._complaints.read_text(errors="replace")
        _, _, last_traceback = output.rpartition("Traceback (most recent call last):\n")
        after_frames = list(dropwhile(lambda line: line.startswith(" "), last_traceback.splitlines()))
        return "\n".join(after_frames[:_MOST_LINES])

    def spawn(self, process: str, descriptors: Sequence[int], **details: object) -> None:
        """Ask for a new rank. What `descriptors` and `details` mean is up to the server's module."""
        self._has_spawned = True
        socket.send_fds(self._socket, [json.dumps({"process": process, **details}).encode()], descriptors)

    def preload(self, modules: Iterable[str]) -> None:
        """Ask the server to import these. They go through a file, as there may be thousands."""
        new = [name for name in modules if name not in self._preloaded]
        if new:
            path = self.scratch / f"modules-{len(self._preloaded)}"
            with suppress(OSError):
                path.write_text("\n".join(new))
                self._socket.send(json.dumps({"preload": str(path)}).encode())
                self._preloaded.update(new)

    def kill(self, process: str) -> None:
        """Ask for the end of a rank whose `pid` is not known yet."""
        with suppress(OSError):
            self._socket.send(json.dumps({"kill": process}).encode())

    def close(self, *, at_once: bool = False, keep_scratch: bool = False) -> None:
        """End the fork server and every process below it. Unless `at_once`, it gets a while to do that in order."""
        self._socket.close()
        if self._has_spawned and not at_once:  # Otherwise it may still be loading torch.
            self._process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_S)
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_S)
        if not keep_scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)


def _environment_of(kind: ServerKind) -> dict[str, str]:
    """Return the agent's environment without Stageward's own variables, which hold secrets, and with the server's."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STAGEWARD_")}
    if kind.module == FORK_SERVER:  # A script gets the environment that it would get from torchrun.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Counts GPUs without starting CUDA.
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large CPU tensors in huge pages: few page faults.
    return environment | dict(kind.environment)
