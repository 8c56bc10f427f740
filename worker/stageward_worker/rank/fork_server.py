"""The process from which an agent's ranks are forked, so that each starts with torch already imported.

It outlives the agent by a moment: however the agent ends, the fork server then kills every process below itself. It
never uses gRPC or CUDA, which do not survive a fork.
"""

import ctypes
import gc
import importlib
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import psutil
import torch
import torch._dynamo  # The first optimizer step imports it, which takes seconds.

from stageward_proto import control_pb2 as pb
from stageward_worker.entry_points import HUGGINGFACE_WORKLOAD
from stageward_worker.rank.process import Rank
from stageward_worker.step_marker import StepMarker

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_PTRACER = 1, 36, 0x59616D61
_prctl = ctypes.CDLL(None).prctl


class ForkServer:
    """Forks and kills ranks at the agent's request, reports their exits, and kills the processes they leave behind."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent, self._agent_pid = agent, os.getppid()
        self._ranks: dict[int, str] = {}
        self._wake_up, self._alarm = socket.socketpair()

    def serve(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # What a rank leaves behind becomes our child, and so can be found.
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: None)  # The agent decides when ranks end.
        try:
            self._tell(gpus=torch.cuda.device_count())
            while True:
                ready = wait([self._agent, self._wake_up])
                if self._wake_up in ready:
                    self._wake_up.recv(4096)
                    self._reap()
                if self._agent in ready:
                    request, descriptors, _, _ = socket.recv_fds(self._agent, 4096, 8)
                    if not request:
                        return
                    self._handle(json.loads(request), descriptors)
        except ConnectionError:
            return
        finally:
            while children := psutil.Process().children(recursive=True):
                _kill(children)

    def _handle(self, request: dict[str, Any], descriptors: list[int]) -> None:
        if "kill" in request:
            for pid in [pid for pid, process in self._ranks.items() if process == request["kill"]]:
                os.kill(pid, signal.SIGKILL)
            return
        if request["launcher"] == pb.HUGGINGFACE_WORKLOAD:
            with suppress(Exception):  # The rank meets the same error, and can report it.
                importlib.import_module(HUGGINGFACE_WORKLOAD)
        gc.freeze()  # Spares each rank the copying of pages that a collection would touch.
        if (pid := os.fork()) == 0:
            self._become_rank(request["host"], descriptors)
        self._ranks[pid] = request["process"]
        self._tell(process=request["process"], pid=pid)
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_rank(self, host: str, descriptors: list[int]) -> NoReturn:
        try:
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
            control, log, marker, *snapshots = descriptors
            os.dup2(log, sys.stdout.fileno())
            os.dup2(log, sys.stderr.fileno())
            Rank(Connection(control), StepMarker(marker), snapshots, host).serve()
        finally:
            traceback.print_exc()
            os._exit(os.EX_SOFTWARE)

    def _reap(self) -> None:
        """An exit is told only once what the rank has left behind is gone too, as that may hold its GPU."""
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


if __name__ == "__main__":
    ForkServer(socket.socket(fileno=int(sys.argv[1]))).serve()
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)
