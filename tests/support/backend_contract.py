"""What every back end must do. `run_contract` runs it in two processes, as NCCL needs."""

import multiprocessing
import os
import threading
import time
import traceback
from functools import partial

import pytest
import torch

from stageward_proto import control_pb2 as pb
from stageward_worker.rank.comm.cancellation import Aborted, Cancellation
from stageward_worker.rank.comm.channels import AnnouncedChannel
from stageward_worker.rank.comm.devices import choose_device, synchronize
from stageward_worker.rank.comm.host_group import HostGroup, Rendezvous
from stageward_worker.rank.comm.messages import Buffer, Message
from stageward_worker.rank.monitoring.progress import Progress
from tests.support.harness import wait_until
from tests.support.threads import call_with_parts

LARGE = 64 << 20  # NCCL buffers small sends, which hides deadlocks.
CLAUSES = {}
RACES = "a_wait_orders_streams_and_its_absence_does_not", "a_send_reads_when_its_stream_gets_there"
"""These race on purpose. Outside lockstep the CPU back end runs only safe plans, and need not lose such a race."""


def clause(function):
    CLAUSES[function.__name__] = function
    return function


def linger(backend):
    """Holds the current stream for a while."""
    torch.cuda._sleep(400_000_000) if backend.device.type == "cuda" else time.sleep(0.5)


def filled(backend, value, size=4):
    tensor = torch.full((size,), value, dtype=torch.uint8, device=backend.device)
    tensor.copy_(tensor.clone().fill_(value).mul_(1).add_(0))  # A kernel's first launch can wait for the device.
    synchronize(backend.device)
    return tensor


@clause
def a_stream_runs_in_order(backend, rank):
    x = filled(backend, 1)
    backend.launch("side", lambda: (linger(backend), x.add_(1)))
    backend.launch("side", lambda: x.mul_(3))
    backend.drain()
    assert x.tolist() == [6] * 4


@clause
def a_wait_orders_streams_and_its_absence_does_not(backend, rank):
    x, early, late = filled(backend, 1), filled(backend, 0), filled(backend, 0)
    writing = backend.launch("side", lambda: (linger(backend), x.fill_(2)))
    backend.launch("default", lambda: early.copy_(x))
    backend.launch("default", lambda: late.copy_(x), [writing])
    backend.drain()
    assert (early[0], late[0]) == (1, 2)


@clause
def a_wire_pairs_by_order_whatever_the_stream(backend, rank):
    wire = backend.wire("wire", 0, 1)
    tensors = [filled(backend, value if rank == 0 else 0) for value in (7, 8, 9)]
    previous = []
    for stream, tensor in zip(("a", "default", "b") if rank else ("b", "b", "default"), tensors, strict=True):
        previous = [backend.launch(stream, lambda t=tensor: (wire.receive if rank else wire.send)(t), previous)]
    backend.drain()
    assert [tensor[0] for tensor in tensors] == [7, 8, 9]


@clause
def a_send_reads_when_its_stream_gets_there(backend, rank):
    wire, x = backend.wire("wire", 0, 1), filled(backend, 1)
    if rank == 0:
        backend.launch("send", lambda: (linger(backend), wire.send(x)))
        backend.launch("default", lambda: x.fill_(5))
    else:
        backend.launch("recv", lambda: wire.receive(x))
    backend.drain()
    assert x[0] == 5


@clause
def a_receive_posted_ahead_overlaps_compute(backend, rank):
    """Rank 0 answers only what rank 1 computes after it has posted the receive for the answer."""
    there, back = backend.wire("there", 1, 0), backend.wire("back", 0, 1)
    question, answer = filled(backend, 1), filled(backend, 0)
    if rank == 1:
        backend.launch("recv", lambda: back.receive(answer), lazy=True)
        backend.launch("default", lambda: there.send(question.mul_(4)))
    else:
        backend.launch("default", lambda: (there.receive(answer), back.send(answer.add_(1))))
    backend.drain()
    assert answer[0] == 5


@clause
def a_group_sums(backend, rank):
    group, x = backend.group("pair", (0, 1)), filled(backend, rank + 1)
    backend.launch("side", lambda: group.all_reduce(x))
    backend.drain()
    assert x.tolist() == [3] * 4


