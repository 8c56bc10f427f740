"""The client of NCCL's RAS, against a server of the test's own that answers as NCCL's releases do."""

import json
import os
import re
import socket
import threading
import time
from contextlib import suppress

import pytest

from stageward_worker.agent.script.ras import ask_ras

PID = os.getpid()
REPLIES = b"SERVER PROTOCOL 2\nOK\nOK\n"


class Server:
    """Gives its answers to one caller each. With None for an answer, it stays silent until the caller hangs up."""

    def __init__(self, listener):
        self.listener = listener
        self.environment = {"NCCL_RAS_ADDR": f"localhost:{listener.getsockname()[1]}"}
        self.requests = []

    def ask(self, *answers, time_limit_s=30):
        thread = threading.Thread(target=self._serve, args=(answers,), daemon=True)
        thread.start()
        text = ask_ras(PID, self.environment, time_limit_s)
        thread.join(30)
        return text

    def _serve(self, answers):
        for answer in answers:
            with suppress(OSError), self.listener.accept()[0] as caller:
                self.requests.append(caller.recv(1024))
                if answer is None:
                    caller.recv(1)
                else:
                    caller.sendall(answer)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Server(listener)


def process(rank, pid=PID, host="127.0.0.1"):
    return {"rank": rank, "host": host, "pid": pid + rank, "cuda_dev": rank, "nvml_dev": rank}


def running(rank, all_reduces=42, error=0, **where):
    counts = {"Broadcast": 1, "Reduce": 0, "AllGather": 0, "ReduceScatter": 0, "AllReduce": all_reduces}
    return process(rank, **where) | {"status": {"init_state": 0, "async_error": error}, "collective_counts": counts}


def missing(rank, unresponsive=True, dead=False):
    return process(rank) | {"status": {"unresponsive": unresponsive, "considered_dead": dead}}


def answer(ranks, missing_ranks=()):
    communicator = {"size": len(ranks) + len(missing_ranks), "ranks": ranks, "missing_ranks": missing_ranks}
    return REPLIES + json.dumps({"communicators": [communicator]}, indent=2).encode()


def with_counts(*counts, **where):
    return answer([running(rank, count, **where) for rank, count in enumerate(counts)])


def named(rank):
    return f"rank {rank} (process {PID + rank} on 127.0.0.1)"


@pytest.mark.parametrize(
    ("counts", "fault"),
    [
        ([42, 42, 41, 42], f"{named(2)} launched 41 all-reduces, and the rest 42"),
        ([1, 0, 0], f"{named(0)} launched 1 all-reduce, and the rest 0"),
        ([7, 6], f"{named(1)} launched 6 all-reduces, and the rest 7"),
        ([5, 6, 7], f"{named(0)} launched 5 all-reduces, and the rest 6 to 7"),
        (
            [2] * 5 + [3] * 6,
            f"{named(0)} and {named(1)} and {named(2)} and 2 more launched 2 all-reduces, and the rest 3",
        ),
    ],
    ids=["one behind", "one ahead", "a tie", "all differ", "many"],
)
def test_the_ranks_whose_count_differs_are_named(server, counts, fault):
    text = server.ask(with_counts(*counts))
    assert text == f"NCCL's own report: in a communicator of {len(counts)} ranks, {fault}."
    assert server.requests == [b"CLIENT PROTOCOL 2\nTIMEOUT 1\nSET FORMAT json\nSTATUS\n"]


def test_the_two_gravest_faults_are_told(server):
    first, second = server.ask(answer([running(0, 41), running(1, error=6)], [missing(2, dead=True)])).splitlines()
    assert f"it takes {named(2)} for dead" in first
    assert f"{named(1)} has an asynchronous error: a remote process exited" in second


def test_the_comma_that_nccl_2_28_omits_for_a_missing_rank_is_put_in(server):
    broken = re.sub(rb'"nvml_dev": 1,', b'"nvml_dev": 1', answer([running(0)], [missing(1)]))
    assert f"no answer came from {named(1)}" in server.ask(broken)


def test_a_healthy_job_gets_no_words(server):
    in_progress = 7
    assert server.ask(answer([running(0), running(1, error=in_progress)], [missing(2, unresponsive=False)])) == ""


def test_an_answer_about_another_job_on_the_node_is_not_used(server):
    of_another_job = with_counts(1, 2, pid=PID + 100)
    assert "launched 3 all-reduces" in server.ask(of_another_job, with_counts(3, 4))
    assert server.ask(*[of_another_job] * 4) == ""


def test_a_process_with_the_same_id_on_another_node_is_not_ours(server):
    assert server.ask(*[with_counts(1, 2, host="203.0.113.9")] * 4) == ""


@pytest.mark.parametrize(
    "bad_answer",
    [
        b"",
        b"SERVER PROTOCOL 2\nOK\nERROR: Unknown command SET FORMAT json\nNCCL version 2.27.5 compiled with CUDA 12.9\n",
        with_counts(1, 2)[:-20],
        REPLIES + b'{"communicators": [7]}',
        with_counts(1, 2) + b" " * (9 << 20),
    ],
    ids=["none", "an older NCCL's", "cut short", "of another shape", "too long"],
)
def test_an_answer_that_cannot_be_read_gives_nothing(server, bad_answer):
    assert server.ask(bad_answer) == ""


def test_a_silent_server_is_given_up_on(server):
    began = time.monotonic()
    assert server.ask(None, time_limit_s=1) == ""
    assert time.monotonic() - began < 10


def test_nothing_is_sent_unless_the_rank_itself_listens_there(server):
    assert ask_ras(os.getppid(), server.environment) == ""
    assert ask_ras(PID, {"NCCL_RAS_ADDR": "no port"}) == ""
    server.listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.listener.accept()
