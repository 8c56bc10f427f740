"""Host-to-host communication over gloo, in waits that an abort can end.

gloo has no abort. So the training thread never blocks there itself: it hands the call to another thread, which an abort
abandons. The abort then breaks the group's connections, which releases that thread a little later.
"""

import hmac
import ipaddress
import json
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import psutil
import torch
import torch.distributed as dist

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward_proto import control_pb2 as pb
from stageward_worker.private_torch import gloo_options
from stageward_worker.rank.comm.cancellation import Aborted, Cancellation
from stageward_worker.rank.comm.polling import poll_briefly
from stageward_worker.rank.monitoring.progress import Progress

T = TypeVar("T")

_FOREVER = timedelta(days=20)  # The coordinator decides when a wait is too long.
_STORE_CONNECT_TIMEOUT = timedelta(seconds=30)
_UNUSED_TAG = 2**31 - 1
_SIGNED_TAG = _UNUSED_TAG - 1
_SIGNATURE_BYTES = 32


class Rendezvous:
    """The store through which a job's ranks find each other. It serves on `host` alone, for as long as this lives."""

    def __init__(self, host: str) -> None:
        listener = socket.create_server((host, 0), family=Address(host, 0).family, backlog=4096)
        address = Address(host, listener.getsockname()[1])
        self._store = dist.TCPStore(
            *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.address = str(address)


def interface_of(host: str) -> str:
    """Return the network interface that has this address or name, as `=NAME`, which NCCL takes for an exact match."""
    wanted = {_without_scope(socket_address[0]) for *_, socket_address in socket.getaddrinfo(host, None)}
    if any(ipaddress.ip_address(address).is_loopback for address in wanted):
        wanted |= {"127.0.0.1", "::1"}
    interfaces = psutil.net_if_addrs()
    for name, addresses in interfaces.items():
        if any(_without_scope(entry.address) in wanted for entry in addresses):
            return f"={name}"
    raise BadInput(
        f"No network interface of this node has its address {host}, so NCCL cannot be told which to use. It has "
        f"{', '.join(sorted(interfaces))}. Start the agent with the --address of one, or set NCCL_SOCKET_IFNAME."
    )


def _without_scope(address: object) -> str:
    """Return the address without the interface that a link-local IPv6 address names after a percent sign."""
    return str(address).partition("%")[0]


class HostGroup:
    """The processes of one attempt, as a gloo group apart from any device, and the key-value store that they share."""

    def __init__(
        self,
        rank: int,
        size: int,
        host: str,
        order: pb.Order,
        progress: Progress,
        cancellation: Cancellation,
        key: bytes = b"",
    ) -> None:
        """Return once all `size` ranks have come to the order's rendezvous.

        `host` is this rank's own address. All have the same `key`, which only `exchange_signed` needs.
        """
        self.rank = rank
        self.size = size
        self.host = host
        self._key = key
        self._progress = progress
        self._cancellation = cancellation
        self._training_thread = threading.get_ident()
        self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Any] = SimpleQueue()
        self._groups: list[Any] = []
        cancellation.on_cancel(self._abort)
        threading.Thread(target=self._make_calls, name="host waits", daemon=True).start()

        with progress.waiting_for_peers("all", "connecting the ranks"):
            store = self.wait(lambda: self._connect_to_store(Address.parse(order.rendezvous)))
            self.store = dist.PrefixStore(f"{order.attempt}/{order.kind}", store)
            self.world = self.new_group("all", range(size))

    def new_group(self, name: str, members: Sequence[int]) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo_options(self.host, _FOREVER)
        store = dist.PrefixStore(name, self.store)
        group = self.wait(lambda: gloo(store, members.index(self.rank), len(members), options))
        self._groups.append(group)
        return group

    def wait(self, call: Callable[[], T], is_over: Callable[[], bool] | None = None) -> T:
        """Make a call that blocks until a peer acts, and return its result.

        The training thread hands the call to another thread, and gets `Aborted` if the order is cancelled meanwhile.
        Any other thread makes the call itself. So does this one if `is_over` soon says that it will not block.
        """
        if threading.get_ident() != self._training_thread:
            return self.guarded(call)
        if is_over and poll_briefly(is_over):
            return self.guarded(call)
        self._cancellation.check()
        self._calls.put(call)
        outcome = self._outcomes.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def gather(self, purpose: str, values: torch.Tensor) -> torch.Tensor:
        """Return every rank's `values`, stacked in the order of ranks. `purpose` names the wait in reports."""
        rows = values.new_empty((self.size, *values.shape))
        with self._progress.waiting_for_peers("all", purpose, size=rows.nbytes):
            self._cancellation.check()
            work = self.guarded(lambda: self.world.allgather([list(rows)], [values]))
            self.wait(work.wait, work.is_completed)
        return rows

    def gather_json(self, purpose: str, value: object) -> list[Any]:
        """Return every rank's `value`, which has to be fit for JSON, in the order of ranks."""
        text = json.dumps(value).encode()
        lengths = self.gather(purpose, torch.tensor([len(text)]))
        padded = text.ljust(int(lengths.max()))
        rows = self.gather(purpose, from_bytes(padded))
        return [json.loads(to_bytes(row)) for row in rows]

    def exchange_signed(self, purpose: str, sent: Mapping[int, bytes], sizes: Mapping[int, int]) -> dict[int, bytes]:
        """Send bytes to some ranks, and return as many as `sizes` says from each of some others. All ranks call it.

        Only what a holder of the key has signed is returned, so it may be unpickled.
        """
        outgoing = {peer: from_bytes(self._signature(data) + data) for peer, data in sent.items()}
        incoming = {peer: torch.empty(_SIGNATURE_BYTES + size, dtype=torch.uint8) for peer, size in sizes.items()}
        transfers = [partial(self.world.recv, [frame], peer, _SIGNED_TAG) for peer, frame in incoming.items()]
        transfers += [partial(self.world.send, [frame], peer, _SIGNED_TAG) for peer, frame in outgoing.items()]
        with self._progress.waiting_for_peers("all", purpose, size=sum([*map(len, sent.values()), *sizes.values()])):
            for work in list(map(self.guarded, transfers)):
                self.wait(work.wait)
        return {peer: self._verified(frame, peer) for peer, frame in incoming.items()}

    def guarded(self, call: Callable[[], T]) -> T:
        """Make a call on this thread. If it fails as a broken link would, report that and wait for the abort."""
        try:
            return call()
        except (RuntimeError, OSError) as error:
            self.blame_link(str(error).partition("\n")[0])

    def blame_link(self, error: str) -> NoReturn:
        """Report a broken link, and wait for the abort.

        A link's error often names a healthy peer, so finding the cause is left to the coordinator.
        """
        self._progress.link_error = error
        self.wait_for_abort()

    def wait_for_abort(self) -> NoReturn:
        """Block until the coordinator has decided what to do, and then raise `Aborted`."""
        self._cancellation.wait()
        raise Aborted

    def _signature(self, data: bytes) -> bytes:
        assert self._key
        return hmac.digest(self._key, data, "sha256")

    def _verified(self, frame: torch.Tensor, peer: int) -> bytes:
        data = to_bytes(frame[_SIGNATURE_BYTES:])
        if not hmac.compare_digest(to_bytes(frame[:_SIGNATURE_BYTES]), self._signature(data)):
            self.blame_link(f"A message from rank {peer} has the wrong signature.")
        return data

    def _make_calls(self) -> None:
        """Make the blocking calls that the training thread hands over, until the abort."""
        while call := self._calls.get():
            try:
                self._outcomes.put(self.guarded(call))
            except BaseException as error:
                self._outcomes.put(error)
            del call  # It may hold a gradient, and the next call may be a step away.

    def _abort(self) -> None:
        self._outcomes.put(Aborted())
        self._calls.put(None)
        threading.Thread(target=self._break_groups, name="ending groups", daemon=True).start()

    def _break_groups(self) -> None:
        """Let a receive time out in each group. gloo then closes all its connections, and fails every call in them."""
        while self._groups:
            group = self._groups.pop()
            for peer in range(group.size()):
                if peer == group.rank():
                    continue
                with suppress(RuntimeError):  # It fails at once if that peer has gone already.
                    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _connect_to_store(self, address: Address) -> dist.TCPStore:
        """Connect in rounds, so that the thread ends some time after an abort even if rank 0 never answers."""
        while True:
            with suppress(dist.DistError):
                store = dist.TCPStore(*address, timeout=_STORE_CONNECT_TIMEOUT)
                store.set_timeout(_FOREVER)
                return store
            self._cancellation.check()


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()
