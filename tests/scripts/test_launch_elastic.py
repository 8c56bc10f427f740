"""Nodes that come and go under `stageward launch`: spares, and a range for `--nnodes`."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import wait_until
from tests.support.processes import STAGEWARD, free_port

pytestmark = pytest.mark.processes

SCRIPT = Path(__file__).with_name("elastic.py")
PATIENCE_S = 120


class Node:
    """One launcher, with all its output in a file."""

    def __init__(self, words, log, env):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(words, stdout=file, stderr=file, cwd=log.parent, env=os.environ | env)

    @property
    def said(self):
        return self._log.read_text()

    def says(self, text):
        wait_until(lambda: self.process.poll() is not None or text in self.said, PATIENCE_S)
        assert text in self.said

    def exit_code(self):
        return self.process.wait(PATIENCE_S)


@pytest.fixture
def start(tmp_path):
    """Start a node. The first to be started hosts the rendezvous."""
    port = free_port()
    nodes = []

    def start(nnodes, restarts=1, conf="", **env):
        words = [*STAGEWARD, "launch", f"--nnodes={nnodes}", f"--max-restarts={restarts}", "--rdzv-backend=c10d"]
        words += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={int(not nodes)},{conf}", SCRIPT]
        nodes.append(Node(words, tmp_path / f"{len(nodes)}.log", env | {"GLOO_SOCKET_IFNAME": "lo"}))
        return nodes[-1]

    yield start
    for node in nodes:
        node.process.kill()
        node.process.wait()
        print(node.said)


def finish(tmp_path, *nodes):
    (tmp_path / "finish").touch()
    assert [node.exit_code() for node in nodes] == [0] * len(nodes)


def running_pair(start, nnodes=2, **options):
    first = start(nnodes, **options)
    second = start(nnodes, **options)
    first.says("runs 2 2 0 0")
    second.says("runs 2 2 1 0")
    return first, second


def waiting_spare(start, **options):
    spare = start(2, **options)
    spare.says("is a spare")
    return spare


@pytest.mark.full
def test_a_job_grows_for_free_and_goes_on_without_a_lost_node(start, tmp_path):
    first = start("1:2", conf="last_call_timeout=0")
    first.says("runs 1 1 0 0")
    second = start("1:2")
    second.says("runs 2 2 1 0")
    first.says("changes with its size. The script has begun again from step 1.")
    second.process.kill()
    first.says("runs 1 1 0 1")
    finish(tmp_path, first)
    assert "1 of its 2 nodes, with WORLD_SIZE 1" in first.said
    assert "same batches" not in first.said


@pytest.mark.full
def test_a_spare_takes_a_lost_nodes_place_and_that_node_comes_back_as_a_spare(start, tmp_path):
    first, second = running_pair(start)
    spare = waiting_spare(start)
    second.process.kill()
    spare.says("runs 2 2 1 1")
    finish(tmp_path, first, spare, waiting_spare(start))


@pytest.mark.full
def test_a_spare_takes_the_place_of_a_node_on_which_ranks_keep_dying(start, tmp_path):
    first = start(2, restarts=5)
    bad = start(2, IS_BAD="1")
    first.says("Stageward is watching")
    spare = start(2)
    spare.says("runs 2 2 1")
    bad.says("is a spare")
    first.says("Quarantined node 1-")
    finish(tmp_path, first, bad, spare)


@pytest.mark.full
def test_growing_goes_node_by_node_and_waits_for_a_save(start, tmp_path):
    (tmp_path / "save").touch()
    first = start("1:3", restarts=0, conf="last_call_timeout=0")
    first.says("saving")
    second = start("1:3", restarts=0)
    first.says("has joined")
    with pytest.raises(subprocess.TimeoutExpired):
        first.process.wait(8)
    assert "runs" not in second.said
    (tmp_path / "save").unlink()
    second.says("runs 2 2 1 0")
    assert (tmp_path / "saved").exists()
    third = start("1:3", restarts=0)
    third.says("runs 3 3 2 0")
    finish(tmp_path, first, second, third)


@pytest.mark.full
def test_with_too_few_nodes_a_job_waits_for_one_to_rejoin(start, tmp_path):
    first, second = running_pair(start)
    second.process.kill()
    first.says("It waits for more to join")
    again = start(2)
    again.says("runs 2 2 1 1")
    finish(tmp_path, first, again)


@pytest.mark.full
def test_with_too_few_nodes_a_job_fails_at_the_join_time_out(start):
    first, second = running_pair(start, conf="join_timeout=15")
    second.process.kill()
    assert first.exit_code() == 1
    assert "no more have joined within 15 s" in first.said.splitlines()[-1]


@pytest.mark.full
def test_a_signal_ends_only_its_own_node_while_the_job_has_enough_others(start, tmp_path):
    first, second = running_pair(start, restarts=0, SLURM_STEP_ID="0")
    idle = waiting_spare(start)
    idle.process.terminate()
    assert idle.exit_code() == 128 + signal.SIGTERM
    spare = waiting_spare(start)
    assert first.said.count("runs 2") == 1
    second.process.terminate()
    assert second.exit_code() == 0
    spare.says("runs 2 2 1 0")
    first.says("The script has begun again from step 1.")
    spare.process.terminate()
    assert (spare.exit_code(), first.exit_code()) == (128 + signal.SIGTERM, 1)
    assert "told to stop" in spare.said.splitlines()[-1]


@pytest.mark.full
def test_a_drained_node_leaves_a_smaller_job(start, tmp_path):
    first, second = running_pair(start, "1:2")
    second.process.terminate()
    first.says("runs 1 1 0 0")
    finish(tmp_path, first)


@pytest.mark.full
def test_a_signal_to_all_nodes_stops_the_job(start):
    nodes = [*running_pair(start), waiting_spare(start)]
    for node in (nodes[1], nodes[0], nodes[2]):
        node.process.terminate()
    assert [node.exit_code() for node in nodes] == [128 + signal.SIGTERM] * 3


@pytest.mark.full
def test_all_nodes_tell_of_the_loss_of_the_first(start):
    first, second = running_pair(start)
    spare = waiting_spare(start)
    first.process.kill()
    for node in (second, spare):
        assert node.exit_code() == 1
        assert "first node is lost" in node.said.splitlines()[-1]
