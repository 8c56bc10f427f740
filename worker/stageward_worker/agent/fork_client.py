"""The agent's end of the fork server, the process that has torch loaded and forks the ranks."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stageward_worker.entry_points import FORK_SERVER


class ForkClient:
    """Starts the fork server, and asks it to spawn and kill ranks.

    The server is started as soon as this is constructed, so that torch loads while the rest of the agent does.
    """

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="stageward-node-"))
        """A temporary folder that is removed when the agent ends. If the agent is killed, the fork server does it."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        environment = {name: value for name, value in os.environ.items() if not _is_secret(name)}
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Counts GPUs without starting CUDA.
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large CPU tensors in huge pages: far fewer page faults.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", FORK_SERVER, str(theirs.fileno()), self.scratch],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the agent, which ends its ranks in order.
            )
        self._socket.setblocking(False)
        self._has_spawned = False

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
        return dict(json.loads(message))

    def spawn(self, process: str, host: str, descriptors: Sequence[int], launcher: int) -> None:
        """Ask for a new rank. `descriptors` are its control socket, log pipe, step marker and snapshot files."""
        self._has_spawned = True
        request = {"process": process, "host": host, "launcher": launcher}
        socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)

    def kill(self, process: str) -> None:
        self._socket.send(json.dumps({"kill": process}).encode())

    def close(self) -> None:
        """End the fork server, and return once it and every process below it have ended."""
        self._socket.close()
        if not self._has_spawned:
            self._process.kill()  # It may still be loading torch.
        self._process.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)


def _is_secret(name: str) -> bool:
    return name.startswith("STAGEWARD_")
