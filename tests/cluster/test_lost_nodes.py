"""What a job does without one of its nodes: it moves, waits or shrinks, and goes on from the copies on other nodes."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from stageward_cli.drill.network import Network, can_make_network
from stageward_cli.drill.testbed import COORDINATOR, Testbed, wait_for
from stageward_worker.interprocess.entry_points import FORK_SERVER
from tests.cluster.long_jobs import PACED, kept_its_work, stop_and_compare, until_it_advances
from tests.support.harness import Jobs, assert_close, model, wait_until
from tests.support.matrices import sampled
from tests.support.reference import train_in_one_process

pytestmark = pytest.mark.processes

NO_CHECKPOINTS = {"steps": 10**6, "checkpoint": {"every_steps": 10**6}}


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    with closing(Testbed(tmp_path_factory.mktemp("testbed"), ["a", "b", "c"], None)) as testbed:
        yield testbed


@pytest.fixture
def remote(testbed, tmp_path, pytestconfig):
    testbed.restore()
    (tmp_path / "remote").mkdir()
    remote = Jobs(testbed.client, tmp_path / "remote", pytestconfig.getoption("device"))
    yield remote
    for record in testbed.client.jobs():
        testbed.client.delete(record["id"], force=True)


def recovered(remote, id, incidents=1):
    return remote.until(id, lambda record: sum(bool(i["resumed_at"]) for i in record["incidents"]) == incidents)


def firing(remote, id):
    return {alert["kind"] for alert in remote.client.alerts(job=id, state="firing")}


def fork_server_of(testbed, node):
    (server,) = [
        child for child in psutil.Process(testbed.daemons[node].pid).children() if FORK_SERVER in child.cmdline()
    ]
    return server


def kill_rank_on(testbed, node):
    (rank,) = fork_server_of(testbed, node).children()
    rank.kill()


@pytest.mark.full
def test_a_spare_goes_on_from_the_copies_also_after_the_node_that_had_them_is_lost(testbed, remote, jobs):
    id = remote.submit(remote.scripted(PACED), **NO_CHECKPOINTS)
    until_it_advances(remote, id, by=15)
    testbed.kill("b")
    assert recovered(remote, id)["nodes"] == ["a", "c"]
    until_it_advances(remote, id)
    testbed.kill("a")
    wait_until(lambda: "waiting_for_spare" in firing(remote, id))
    testbed.start("b")
    recovered(remote, id, incidents=2)
    assert firing(remote, id) == set()
    until_it_advances(remote, id)
    stopped = stop_and_compare(remote, jobs, id)
    assert [(i["kind"], i["node"], kept_its_work(i)) for i in stopped.incidents] == [
        ("node_lost", "b", True),
        ("node_lost", "a", True),
    ]


SHRINKING = {
    "pipeline": ({"ranks": 3, "pipeline": {"min_ranks": 2}}, 4),
    "replicas": ({"ranks": 1, "data_parallel": {"ranks": 3, "min_ranks": 2, "sharding": "allgather"}}, 3),
}


@pytest.mark.parametrize("what", sampled(SHRINKING, every=2))
def test_without_a_spare_a_job_shrinks_and_later_grows_back(testbed, remote, what):
    (layout, microbatches), gate = SHRINKING[what], remote.folder / "hurry"
    workload = model("Unhurried", until=str(gate))
    options = {"microbatches": microbatches, "clip_grad_norm": 0.5, "eval": {"every_steps": 4}}
    id = remote.submit(workload, **NO_CHECKPOINTS, **layout, **options)
    until_it_advances(remote, id, by=10)
    testbed.kill("b")
    record = recovered(remote, id)
    assert (record["nodes"], record["ranks"], kept_its_work(record["incidents"][0])) == (["a", "c"], 2, True)
    assert "Equal bits end there" in record["incidents"][0]["outcome"]
    testbed.start("b")
    remote.until(id, lambda record: any("all its ranks again" in warning for warning in record["warnings"]))
    gate.touch()
    remote.client.stop(id)
    stopped = remote.finish(id)
    steps = stopped.record["step"]
    assert (stopped.record["nodes"], len(stopped.incidents)) == (["a", "b", "c"], 1)
    assert [line["step"] for line in stopped.metrics] == list(range(1, steps + 1))
    resumed = remote.resume(stopped.output, steps, workload, 1, steps=steps)
    total = microbatches * layout.get("data_parallel", {"ranks": 1})["ranks"]
    assert_close(
        resumed.weights, dict(train_in_one_process(workload, steps=steps, microbatches=total, clip=0.5)[0]), 1e-8
    )


@pytest.mark.full
def test_a_job_that_grows_keeps_its_slots_from_one_that_waits(testbed, remote):
    id = remote.submit(remote.scripted(PACED), 3, pipeline={"min_ranks": 1}, **NO_CHECKPOINTS)
    until_it_advances(remote, id, by=10)
    testbed.kill("b", "c")
    remote.until(id, lambda record: (record["ranks"], record["state"]) == (1, "running"))
    waiting = remote.submit(remote.scripted(PACED), **NO_CHECKPOINTS)
    testbed.start("b")
    remote.until(id, lambda record: any("2 of its 3" in warning for warning in record["warnings"]))
    assert remote.client.job(waiting)["state"] == "queued"


def test_a_rank_is_not_replaced_on_a_drained_node(testbed, remote):
    id = remote.submit(remote.scripted(PACED), **NO_CHECKPOINTS)
    until_it_advances(remote, id, by=10)
    remote.client.drain("b")
    kill_rank_on(testbed, "b")
    record = recovered(remote, id)
    assert (record["nodes"], kept_its_work(record["incidents"][0])) == (["a", "c"], True)


def test_a_quarantined_node_gets_no_job_until_it_is_cleared(remote):
    dying = {"at": "forward", "do": "kill", "rank": 0, "step": 3, "times": 3}
    first = remote.run(remote.scripted(dying))
    assert (first.record["state"], first.record["nodes"]) == ("succeeded", ["b", "c"])
    assert firing(remote, first.record["id"]) == {"node_quarantined"}
    id = remote.submit(remote.scripted(), 3)
    assert remote.until(id, lambda record: record["waiting_for"])["state"] == "queued"
    assert [node["state"] for node in remote.client.nodes() if node["name"] == "a"] == ["quarantined"]
    remote.client.clear_quarantine("a")
    assert remote.finish(id).record["state"] == "succeeded"
    assert firing(remote, first.record["id"]) == set()


def test_jobs_that_fail_one_after_another_on_a_node_have_it_quarantined(remote):
    dying = {"at": "forward", "do": "kill", "rank": 0, "step": 2}
    records = [remote.run(remote.scripted(dying), max_recoveries=0).record for _ in range(3)]
    assert [(record["state"], record["nodes"][0]) for record in records] == [("failed", "a")] * 3
    assert remote.run(remote.scripted()).record["nodes"] == ["b", "c"]


@pytest.mark.full
@pytest.mark.skipif(not can_make_network(), reason="making network namespaces needs root")
def test_a_snapshot_that_cannot_be_fetched_from_one_node_comes_from_another(tmp_path, pytestconfig):
    with closing(Network("abc")) as network, closing(Testbed(tmp_path, "abc", network)) as testbed:
        testbed.start(COORDINATOR, "a")  # The node that has attached first is asked first.
        wait_for(testbed.client.nodes)
        testbed.restore()
        remote = Jobs(testbed.client, tmp_path, pytestconfig.getoption("device"))
        id = remote.submit(remote.scripted(PACED), **NO_CHECKPOINTS)
        until_it_advances(remote, id, by=15)
        remote.client.drain("a")
        network.cut("a", "c")
        kill_rank_on(testbed, "a")
        record = recovered(remote, id)
    assert [(i["kind"], i["node"], kept_its_work(i)) for i in record["incidents"]] == [("rank_died", "a", True)]
    assert any("another copy" in warning for warning in record["warnings"])


@pytest.mark.full
def test_a_job_that_waits_for_a_spare_can_be_stopped_or_deleted(testbed, remote):
    id = remote.submit(remote.scripted(PACED), 3, **NO_CHECKPOINTS)
    until_it_advances(remote, id)
    testbed.kill("c")
    remote.until(id, lambda record: record["waiting_for"] == "spare_node")
    remote.client.delete(id)
    wait_until(lambda: not any(fork_server_of(testbed, node).children() for node in "ab"))
    id = remote.submit(remote.scripted(PACED), **NO_CHECKPOINTS)
    until_it_advances(remote, id)
    testbed.kill("b")
    remote.until(id, lambda record: record["waiting_for"] == "spare_node")
    remote.client.stop(id)
    assert remote.finish(id).record["state"] == "stopped"


@pytest.mark.full
def test_a_frozen_fork_server_is_replaced_and_no_rank_is_blamed_for_it(testbed, remote):
    id = remote.submit(remote.scripted(PACED), **NO_CHECKPOINTS, timeouts={"startup_s": 20})
    until_it_advances(remote, id)
    os.kill(fork_server_of(testbed, "b").pid, signal.SIGSTOP)
    kill_rank_on(testbed, "b")
    record = recovered(remote, id)
    assert [(incident["kind"], incident["rank"]) for incident in record["incidents"]] == [("rank_died", 1)]
    assert any("fork server of node b" in warning for warning in record["warnings"])
