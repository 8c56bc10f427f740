"""Ranks as threads of the test's process, on a real back end, for what no job would be allowed to do."""

import gc
import inspect
import itertools
import threading
from concurrent.futures import Future
from functools import cache

import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.cancellation import Cancellation
from stageward_worker.rank.comm.devices import open_backend
from stageward_worker.rank.comm.host_group import HostGroup, Rendezvous
from stageward_worker.rank.monitoring.progress import Progress

_attempts = itertools.count(1)
_rendezvous = cache(lambda: Rendezvous("127.0.0.1"))


def call_with_parts(work, device, hosts, progress, cancellation, *, lockstep):
    """Opens a back end, and gives `work` those parts of a rank that it names as its arguments."""
    backend = open_backend(device, hosts, progress, cancellation, lockstep=lockstep)
    backend.begin()
    parts = {"backend": backend, "rank": hosts.rank, "hosts": hosts, "progress": progress, "cancellation": cancellation}
    return work(**{name: parts[name] for name in inspect.signature(work).parameters if name in parts})


class Threads:
    """Calls `work` on each rank, as `call_with_parts` does. Leaving the block aborts them all."""

    def __init__(self, size, work, *, lockstep=True, keys=None):
        self.lockstep = lockstep
        self.keys = keys or [b"shared"] * size
        self.order = order = pb.Order(attempt=next(_attempts), rendezvous=_rendezvous().address)
        self.progress = [Progress(order) for _ in range(size)]
        self.cancellations = [Cancellation() for _ in range(size)]
        self.futures = [Future() for _ in range(size)]
        self.threads = [threading.Thread(target=self._run, args=(rank, work), daemon=True) for rank in range(size)]

    def _run(self, rank, work):
        try:
            parts = self.progress[rank], self.cancellations[rank]
            hosts = HostGroup(rank, len(self.threads), "127.0.0.1", self.order, *parts, self.keys[rank])
            self.futures[rank].set_result(
                call_with_parts(work, torch.device("cpu"), hosts, *parts, lockstep=self.lockstep)
            )
        except BaseException as error:
            self.futures[rank].set_exception(error)

    def results(self):
        return [future.result(60) for future in self.futures]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        for cancellation in self.cancellations:
            cancellation.cancel()
        for thread in self.threads:
            thread.join(30)
            assert not thread.is_alive()
        gc.collect()  # Each group has a thread that polls, and hundreds of them would take a whole core.
