"""A process that forks ranks for an agent. It never uses gRPC or CUDA, which do not survive a fork.

It outlives the agent by a moment: however the agent ends, the server then kills every process below itself.
"""

import ctypes
import gc
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

Request = dict[str, Any]

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_prctl = ctypes.CDLL(None).prctl


def serve(gpus: int, prepare: Callable[[Request], None]) -> tuple[Request, list[int]]:
    """Serve the agent that has started this process. This returns only in each new rank, with its descriptors.

    `prepare` is shown every request before it is carried out, so that it can import what ranks will need.
    """
    agent = socket.socket(fileno=int(sys.argv[1]))
    scratch = sys.argv[2]
    server = _Server(agent, prepare)
    try:
        return server.serve(gpus)
    except Exception as error:
        if not isinstance(error, ConnectionError):
            traceback.print_exc()
        if os.getpid() == server.pid:
            while children := psutil.Process().children(recursive=True):
                _kill(children)
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0 if isinstance(error, ConnectionError) else os.EX_SOFTWARE)


class _Server:
    """Forks and kills ranks at the agent's request, reports their exits, and kills the processes they leave behind."""

    def __init__(self, agent: socket.socket, prepare: Callable[[Request], None]) -> None:
        self._agent = agent
        self._agent_pid = os.getppid()
        self._prepare = prepare
        self.pid = os.getpid()
        self._ranks: dict[int, str] = {}
        """The agent's name for each rank that runs, by its process id."""
        self._wake_up, self._alarm = socket.socketpair()

    def serve(self, gpus: int) -> tuple[Request, list[int]]:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # What a rank leaves behind becomes our child, and so can be found.
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: None)  # The agent decides when ranks end.
        self._tell(gpus=gpus)
        while True:
            ready = wait([self._agent, self._wake_up])
            if self._wake_up in ready:
                self._wake_up.recv(4096)
                self._reap()
            if self._agent in ready:
                message, descriptors, _, _ = socket.recv_fds(self._agent, 4096, 8)
                if not message:
                    raise ConnectionError("The agent has ended.")
                request = json.loads(message)
                is_new_rank = self._carry_out(request, descriptors)
                if is_new_rank:
                    return request, descriptors
                for descriptor in descriptors:
                    os.close(descriptor)

    def _carry_out(self, request: Request, descriptors: list[int]) -> bool:
        """Kill, prepare or fork as the request says. Return whether this process is now a rank."""
        for pid, process in self._ranks.items():
            if process == request.get("kill"):
                os.kill(pid, signal.SIGKILL)
        self._prepare(request)
        if "process" not in request:
            return False
        gc.freeze()  # Spares each rank the copying of pages that a collection would touch.
        pid = os.fork()
        if pid == 0:
            self._become_rank(descriptors)
            return True
        self._ranks[pid] = request["process"]
        self._tell(process=request["process"], pid=pid)
        return False

    def _become_rank(self, descriptors: list[int]) -> None:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # The rank adopts its own orphaned descendants. Otherwise `_reap` would kill them while it still runs.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        _prctl(_PR_SET_PTRACER, self._agent_pid)  # Lets the agent read our stack.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (self._agent, self._wake_up, self._alarm):
            inherited.close()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)

    def _reap(self) -> None:
        """Report the ranks that have exited, after killing what they have left behind, as that may hold a GPU."""
        exits = {}
        for pid in list(self._ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                exits[self._ranks.pop(pid)] = os.waitstatus_to_exitcode(status)
        while orphans := [child for child in psutil.Process().children() if child.pid not in self._ranks]:
            _kill(orphans)  # We then adopt their children.
        for process, exit_code in exits.items():
            self._tell(process=process, exit_code=exit_code)

    def _tell(self, **news: object) -> None:
        self._agent.send(json.dumps(news).encode())


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(ChildProcessError):
            os.waitpid(process.pid, 0)
