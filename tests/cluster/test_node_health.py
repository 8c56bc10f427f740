"""What a node's own evidence does to jobs: its made-up GPUs and port, the site's check, and faults that follow."""

import json
import os
import threading
from contextlib import closing

import httpx
import pytest

from stageward_cli.drill.testbed import COORDINATOR, Testbed
from stageward_worker.agent.health.traffic import EXCUSED_S
from tests.support.harness import Jobs, assert_same_bits, wait_until
from tests.support.processes import stageward

pytestmark = pytest.mark.processes

CUDA_ERROR = {"at": "forward", "do": "raise", "rank": 1, "step": 3, "text": "CUDA error: unspecified launch failure"}


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    """A node fails its check while this folder has a file of its name. Every run is noted in `runs`."""
    return tmp_path_factory.mktemp("checks")


@pytest.fixture(scope="module")
def testbed(tmp_path_factory, checks):
    command = f"cd {checks}; echo $STAGEWARD_NODE >> runs; ! cat $STAGEWARD_NODE"
    with closing(Testbed(tmp_path_factory.mktemp("testbed"), "abc", None, has_hardware=True)) as testbed:
        testbed.flags = {name: ["--health-check", command] for name in "abc"}
        yield testbed


@pytest.fixture
def remote(testbed, checks, tmp_path, pytestconfig):
    for file in checks.iterdir():
        file.unlink()
    testbed.restore()
    (tmp_path / "remote").mkdir()
    yield Jobs(testbed.client, tmp_path / "remote", pytestconfig.getoption("device"))
    for record in testbed.client.jobs():
        testbed.client.delete(record["id"], force=True)


def node(remote, name):
    (found,) = [node for node in remote.client.nodes() if node["name"] == name]
    return found


def quarantined(remote):
    return {node["name"]: node["quarantine"]["reason"] for node in remote.client.nodes() if node["quarantine"]}


def submit_program(remote, *command, **keys):
    return remote.client.submit({"script": {"command": list(command), "no_python": True}, **keys})["id"]


@pytest.mark.full
def test_an_xid_after_the_ranks_error_is_its_cause_and_moves_the_rank_at_once(testbed, remote, jobs):
    id = remote.submit(remote.scripted(CUDA_ERROR | {"do": "pause"}, CUDA_ERROR))
    testbed.hardware["b"].show_process(0, remote.reached(0)["pid"])
    wait_until(lambda: node(remote, "b")["health"]["gpus"][0]["in_use"])
    (remote.markers / "go-0").touch()
    remote.reached(1)
    testbed.hardware["b"].raise_xid(0, 79)
    result = remote.finish(id)
    (incident,) = result.incidents
    sentence = "GPU 0 on node b fell off the bus (Xid 79)."
    assert (incident["rank"], incident["cause"], incident["evidence"]) == (1, "gpu_fault", [sentence])
    assert sentence in incident["finding"].splitlines()[0]
    assert (result.record["nodes"], quarantined(remote)) == (["a", "c"], {"b": sentence})
    metrics = httpx.get(f"{remote.client.url}/metrics", headers={"Authorization": f"Bearer {testbed.token}"}).text
    assert 'stageward_node_quarantined{node="b"} 1.0' in metrics
    assert 'stageward_link_up{link="InfiniBand port mlx5_0:1",node="b"} 1.0' in metrics
    assert_same_bits(result.weights, jobs.run(jobs.scripted()).weights)
    environment = os.environ | {"STAGEWARD_ADDRESS": remote.client.url, "STAGEWARD_TOKEN": testbed.token}
    assert f"Cause: gpu_fault\nEvidence: {sentence}" in stageward("status", id, env=environment).stdout
    assert "(Xid 79), " in stageward("nodes", env=environment | {"COLUMNS": "400"}).stdout


