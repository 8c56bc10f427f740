"""Agents in network namespaces of their own, joined by a bridge in another."""

import json
import os
import subprocess
import uuid

import psutil
import pytest

from tests.cluster.long_jobs import OPTIONS, PACED
from tests.support.harness import assert_same_bits, wait_until
from tests.support.processes import STAGEWARD, all_gone

NODES = ["a", "b", "c", "spare"]
HUB = "10.213.0.1"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def network():
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    prefix = f"stageward-{uuid.uuid4().hex[:6]}"
    try:
        for name in ("hub", *NODES):
            ip(f"netns add {prefix}-{name}")
            ip(f"-n {prefix}-{name} link set lo up")
        ip(f"-n {prefix}-hub link add bridge0 up type bridge")
        ip(f"-n {prefix}-hub address add {HUB}/24 dev bridge0")
        for number, name in enumerate(NODES, start=2):
            ip(f"-n {prefix}-hub link add name to-{name} type veth peer name eth0 netns {prefix}-{name}")
            ip(f"-n {prefix}-hub link set to-{name} master bridge0 up")
            ip(f"-n {prefix}-{name} address add 10.213.0.{number}/24 dev eth0")
            ip(f"-n {prefix}-{name} link set eth0 up")
        yield prefix
    finally:
        for name in ("hub", *NODES):
            subprocess.run(["ip", "netns", "delete", f"{prefix}-{name}"])


@pytest.mark.full
def test_a_job_on_three_nodes_outlasts_one_cut_off_and_one_killed(network, daemons, remote, jobs, tmp_path):
    def inside(name):
        return ["ip", "netns", "exec", f"{network}-{name}"]

    def cli(*words):
        result = subprocess.run(
            [*inside("hub"), *STAGEWARD, *words, "--json"], env=daemons.environment, capture_output=True
        )
        return json.loads(result.stdout or "[]")

    def ready():
        return {node["name"] for node in cli("nodes") if node["state"] == "ready"}

    def advanced(incidents):
        before = wait_until(
            lambda: len((r := cli("status"))["incidents"]) == incidents and r["state"] == "running" and r
        )
        return wait_until(lambda: (record := cli("status"))["step"] > before["step"] + 5 and record)

    daemons.start("coordinator", "--http", daemons.http, "--grpc", f"{HUB}:7411", prefix=inside("hub"))
    agents = {
        n: daemons.start("worker", "--coordinator", f"{HUB}:7411", "--name", n, "--slots", 1, prefix=inside(n))
        for n in NODES
    }
    wait_until(lambda: ready() == set(NODES))
    (tmp_path / "job.json").write_text(json.dumps(remote.document(remote.scripted(PACED), 3, steps=10**6, **OPTIONS)))
    id = cli("submit", "--detach", tmp_path / "job.json")["id"]
    assert advanced(incidents=0)["nodes"] == ["a", "b", "c"]
    listening = subprocess.check_output([*inside("a"), "ss", "-Hltn"], text=True).splitlines()
    assert {line.split()[3].rpartition(":")[0] for line in listening} == {"10.213.0.2"}

    stranded = psutil.Process(agents["b"].pid).children(recursive=True)[1:]
    ip(f"-n {network}-hub link set to-b down")
    assert advanced(incidents=1)["nodes"] == ["a", "c", "spare"]
    ip(f"-n {network}-hub link set to-b up")
    wait_until(lambda: all_gone(stranded) and "b" in ready())
    agents["a"].kill()
    assert advanced(incidents=2)["nodes"] == ["b", "c", "spare"]

    record = cli("stop", id)
    assert [(incident["kind"], incident["node"]) for incident in record["incidents"]] == [
        ("node_lost", "b"),
        ("node_lost", "a"),
    ]
    resumed = jobs.resume(record["output"], record["step"], jobs.scripted(), steps=record["step"])
    assert_same_bits(resumed.weights, jobs.run(jobs.scripted(), steps=record["step"]).weights)
