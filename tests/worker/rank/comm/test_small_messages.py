"""Outside lockstep, the training thread runs small transfers itself, and a send ends before its receive starts."""

import select
import socket
import threading

import pytest
import torch

from stageward.addresses import Address
from stageward_worker.rank.comm.backends import sockets
from stageward_worker.rank.comm.backends.cpu import SMALL_BYTES
from stageward_worker.rank.comm.cancellation import Aborted
from tests.support.harness import wait_until
from tests.support.threads import Threads

LARGE = 32 << 20  # More than the kernel buffers.


def filled(value, size=4):
    return torch.full((size,), value, dtype=torch.uint8)


def run(work):
    with Threads(2, work, lockstep=False) as ranks:
        return ranks.results()


def test_transfers_leave_the_training_thread_only_while_messages_are_large():
    def work(backend):
        rank, wire, used = backend.rank, backend.wire("wire", 0, 1), []

        def transfer():
            used.append(threading.current_thread().name == "stream side")
            (wire.receive if rank else wire.send)(filled(1, sizes.pop(0)))

        sizes = [SMALL_BYTES, SMALL_BYTES + 1, 1, 1]
        while sizes:
            backend.begin()
            backend.launch("default", tuple, [backend.launch("side", transfer, lazy=rank == 1)])
            backend.drain()
        return used

    assert run(work) == [[False, False, True, False]] * 2


def test_a_receive_that_is_put_off_holds_up_no_compute():
    """Rank 0 answers only what rank 1 computes after it has issued the receive for the answer."""

    def work(backend):
        there, back, answer = backend.wire("there", 1, 0), backend.wire("back", 0, 1), filled(0)
        backend.begin()
        if backend.rank == 1:
            backend.launch("recv", lambda: back.receive(answer), lazy=True)
            backend.launch("default", lambda: there.send(filled(4)))
        else:
            backend.launch("default", lambda: (there.receive(answer), back.send(answer.add_(1))))
        backend.drain()
        return answer[0]

    assert run(work) == [5, 5]


@pytest.mark.parametrize("obstacle", ["send", "collective"])
def test_a_receive_that_is_put_off_starts_before_anything_else_is_waited_for(obstacle):
    """Rank 0 gets to the obstacle only when rank 1 has taken its first message."""

    def work(backend):
        first, second, group = backend.wire("first", 0, 1), backend.wire("second", 1, 0), backend.group("pair", (0, 1))
        rank, x, y = backend.rank, filled(1 - backend.rank, LARGE), filled(backend.rank, LARGE)
        backend.begin()
        backend.launch("side", lambda: (first.receive if rank else first.send)(x), lazy=rank == 1)
        if obstacle == "send":
            backend.launch("default", lambda: (second.send if rank else second.receive)(y))
        else:
            backend.launch("default", lambda: backend.aside("default", lambda: group.all_reduce(y), lambda task: None))
        backend.drain()
        return bool(x.all() and y.all())

    assert run(work) == [True, True]


def test_a_receive_on_the_default_stream_is_not_left_behind_a_send_that_blocks():
    """Only the training thread serves that stream, and rank 0 receives only when its own send is over."""

    def work(backend):
        first, second, rank = backend.wire("first", 0, 1), backend.wire("second", 1, 0), backend.rank
        x, y = filled(1 - rank, LARGE), filled(rank, LARGE)
        backend.begin()
        backend.launch("default", lambda: (first.receive if rank else first.send)(x), lazy=rank == 1)
        backend.launch("send" if rank else "default", lambda: (second.send if rank else second.receive)(y))
        backend.drain()
        return bool(x.all() and y.all())

    assert run(work) == [True, True]


def test_a_stream_keeps_its_order_when_its_thread_takes_over_in_the_middle_of_a_send():
    def work(backend):
        wire, rank = backend.wire("wire", 0, 1), backend.rank
        messages = [filled(0 if rank else value, size) for value, size in enumerate((4, LARGE, 4, LARGE, 4), 1)]
        backend.begin()
        for message in messages:
            backend.launch("side", lambda m=message: (wire.receive if rank else wire.send)(m), lazy=rank == 1)
        backend.drain()
        return [(message.min(), message.max()) for message in messages]

    assert run(work)[1] == [(value, value) for value in range(1, 6)]


def test_an_abort_ends_a_receive_on_the_training_thread():
    def work(backend):
        wire = backend.wire("wire", 0, 1)
        if backend.rank == 1:
            backend.begin()
            tasks.append(backend.launch("recv", lambda: wire.receive(filled(0)), lazy=True))
            backend.launch("default", tuple, tasks)
            backend.drain()
        return wire

    tasks = []
    with Threads(2, work, lockstep=False) as ranks:
        wait_until(lambda: tasks and tasks[0].query()[0])
        ranks.cancellations[1].cancel()
        assert isinstance(ranks.futures[1].exception(30), Aborted)


def test_a_stranger_at_the_port_is_not_taken_for_the_peer():
    def work(backend, hosts):
        if backend.rank == 0:
            address = Address.parse(hosts.store.get("wire").split()[0].decode())
            with socket.create_connection(address) as stranger:
                stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wire, x = backend.wire("wire", 0, 1), filled(7 * (1 - backend.rank))
        (wire.receive if backend.rank else wire.send)(x)
        return x[0]

    assert run(work) == [7, 7]


def test_a_peer_that_was_taken_for_a_stranger_comes_again(monkeypatch):
    def late_at_first(*args):
        connections.append(create_connection(*args))
        if len(connections) == 1:
            select.select(connections, [], [])  # Until the other end has given up.
        return connections[-1]

    def work(backend):
        wire, x = backend.wire("wire", 0, 1), filled(7 * (1 - backend.rank))
        (wire.receive if backend.rank else wire.send)(x)
        return x[0]

    connections, create_connection = [], socket.create_connection
    monkeypatch.setattr(sockets, "_GREETING_S", 0.05)
    monkeypatch.setattr(socket, "create_connection", late_at_first)
    assert run(work) == [7, 7]


def test_a_workloads_default_socket_timeout_does_not_reach_a_wire():
    def work(backend):
        return backend.wire("wire", 0, 1)._socket.gettimeout()

    socket.setdefaulttimeout(30)
    try:
        assert run(work) == [None, None]
    finally:
        socket.setdefaulttimeout(None)
