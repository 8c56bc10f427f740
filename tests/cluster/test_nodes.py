"""Real coordinator and agent processes that are killed, paused and replaced."""

import signal

import psutil
import pytest

from tests.cluster.long_jobs import (
    OPTIONS,
    PACED,
    kept_its_work,
    stop_and_compare,
    until_it_advances,
    until_metrics_grow,
)
from tests.support.harness import model, wait_until
from tests.support.processes import all_gone


@pytest.mark.full
def test_pausing_the_coordinator_or_an_agent_restarts_nothing(daemons, remote, jobs):
    coordinator, agents = daemons.coordinator(), daemons.agents(a=1, b=1)
    id = remote.submit(remote.scripted(PACED), steps=10**6, **OPTIONS)
    for paused in ([coordinator], [agents["b"]], agents.values()):
        until_it_advances(remote, id)
        for process in paused:
            process.send_signal(signal.SIGSTOP)
        until_metrics_grow(remote, by=18)  # At least 2.8 s.
        for process in paused:
            process.send_signal(signal.SIGCONT)
    until_it_advances(remote, id)
    assert stop_and_compare(remote, jobs, id).incidents == []


@pytest.mark.full
def test_a_frozen_node_is_replaced_without_its_help_and_cannot_come_back(daemons, remote, jobs):
    daemons.coordinator()
    agent = psutil.Process(daemons.agents(a=2)["a"].pid)
    id = remote.submit(remote.scripted(PACED), steps=10**6, **OPTIONS)
    until_it_advances(remote, id)
    fork_server, *ranks = agent.children(recursive=True)
    for process in (agent, fork_server, *ranks):
        process.suspend()
    remote.until(id, lambda record: record["waiting_for"] == "spare_node")
    daemons.agents(spare=2)
    until_it_advances(remote, id)
    for process in (*ranks, fork_server, agent):
        process.resume()
    wait_until(lambda: all_gone(ranks))
    stopped = stop_and_compare(remote, jobs, id)
    assert [(i["kind"], i["node"], kept_its_work(i)) for i in stopped.incidents] == [("node_lost", "a", True)]


@pytest.mark.full
def test_the_limit_on_recoveries_holds_across_a_replaced_agent_which_leaves_nothing_behind(daemons, remote, tmp_path):
    daemons.coordinator()
    agent = daemons.agents(a=2)["a"]
    id = remote.submit(model("Talkative", folder=str(tmp_path)), steps=10**6, max_recoveries=2)

    def kill_rank_1():
        until_it_advances(remote, id)
        psutil.Process(int((tmp_path / "pids-1").read_text().split()[0])).kill()

    kill_rank_1()
    remote.until(id, lambda record: record["incidents"] and record["state"] == "running")
    family = psutil.Process(agent.pid).children(recursive=True)
    assert len(family) == 5
    agent.kill()
    wait_until(lambda: all_gone(family))
    agent = daemons.agents(a=2)["a"]
    remote.until(id, lambda record: len(record["incidents"]) == 2 and record["state"] == "running")
    kill_rank_1()
    result = remote.finish(id)
    assert [(kind, action) for kind, _, action in result.culprits] == [
        ("rank_died", "restart"),
        ("node_lost", "restart"),
        ("rank_died", "fail"),
    ]
    wait_until(lambda: len(psutil.Process(agent.pid).children(recursive=True)) == 1)


def test_sigterm_to_an_agent_saves_first(daemons, remote):
    daemons.coordinator()
    agent = daemons.agents(a=2)["a"]
    id = remote.submit(remote.scripted(), steps=10**6, checkpoint={"every_steps": 10**6})
    until_it_advances(remote, id)
    agent.terminate()
    assert agent.wait(60) == 0
    result = remote.finish(id)
    assert result.record["state"] == "stopped"
    assert (result.output / f"checkpoints/step-{result.metrics[-1]['step']:08}").exists()
    (alert,) = remote.client.alerts(job=id)
    assert (alert["kind"], alert["severity"], alert["state"]) == ("job_stopped", "critical", "firing")
    assert result.record["reason"].startswith("It has stopped unasked. The agent of node a was told to stop")
    assert f"'resume: true' and 'output: {result.output}'" in alert["summary"]


@pytest.mark.full
@pytest.mark.parametrize("slots", [{"a": 2}, {"a": 1, "b": 1}], ids=["its only node", "one of its nodes"])
def test_after_sigterm_to_an_agent_the_job_goes_on_elsewhere_to_the_same_bits(daemons, remote, jobs, slots):
    daemons.coordinator()
    agent = daemons.agents(**slots)["a"]
    id = remote.submit(remote.scripted(PACED), steps=10**6, checkpoint={"every_steps": 10**6})
    until_it_advances(remote, id)
    daemons.agents(spare=2)
    agent.terminate()
    assert agent.wait(60) == 0
    record = until_it_advances(remote, id)
    assert (record["state"], "a" in record["nodes"], record["incidents"]) == ("running", False, [])
    assert [warning for warning in record["warnings"] if not warning.startswith("Shared GPUs")] == [
        "Node a was told to stop. So all ranks were to save a checkpoint, to restart on the other nodes."
    ]
    stop_and_compare(remote, jobs, id)
    assert "job_stopped" not in [alert["kind"] for alert in remote.client.alerts(job=id)]
