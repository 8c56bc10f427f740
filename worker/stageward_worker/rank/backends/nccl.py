"""NCCL communicators through nccl4py, which, unlike `torch.distributed`, runs an op on the stream it is given."""

import threading
import time
from collections.abc import Callable, Sequence

import nccl.core as nccl
import torch

from stageward_worker.rank.backends.base import as_real
from stageward_worker.rank.backends.hosts import Hosts

_SUCCESS, _IN_PROGRESS = 0, 7  # ncclResult_t


class Communicators:
    """All of one attempt. They are non-blocking, which is what lets another thread abort them."""

    def __init__(self, hosts: Hosts, device: torch.device) -> None:
        self._hosts, self._device = hosts, device
        self._open: list[nccl.Communicator] = []
        self._lock = threading.Lock()  # No thread may be inside NCCL during an abort.

    def open(self, name: str, members: Sequence[int]) -> nccl.Communicator:
        hosts, key = self._hosts, f"nccl/{name}"
        if hosts.rank == members[0]:
            ours = bytes(nccl.get_unique_id())
            hosts.wait(lambda: hosts.store.set(key, ours))  # type: ignore[arg-type]
        unique_id = nccl.UniqueId.from_bytes(hosts.wait(lambda: hosts.store.get(key)))
        communicator = nccl.Communicator()

        def initialize() -> None:
            self._open.append(communicator)
            communicator.initialize(len(members), members.index(hosts.rank), unique_id, nccl.NCCLConfig(blocking=False))

        self.call(communicator, initialize)
        return communicator

    def call(self, communicator: nccl.Communicator, call: Callable[[], None]) -> None:
        """Returns once the call's kernel is on its stream. An event recorded sooner could precede the kernel."""
        with self._lock:
            self._hosts.cancellation.check()
            call()
        while not self._settled(communicator):
            time.sleep(0)

    def check(self) -> None:
        """A kernel whose peer has gone just exits, and only its communicator knows that the data is garbage."""
        for communicator in self._open:
            self._settled(communicator)

    def abort(self) -> None:
        with self._lock, torch.cuda.device(self._device), nccl.group():
            for communicator in self._open:
                communicator.abort()

    def _settled(self, communicator: nccl.Communicator) -> bool:
        with self._lock:
            self._hosts.cancellation.check()
            state = int(communicator.get_async_error())
        if state not in (_SUCCESS, _IN_PROGRESS):
            self._hosts.progress.link_error = f"NCCL: {nccl.get_error_string(state)}"
            self._hosts.cancellation.park()
        return state == _SUCCESS


def _current_stream() -> int:
    # nccl4py's default is stream 0, not torch's current stream.
    return int(torch.cuda.current_stream().cuda_stream)


class NcclWire:
    """Has a communicator to itself, because the ops of one communicator run in order across streams."""

    SENDER, RECEIVER = 0, 1

    def __init__(self, communicators: Communicators, communicator: nccl.Communicator) -> None:
        self._call, self._communicator = communicators.call, communicator

    def send(self, data: torch.Tensor) -> None:
        assert data.is_contiguous()
        self._call(self._communicator, lambda: self._communicator.send(data, self.RECEIVER, stream=_current_stream()))

    def receive(self, data: torch.Tensor) -> None:
        assert data.is_contiguous()
        self._call(self._communicator, lambda: self._communicator.recv(data, self.SENDER, stream=_current_stream()))


class NcclGroup:
    def __init__(self, communicators: Communicators, communicator: nccl.Communicator, index: int, size: int) -> None:
        self._communicators, self._nccl, self._index, self._size = communicators, communicator, index, size

    def all_reduce(self, tensor: torch.Tensor) -> None:
        data = as_real(tensor)
        self._call(lambda: self._nccl.allreduce(data, data, nccl.SUM, stream=_current_stream()))

    def reduce(self, tensor: torch.Tensor, root: int) -> None:
        data = as_real(tensor)
        self._call(lambda: self._nccl.reduce(data, data, nccl.SUM, root=root, stream=_current_stream()))

    def reduce_scatter(self, flat: torch.Tensor) -> None:
        data = as_real(flat)
        self._call(lambda: self._nccl.reduce_scatter(data, self._share(data), nccl.SUM, stream=_current_stream()))

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        data = as_real(tensor)
        self._call(lambda: self._nccl.broadcast(data, data, root, stream=_current_stream()))

    def all_gather(self, flat: torch.Tensor) -> None:
        data = as_real(flat)
        self._call(lambda: self._nccl.allgather(self._share(data), data, stream=_current_stream()))

    def _share(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.chunk(self._size)[self._index]

    def _call(self, call: Callable[[], None]) -> None:
        self._communicators.call(self._nccl, call)
