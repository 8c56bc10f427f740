"""NCCL communicators through nccl4py, which, unlike `torch.distributed`, runs an op on the stream it is given.

They are blocking ones, whose calls launch their kernel and return. A non-blocking one would start a thread for each
call, and have to be polled. Only connecting waits for a peer, and that happens on a thread which an abort can abandon.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NoReturn, TypeVar

import nccl.core as nccl
import torch
from nccl.bindings.nccl import Comm, NCCLError, Result, get_last_error

from stageward_worker.interprocess.shortage_signs import shortage_in
from stageward_worker.rank.comm.backends.base import as_real, give_up_gpu
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.host_group import HostGroup

T = TypeVar("T")

ABORT_DEADLINE_S = 10
"""An abort cannot begin during a call. It misses this if the launch queue fills up in a call on the hung link."""
WARM_UP_ELEMENTS = 1 << 22
"""If NCCL takes another algorithm for a larger collective, it connects that in the first step."""
_WARM_UP_RATIO = 64
"""Each round of a group's warm-up is this many times smaller than the one before."""


class Communicator:
    """One NCCL communicator, with a thread of its own that connects it and in the end aborts it.

    An abort frees memory, which waits for the kernels of the other communicators too. So all have to be aborted side
    by side, and by threads that need no call to the driver, which may be blocked by then, before they can begin.
    """

    def __init__(
        self,
        device: torch.device,
        hosts: HostGroup,
        cancellation: Cancellation,
        unique_id: nccl.UniqueId,
        members: Sequence[int],
        max_ctas: int | None,
    ) -> None:
        self._config = nccl.NCCLConfig(max_ctas=max_ctas) if max_ctas else None
        self._device = device
        self._hosts = hosts
        self._cancellation = cancellation
        self._unique_id = unique_id
        self.index = members.index(hosts.rank)
        self.size = len(members)
        self._nccl = nccl.Communicator()
        self._lock = threading.Lock()  # No thread may be inside a call on it during its abort.
        self._connected: Future[None] = Future()
        self._abort_wanted = threading.Event()
        self._aborted = threading.Event()
        self._first_use: Callable[[], None] | None = None

    def connect(self, first_use: Callable[[], None]) -> None:
        """Block until the communicator's thread has initialised it and called `first_use`."""
        self._first_use = first_use
        threading.Thread(target=self._connect_then_abort, name="communicator", daemon=True).start()
        self._hosts.wait(self._connected.result)

    def call(self, call: Callable[[nccl.Communicator], T]) -> T:
        try:
            with self._lock:
                self._cancellation.check()
                return call(self._nccl)
        except NCCLError as error:
            self._fail(error.status)

    def check(self) -> None:
        """If the link has broken, report that and wait for the abort.

        A kernel whose link has broken may just exit, and then only its communicator knows that the data is garbage.
        """
        if not self._connected.done():
            return
        status = self.call(nccl.Communicator.get_async_error)
        if status != Result.Success:
            self._fail(status)

    def start_abort(self) -> None:
        self._abort_wanted.set()

    def finish_abort(self, timeout_s: float) -> bool:
        """Wait for the abort, and return whether it finished in time.

        A communicator that is still connecting is not waited for. It has no kernel on the GPU, and aborts itself if its
        call ever returns.
        """
        return not self._connected.done() or self._aborted.wait(timeout_s)

    def _connect_then_abort(self) -> None:
        """Connect the communicator, sleep until its abort is wanted, and abort it. This runs on its own thread."""
        try:
            torch.cuda.set_device(self._device)
            self.call(
                lambda communicator: communicator.initialize(self.size, self.index, self._unique_id, self._config)
            )
            assert self._first_use
            self._first_use()
            self._connected.set_result(None)
        except BaseException as error:
            self._connected.set_exception(error)
        self._first_use = None  # It holds the buffer of the warm-up.
        self._abort_wanted.wait()
        with self._lock:
            self._nccl.abort()
        self._aborted.set()

    def _fail(self, status: int) -> NoReturn:
        if status in (Result.UnhandledCudaError, Result.SystemError):
            reason = get_last_error(Comm())  # NCCL keeps one for the whole process, and needs no communicator.
            if shortage_in(reason):
                raise MemoryError(f"NCCL: {reason}")
        if status == Result.UnhandledCudaError:
            torch.cuda.current_stream().record_event()  # Raises if a kernel has failed, which is no fault of the link.
        self._hosts.blame_link(f"NCCL: {nccl.get_error_string(status)}")


