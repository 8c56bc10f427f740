"""Programs in which the last rank is late. The others check what waits for it: their hosts, or only their streams."""

import itertools
import threading
import time

import torch
import torch.distributed as dist

from tests.simulated_gpu.programs.registry import RANKS, program

LAST = RANKS - 1
LATE_S = 0.3
_numbers = itertools.count()


class Flag:
    """Something that one rank tells the others through the store. All have to make their flags in the same order."""

    def __init__(self):
        self._store = dist.distributed_c10d._get_default_store()
        self._key = f"flag-{next(_numbers)}"

    def set(self):
        self._store.set(self._key, "")

    def wait(self):
        self._store.wait([self._key])

    def is_set(self):
        return self._store.check([self._key])


def assert_the_host_waits(rank, call, late_s=LATE_S):
    """Rank 0's call does not return before the last rank has begun its own."""
    first_comes = Flag()
    last_comes = Flag()
    if rank == 0:
        first_comes.set()
    if rank == LAST:
        first_comes.wait()
        time.sleep(late_s)
        last_comes.set()
    result = call()
    assert rank != 0 or last_comes.is_set()
    return result


def connected_group():
    group = dist.new_group()
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.cuda.synchronize()
    return group


@program
def a_collective_holds_only_its_stream(rank):
    tensor = torch.ones(1, device="cuda").add_(0)
    dist.all_reduce(tensor.clone())
    first_has_looked = Flag()
    if rank == LAST:
        first_has_looked.wait()
    dist.all_reduce(tensor)
    tensor.add_(1)
    if rank == 0:
        time.sleep(LATE_S)
        assert not torch.cuda.current_stream().query()
        first_has_looked.set()
    assert tensor.item() == RANKS + 1


@program
def a_host_that_needs_a_value_spins(rank):
    tensor = torch.ones(1, device="cuda")
    dist.all_reduce(tensor)

    def cpu_seconds_of_reading():
        dist.all_reduce(tensor)
        began_s = time.thread_time()
        tensor.item()
        return time.thread_time() - began_s

    cpu_s = assert_the_host_waits(rank, cpu_seconds_of_reading, late_s=1.5)
    assert rank != 0 or cpu_s > 0.005  # It yields, so on a busy machine it gets little. Asleep it would take none.


@program
def a_full_queue_holds_the_host(rank):
    tensor = torch.ones(1, device="cuda").add_(0)
    dist.all_reduce(tensor)

    def launch_many():
        dist.all_reduce(tensor)
        for _ in range(1100):
            tensor.add_(1)

    assert_the_host_waits(rank, launch_many, late_s=1)


@program
def a_barrier_holds_the_host(rank):
    dist.barrier()
    assert_the_host_waits(rank, dist.barrier)


@program
def a_first_use_holds_the_host(rank):
    tensor = torch.ones(RANKS, device="cuda")
    group = dist.new_group()
    assert_the_host_waits(rank, lambda: dist.all_reduce(tensor, group=group))
    assert_the_host_waits(rank, lambda: dist.all_to_all_single(torch.empty_like(tensor), tensor, group=group))


@program
def destroying_holds_the_host(rank):
    group = connected_group()
    assert_the_host_waits(rank, lambda: dist.destroy_process_group(group))


@program
def an_abort_frees_a_stream(rank):
    group = connected_group()
    tensor = torch.ones(1, device="cuda")
    first_is_free = Flag()
    if rank == 0:
        dist.all_reduce(tensor, group=group)
        threading.Timer(LATE_S, group.abort).start()
        assert tensor.isnan().item()
        first_is_free.set()
    else:
        first_is_free.wait()
        group.abort()
