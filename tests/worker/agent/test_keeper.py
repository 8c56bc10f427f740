"""Copies of snapshots, over real sockets."""

import os
from contextlib import closing

import pytest

from stageward_worker.agent.keeper import Keeper
from stageward_worker.snapshots.slots import memory_file
from stageward_worker.snapshots.transfer import Request, connect_to_agent

KEY = b"the peer key"


@pytest.fixture
def keeper():
    with closing(Keeper()) as keeper:
        keeper.key, keeper.address = KEY, f"127.0.0.1:{keeper.listen('127.0.0.1')}"
        keeper.keep_only({"job": 0}, ())
        yield keeper


def store(keeper, step, attempt=1, kept_step=0, key=KEY, job="job"):
    with open(memory_file(), "r+b", buffering=0) as file, connect_to_agent(keeper.address, key) as agent:
        size = file.write(bytes([step]) * 3_000_000)
        agent.store(Request(job, 0, step, attempt, size, kept_step), file.fileno())


def fetch(keeper, step, key=KEY):
    with open(memory_file(), "r+b") as file, connect_to_agent(keeper.address, key) as agent:
        agent.fetch(Request("job", 0, step, 1), file.fileno())
        return os.pread(file.fileno(), 4_000_000, 0)


def test_the_copy_that_all_ranks_have_whole_is_never_overwritten(keeper):
    for step in (1, 2, 3):
        store(keeper, step, kept_step=1)
    assert sorted(held.id.step for held in keeper.held()) == [1, 3]
    assert fetch(keeper, 1) == b"\1" * 3_000_000
    with pytest.raises(ConnectionError, match="no longer has it"):
        fetch(keeper, 2)


def test_nothing_is_taken_or_handed_out_without_the_key(keeper):
    store(keeper, 1)
    for call in (store, fetch):
        with pytest.raises(ConnectionError):
            call(keeper, 1, key=b"a guess")
    assert len(keeper.held()) == 1


def test_copies_of_an_earlier_attempt_or_an_ended_job_are_refused_and_dropped(keeper):
    store(keeper, 5, attempt=2)
    with pytest.raises(ConnectionError, match="later attempt"):
        store(keeper, 6, attempt=1)
    keeper.keep_only({}, ())
    with pytest.raises(ConnectionError, match="not ready"):
        store(keeper, 6, attempt=2)
    assert keeper.held() == []