class Communicators:
    """All the NCCL communicators of one attempt. Cancelling the attempt aborts them together."""

    def __init__(self, device: torch.device, hosts: HostGroup, cancellation: Cancellation) -> None:
        self._device = device
        self._hosts = hosts
        self._cancellation = cancellation
        self._all: list[Communicator] = []
        self._lock = threading.Lock()
        cancellation.on_cancel(self._abort)

    def add(self, name: str, members: Sequence[int], max_ctas: int | None = None) -> Communicator:
        """Share a new NCCL id through the store, and return its communicator, which the caller has to `connect`."""
        hosts = self._hosts
        key = f"nccl/{name}"
        if hosts.rank == members[0]:
            try:
                new_id = bytes(nccl.get_unique_id())
            except NCCLError as error:
                hosts.blame_link(f"NCCL: {nccl.get_error_string(error.status)}")
            hosts.wait(lambda: hosts.store.set(key, new_id))  # type: ignore[arg-type]
        unique_id = nccl.UniqueId.from_bytes(hosts.wait(lambda: hosts.store.get(key)))
        with self._lock:
            self._cancellation.check()
            communicator = Communicator(self._device, hosts, self._cancellation, unique_id, members, max_ctas)
            self._all.append(communicator)
        return communicator

    def check(self) -> None:
        for communicator in self._all:
            communicator.check()

    def _abort(self) -> None:
        deadline = time.monotonic() + ABORT_DEADLINE_S
        with self._lock:
            for communicator in self._all:
                communicator.start_abort()
        for communicator in self._all:
            if not communicator.finish_abort(deadline - time.monotonic()):
                give_up_gpu(f"NCCL's abort has not returned after {ABORT_DEADLINE_S} s")


def _current_stream(data: torch.Tensor) -> int:
    # nccl4py's default is stream 0, not torch's current stream.
    return int(torch.cuda.current_stream(data.get_device()).cuda_stream)


class NcclWire:
    """A `Wire` with a two-rank communicator to itself, as the ops of one communicator run in order across streams."""

    SENDER = 0
    RECEIVER = 1

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator

    def warm_up(self, data: torch.Tensor) -> None:
        """The first transfer connects all that later ones need, whatever their size."""
        if self.communicator.index == self.SENDER:
            self.send(data)
        else:
            self.receive(data)

    def send(self, data: torch.Tensor) -> None:
        assert data.is_contiguous()
        self.communicator.call(lambda pair: pair.send(data, self.RECEIVER, stream=_current_stream(data)))

    def receive(self, data: torch.Tensor) -> None:
        assert data.is_contiguous()
        self.communicator.call(lambda pair: pair.recv(data, self.SENDER, stream=_current_stream(data)))


class NcclGroup:
    """A `Group` over NCCL. Each call queues its collective on the current stream and returns."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self._call = communicator.call

    def warm_up(self, data: torch.Tensor) -> None:
        """Run each collective at several sizes. NCCL chooses an algorithm by both, and connects it at its first use."""
        size = self.communicator.size
        self.broadcast(data[:1], 0)
        self.reduce(data[:1], 0)
        share = len(data) // size
        while share:
            for collective in (self.all_reduce, self.reduce_scatter, self.all_gather):
                collective(data[: share * size])
            share //= _WARM_UP_RATIO

    def all_reduce(self, tensor: torch.Tensor) -> None:
        data = as_real(tensor)
        self._call(lambda group: group.allreduce(data, data, nccl.SUM, stream=_current_stream(data)))

    def reduce(self, tensor: torch.Tensor, root: int) -> None:
        data = as_real(tensor)
        self._call(lambda group: group.reduce(data, data, nccl.SUM, root=root, stream=_current_stream(data)))

    def reduce_scatter(self, flat: torch.Tensor) -> None:
        data = as_real(flat)
        self._call(lambda group: group.reduce_scatter(data, self._share(data), nccl.SUM, stream=_current_stream(data)))

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        data = as_real(tensor)
        self._call(lambda group: group.broadcast(data, data, root, stream=_current_stream(data)))

    def all_gather(self, flat: torch.Tensor) -> None:
        data = as_real(flat)
        self._call(lambda group: group.allgather(self._share(data), data, stream=_current_stream(data)))

    def _share(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.chunk(self.communicator.size)[self.communicator.index]
