"""The dashboard while nodes and coordinators come and go."""

import re
import sysconfig
from datetime import datetime

import pytest
import trustme
from playwright.sync_api import expect

from stageward_cli.client import Client
from stageward_cli.drill.hardware import MadeUpHardware
from tests.support.browser import assert_sound, fact, section
from tests.support.harness import PLANS, model, wait_until
from tests.support.processes import TOKEN, free_port


@pytest.mark.full
def test_from_no_node_to_a_lost_one_and_a_coordinator_that_restarts(page, daemons, remote):
    coordinator = daemons.coordinator()
    page.goto(f"http://{daemons.http}/#token={TOKEN}")
    expect(page.get_by_role("heading", level=1)).to_have_text("Nothing needs you")
    long = remote.submit(model("Mlp"), 3, name="Long")
    for _ in range(60):
        remote.client.stop(remote.submit(model("Mlp"), name="short"))
    expect(section(page, "Open jobs").get_by_role("row")).to_have_count(2)
    expect(section(page, "Open jobs")).to_contain_text(long)

    environment = {name: value for name, value in daemons.environment.items() if not name.startswith("STAGEWARD_")}
    environment["PATH"] = f"{sysconfig.get_path('scripts')}:{environment['PATH']}"
    command = f"exec env {page.locator('.command').text_content()} --slots 1"
    agent = daemons.spawn(["sh", "-c", command], environment, daemons.folder)
    expect(section(page, "Nodes")).to_contain_text("1 of 1 ready")
    agent.kill()
    expect(section(page, "Needs you")).to_contain_text(re.compile(r"Node \S+ is lost"))
    (lost,) = remote.client.nodes()
    remote.client.drain(lost["name"], undo=True)  # This waits for the store.
    assert_sound(page, "needs-you")

    coordinator.kill()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Unreachable since .*\d.* stale"))
    expect(page.locator("main.stale")).to_contain_text(long)
    page.get_by_role("button", name="Forget").click()
    expect(page.get_by_text("The coordinator did not answer.")).to_be_visible()
    assert_sound(page, "unreachable")
    daemons.coordinator()
    expect(page.locator("main.stale")).to_have_count(0)
    expect(page.get_by_text("The coordinator did not answer.")).to_have_count(0)
    (node,) = remote.client.nodes()
    age_s = datetime.now().astimezone() - datetime.fromisoformat(lost["heard_at"])
    assert (node["heard_at"], node["heartbeat_age_s"]) == (lost["heard_at"], pytest.approx(age_s.seconds, abs=2))
    expect(section(page, "Nodes")).not_to_contain_text("just now")
    page.get_by_role("button", name="Forget").click()
    expect(page.locator("[data-node]")).to_have_count(0)

    page.get_by_role("link", name="Search all jobs").click()
    for first in (35, 10):
        page.get_by_role("button", name="Older").click()
        expect(page.get_by_role("row").nth(1)).to_contain_text(remote.ids[first])
        expect(page.get_by_role("heading", level=1)).to_be_in_viewport()
    page.get_by_role("button", name="Newer").click()
    expect(page.get_by_role("row").nth(1)).to_contain_text(remote.ids[35])
    page.go_back()
    expect(page.get_by_role("row").nth(1)).to_contain_text(remote.ids[10])
    assert_sound(page, "jobs")
    page.get_by_label("Search").fill("queued lON")
    expect(page.get_by_role("row")).to_contain_text(["Job", long])


@pytest.mark.full
def test_across_nodes_a_deadlock_a_quarantine_a_shrunk_job_and_one_that_waits_for_a_spare(page, daemons, remote):
    daemons.coordinator()
    agents = daemons.agents(a=1, b=1)
    plan = {"plan": str(PLANS / "needs_concurrency-1f1b-both-send-first.json"), "allow_unsafe": True}
    id = remote.run(model("Mlp"), pipeline=plan, faults=[{"kind": "one_queue"}]).record["id"]
    page.goto(f"http://{daemons.http}/incidents?node=b#token={TOKEN}")
    page.get_by_role("link", name="Deadlock").click()
    expect(fact(page, "Node")).to_have_text(re.compile("a, b"))
    expect(page.locator(".waits")).to_contain_text("Rank 1 on b")

    dying = {"at": "forward", "do": "kill", "rank": 1, "step": 2}
    for _ in range(3):
        remote.run(remote.scripted(dying), max_recoveries=0)
    page.get_by_role("link", name="Overview").click()
    page.locator("[data-node=b]").get_by_role("button", name="Clear the quarantine").click()
    expect(section(page, "Nodes")).to_contain_text("2 of 2 ready")

    id = remote.submit(remote.scripted(), steps=10**6, pipeline={"min_ranks": 1}, checkpoint={"every_steps": 20})
    remote.until(id, lambda record: record["checkpoints"])
    agents["b"].kill()
    expect(section(page, "Open jobs")).to_contain_text("1, shrunk")
    agents["a"].kill()
    expect(section(page, "Needs you").locator(".notice").first).to_contain_text("Waiting for spare")
    assert_sound(page, "spare")
    page.goto(f"http://{daemons.http}/jobs/{id}")
    expect(page.get_by_text("It has shrunk to 1 of its 2 pipeline ranks.")).to_be_visible()
    remote.client.delete(id, force=True)


@pytest.mark.full
def test_a_nodes_health_and_a_drained_node_that_is_switched_off(page, daemons, tmp_path):
    hardware = MadeUpHardware(tmp_path / "hardware")
    daemons.environment |= hardware.environment()
    daemons.coordinator()
    agent = daemons.agents(a=1)["a"]
    page.goto(f"http://{daemons.http}/#token={TOKEN}")
    nodes = section(page, "Nodes")
    nodes.get_by_text("1 link").click()
    expect(nodes.get_by_text(re.compile("mlx5_0.*: up"))).to_be_visible()
    hardware.set_port(is_up=False)
    expect(nodes.locator(".warn")).to_contain_text(re.compile("mlx5_0.* down"))
    assert_sound(page, "health")

    daemons.client.drain("a")
    agent.terminate()
    expect(nodes.locator(".badge")).to_contain_text("Drained")
    expect(page.get_by_role("heading", level=1)).to_have_text("Nothing needs you")
    nodes.get_by_role("button", name="Forget").click()
    expect(nodes).to_contain_text("No nodes yet")


def test_under_tls_a_page_on_the_standby_comes_alive_at_a_failover(page, daemons, redis_server, tmp_path, monkeypatch):
    authority, server = trustme.CA(), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
    monkeypatch.setenv("STAGEWARD_TLS_CA", str(tmp_path / "ca.pem"))
    flags = "--redis", redis_server.url, "--tls-cert", server, "--tls-key", server
    daemons.client = Client(daemons.http, TOKEN)
    leader = daemons.coordinator(*flags)
    http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
    standby = daemons.start("coordinator", "--http", http, "--grpc", grpc, *flags)
    daemons.client.submit({"name": "waiting", "steps": 1, "workload": model("Mlp"), "pipeline": {"ranks": 1}})
    wait_until(lambda: "Standing by" in standby.log.read_text())
    page.goto(f"https://{http}/#token={TOKEN}")
    expect(page.get_by_role("alert")).to_contain_text("is a standby")
    leader.terminate()
    expect(section(page, "Open jobs")).to_contain_text("waiting")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator(".command")).to_contain_text(f"STAGEWARD_TLS_CA=ca.pem stageward worker --coordinator '{grpc}'")