def test_a_node_that_fails_the_sites_check_gets_no_job_and_costs_it_no_restart(remote, checks):
    (checks / "a").write_text("The fan has stopped.")
    result = remote.finish(submit_program(remote, "true", max_recoveries=0))
    assert (result.record["state"], result.record["nodes"], result.incidents) == ("succeeded", ["b"], [])
    assert "exited with code 1, and printed: The fan has stopped." in quarantined(remote)["a"]
    assert (checks / "runs").read_text().split()[:2] == ["a", "b"]


@pytest.mark.full
def test_the_sites_check_runs_after_a_fault_and_ends_its_own_quarantine(remote, checks):
    program = f"[ -e {checks}/once ] || {{ touch {checks}/once; echo Smoke. > {checks}/a; exit 1; }}"
    result = remote.finish(submit_program(remote, "sh", "-c", program))
    assert (result.record["state"], result.record["nodes"]) == ("succeeded", ["b"])
    assert "Node a has failed its health check" in result.incidents[0]["finding"]
    assert "Smoke." in wait_until(lambda: node(remote, "a")["quarantine"]["failed_check"])
    (checks / "a").unlink()
    wait_until(lambda: not quarantined(remote))


def test_a_program_that_fails_everywhere_gets_no_node_quarantined(remote):
    ids = [submit_program(remote, "false", max_recoveries=4)]
    incidents = remote.finish(ids[0]).incidents
    assert [(each["node"], each["cause"]) for each in incidents[:4]] == [("a", None)] * 3 + [("b", "code")]
    assert incidents[-1]["cause"] == "code"
    for restarts in (0, 0, 0, 2):
        ids.append(submit_program(remote, "false", max_recoveries=restarts))
        remote.finish(ids[-1])
    assert [alert for alert in remote.client.alerts() if alert["kind"] == "node_quarantined"] == []
    assert [node["strikes"] for node in remote.client.nodes()] == [[]] * 3


@pytest.mark.full
def test_a_node_gets_its_good_name_back_when_the_fault_follows_the_rank(remote):
    result = remote.run(remote.scripted({"at": "forward", "do": "kill", "rank": 1, "step": 3, "times": 4}))
    assert [(each["node"], each["cause"]) for each in result.incidents] == [("b", None)] * 3 + [("c", "code")]
    assert "Quarantined node b" in result.incidents[2]["outcome"]
    assert (result.record["state"], quarantined(remote)) == ("succeeded", {})


@pytest.mark.full
def test_a_running_jobs_strikes_outlast_the_coordinator(testbed, remote):
    dying = {"at": "forward", "do": "kill", "rank": 1}
    events = (dying | {"step": 3, "times": 2}, dying | {"step": 5, "do": "pause"}, dying | {"step": 6})
    id = remote.submit(remote.scripted(*events), steps=8)
    remote.reached(1)
    testbed.terminate(COORDINATOR)
    testbed.restore()
    (remote.markers / "go-1").touch()
    assert remote.finish(id).record["nodes"] == ["a", "c"]
    assert list(quarantined(remote)) == ["b"]


@pytest.mark.full
def test_a_ports_bytes_excuse_a_transfer_but_not_for_ever(testbed, remote):
    has_ended = threading.Event()

    def send():
        words = 0
        while not has_ended.wait(0.1):
            words += 1 << 20
            testbed.hardware["b"].set_counter("port_rcv_data", words)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        result = remote.run(remote.scripted(), faults=[{"kind": "side_stream_recv", "rank": 1, "step": 3}])
    finally:
        has_ended.set()
        sender.join()
    assert (result.record["state"], result.culprits) == ("succeeded", [("stuck_transfer", 1, "reroute")])
    assert result.incidents[0]["stalled_s"] > EXCUSED_S - 1


@pytest.mark.full
def test_a_launch_on_a_node_that_fails_its_check_ends_with_what_that_printed():
    check = "echo Too hot.; sleep 600"
    ended = stageward("launch", "--json", "--health-check", check, "--health-check-timeout", "1", "--no-python", "true")
    record = json.loads(ended.stdout)
    assert (record["state"], record["started_at"]) == ("failed", None)
    assert "did not end within 1 s, and printed: Too hot." in record["reason"]