@clause
def each_collective_works_in_place_beside_the_default_stream(backend, rank):
    group = backend.group("pair", (0, 1))
    calls = [partial(group.reduce, root=1), group.reduce_scatter, partial(group.broadcast, root=1), group.all_gather]
    tensors, copies = ([filled(backend, rank + 1) for _ in calls] for _ in range(2))

    def work():
        for call, tensor, copy in zip(calls, tensors, copies, strict=True):
            tensor.mul_(2)
            backend.join(backend.aside("side", lambda c=call, t=tensor: (linger(backend), c(t)), lambda task: None))
            copy.copy_(tensor)

    backend.launch("default", work)
    backend.drain()
    reduced, scattered, broadcast, gathered = (copy.tolist() for copy in copies)
    assert rank == 0 or reduced == [6] * 4
    assert (scattered[2 * rank :][:2], broadcast, gathered) == ([6, 6], [4] * 4, [2, 2, 4, 4])


@clause
def layouts_travel_from_host_to_host(backend, rank, hosts):
    channel = AnnouncedChannel(backend.wire("wire", 0, 1), hosts, 1 - rank, 0)
    values = [
        torch.arange(size, device=backend.device).to(dtype)
        for size, dtype in ((3, torch.int64), (900, torch.float32), (900, torch.float32), (2, torch.bool))
    ]
    buffers = [Buffer(backend.device, []) for _ in values]
    for value, buffer in zip(values, buffers, strict=True):
        if rank == 0:
            buffer.pack(Message.of((value,), backend.device))
        synchronize(backend.device)
        backend.launch("side", lambda b=buffer: (channel.receive if rank else channel.send)(b))
    backend.drain()
    channel.flush()
    torch.testing.assert_close([buffer.views[0] for buffer in buffers], values)


def _both_send_first(backend, rank, hosts, cancellation, stream):
    wires, x, y = (
        [backend.wire(f"from {r}", r, 1 - r) for r in (0, 1)],
        filled(backend, 1, LARGE),
        filled(backend, 0, LARGE),
    )
    backend.begin()
    send = backend.launch(stream, lambda: wires[rank].send(x))
    receive = backend.launch(stream, lambda: wires[1 - rank].receive(y))
    seen = []

    def abort_once_stuck():
        wait_until(lambda: send.query()[0])
        time.sleep(0.5)  # That nothing happens can only be seen by waiting.
        seen.extend([send.query(), receive.query()])
        hosts.world.barrier().wait()
        cancellation.cancel()

    aborter = threading.Thread(target=abort_once_stuck)
    aborter.start()
    with pytest.raises(Aborted):
        backend.drain()
    aborter.join()
    assert seen == [(True, False), (False, False)]


@clause
def sends_block_and_an_abort_ends_a_deadlock_on_a_side_stream(backend, rank, hosts, cancellation):
    _both_send_first(backend, rank, hosts, cancellation, "side")


@clause
def an_abort_ends_a_deadlock_on_the_default_stream(backend, rank, hosts, cancellation):
    _both_send_first(backend, rank, hosts, cancellation, "default")


@clause
def the_next_attempt_connects_afresh(backend, rank):
    a_wire_pairs_by_order_whatever_the_stream(backend, rank)


def clauses(*, lockstep):
    return [name for name in CLAUSES if lockstep or name not in RACES]


def _rank(rank, device_kind, lockstep, rendezvous, outcomes):
    os.environ.update(NCCL_HOSTID=f"contract-{rank}", NCCL_SOCKET_IFNAME="lo")
    device = choose_device(device_kind, 0)
    for attempt, name in enumerate(clauses(lockstep=lockstep)):
        order = pb.Order(attempt=attempt, kind=pb.Order.PROBE, rendezvous=rendezvous)
        parts = Progress(order), Cancellation()
        try:
            call_with_parts(
                CLAUSES[name], device, HostGroup(rank, 2, "127.0.0.1", order, *parts), *parts, lockstep=lockstep
            )
            outcomes.put((name, ""))
        except BaseException:
            outcomes.put((name, traceback.format_exc()))
    threading.Event().wait()


def run_contract(device_kind, *, lockstep=True):
    """For each clause, the two ranks' tracebacks: empty where it holds."""
    context = multiprocessing.get_context("spawn")
    outcomes, serving = context.Queue(), Rendezvous("127.0.0.1")
    rendezvous = serving.address
    ranks = [context.Process(target=_rank, args=(rank, device_kind, lockstep, rendezvous, outcomes)) for rank in (0, 1)]
    results = {name: [] for name in clauses(lockstep=lockstep)}
    for process in ranks:
        process.start()
    try:
        for _ in range(2 * len(results)):
            name, failure = outcomes.get(timeout=120)
            results[name].append(failure)
    finally:
        for process in ranks:
            process.kill()
    return results
