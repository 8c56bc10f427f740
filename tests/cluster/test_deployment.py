"""The files in `deploy/` and the docs' recipes, with the real programs, and networks that are in the way."""

import base64
import os
import re
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress

import httpx
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from stageward_cli.client import Client
from tests.support.browser import launch, section
from tests.support.harness import ROOT, model, wait_until
from tests.support.processes import TOKEN, answers, free_port
from tests.support.webhooks import Webhooks


def start_nginx(daemons, servers):
    folder = daemons.folder
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    settings = f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}"
    (folder / "nginx.conf").write_text(f"{settings} http {{ access_log off; {temporary} {servers} }}")
    daemons.spawn(["nginx", "-c", folder / "nginx.conf"], daemons.environment, folder)


@pytest.mark.full
@pytest.mark.parametrize("passed_as", ["/", ""], ids=["taken off", "left on"])
def test_behind_nginx_under_a_prefix(daemons, remote, passed_as):
    front, dead = (f"127.0.0.1:{free_port()}" for _ in range(2))
    url = f"http://{front}/tools/stageward"
    locations = (
        f"location /tools/stageward/ {{ proxy_pass http://{daemons.http}{passed_as}; }}"
        f"location /dead/ {{ proxy_pass http://{dead}; }}"
    )
    start_nginx(daemons, f"server {{ listen {front}; {locations} }}")
    daemons.coordinator("--public-url", url)
    remote.client = Client(f"http://{front}/dead,{url}", TOKEN)
    wait_until(lambda: answers(remote.client.nodes) is not None)
    ids = [remote.submit(model("Mlp")) for _ in range(2)]
    following = remote.client.request("GET", "jobs?limit=1").links["next"]["url"]
    assert (
        httpx.get(f"http://{front}{following}", headers={"Authorization": f"Bearer {TOKEN}"}).json()[0]["id"] == ids[0]
    )
    assert "/tools/stageward/openapi.json" in httpx.get(f"{url}/docs").text
    with sync_playwright() as playwright:
        page = launch(playwright).new_page()
        page.goto(f"{url}/jobs/{ids[0]}#token={TOKEN}")
        page.get_by_role("link", name="Overview").click()
        expect(section(page, "Open jobs")).to_contain_text(ids[1])


@pytest.mark.full
def test_the_proxy_for_kubernetes_finds_the_leader(daemons, remote, redis_server):
    front, http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(3))
    config = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/proxy.yaml").read_text()))["data"]["default.conf"]
    config = config.replace("stageward-0:7410", daemons.http).replace("stageward-1:7410", http)
    start_nginx(daemons, config.replace("listen 7410", f"listen {front}"))
    leader = daemons.coordinator("--redis", redis_server.url)
    standby = daemons.start("coordinator", "--http", http, "--grpc", grpc, "--redis", redis_server.url)
    wait_until(lambda: "Standing by" in standby.log.read_text())
    remote.client = Client(front, TOKEN)
    ids = [remote.submit(model("Mlp")) for _ in range(4)]
    leader.kill()
    assert [job["id"] for job in wait_until(lambda: answers(remote.client.jobs))] == ids[::-1]


@pytest.mark.processes
def test_the_prometheus_rules():
    subprocess.run(["promtool", "test", "rules", ROOT / "deploy/prometheus-rules.test.yaml"], check=True)


def deployed(name):
    return (ROOT / "deploy" / name).read_text()


def test_the_image_has_what_triton_compiles_with_and_what_nccl_loads_for_rdma():
    as_root, _ = deployed("Dockerfile").split("\nUSER ")
    packages = re.search(r"^ *&& apt-get install (.*)", as_root, re.MULTILINE)[1].split()
    assert {"gcc", "g++", "libc6-dev", "openssl", "libibverbs1", "ibverbs-providers"} <= set(packages)


def test_an_agent_on_kubernetes_gets_rdma_and_shared_memory_and_never_falls_back_on_tcp():
    pod = yaml.safe_load(deployed("kubernetes/agents.yaml"))["spec"]["template"]["spec"]
    (agent,) = pod["containers"]
    (rdma,) = (name for name in agent["resources"]["limits"] if name.startswith("rdma/"))
    assert f"`{rdma}`" in (ROOT / "docs/cluster.md").read_text()
    assert agent["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert {"name": "NCCL_NET", "value": "IB"} in agent["env"]
    (shared,) = (mount["name"] for mount in agent["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    assert [volume["emptyDir"]["medium"] for volume in pod["volumes"] if volume["name"] == shared] == ["Memory"]


def test_an_agent_under_compose_or_systemd_may_lock_any_amount_of_memory():
    assert yaml.safe_load(deployed("compose.yaml"))["services"]["agent"]["ulimits"] == {"memlock": -1}
    assert "LimitMEMLOCK=infinity" in deployed("systemd/stageward-agent.service").splitlines()


@pytest.mark.processes
def test_the_batch_script_raises_a_low_limit_on_locked_memory_before_it_starts_anything():
    preamble, _ = deployed("stageward.sbatch").split("\njob=$1\n")
    program = f"ulimit -S -l 0\n{preamble}\nulimit -S -l\nulimit -H -l"
    soft, hard = subprocess.check_output(["bash", "-c", program], text=True).split()
    assert soft == hard != "0"


def test_certificates_made_as_the_docs_say_pass_strict_checks(daemons, tmp_path, monkeypatch):
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)[1]
    subprocess.run(["sh", "-ec", recipe.replace("10.0.0.1", "127.0.0.1")], cwd=tmp_path, check=True)
    monkeypatch.setenv("STAGEWARD_TLS_CA", str(tmp_path / "ca.pem"))
    daemons.client = Client(daemons.http, TOKEN)
    daemons.coordinator("--tls-cert", "server.pem", "--tls-key", "server.key")
    strict = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    assert httpx.get(f"https://{daemons.http}/readyz", verify=strict).status_code == 200


@pytest.mark.full
@pytest.mark.parametrize("scheme", ["socks5", "gopher"])
def test_a_proxy_that_does_not_work_costs_only_the_notifications(daemons, remote, scheme):
    environment = {name: value for name, value in daemons.environment.items() if not name.lower().endswith("_proxy")}
    daemons.environment = environment | {"ALL_PROXY": f"{scheme}://127.0.0.1:{free_port()}"}
    with Webhooks() as hooks:
        coordinator = daemons.coordinator("--alert-webhook", hooks.url)
        daemons.agents(a=1)
        remote.run(model("Missing"), 1)
        wait_until(lambda: coordinator.log.read_text().count("did not take alert") > 1)
        assert remote.run(model("Mlp"), 1).record["state"] == "succeeded"
        hooks.shutdown()


def slow_relay(listener, target, bytes_per_s):
    """Passes connections on. All that comes from the target shares one slow queue, as on a link."""

    def pump(source, sink, link):
        with suppress(OSError), source, sink:
            while block := source.recv(16 << 10):
                with link or threading.Lock():
                    time.sleep(len(block) / bytes_per_s * bool(link))
                sink.sendall(block)

    link = threading.Lock()
    with suppress(OSError):
        while near := listener.accept()[0]:
            far = socket.create_connection(target)
            for ends in ((near, far, None), (far, near, link)):
                threading.Thread(target=pump, args=ends, daemon=True).start()


@pytest.mark.full
def test_a_large_upload_over_a_slow_link_never_silences_the_node(daemons, remote):
    daemons.coordinator()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        target, daemons.grpc = daemons.grpc.split(":"), f"127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=slow_relay, args=(listener, target, 1e6), daemon=True).start()
        agent = daemons.agents(a=2)["a"]
        files = {"models.py": (ROOT / "tests/support/models.py").read_bytes(), "ballast": os.urandom(13_500_000)}
        upload = {name: base64.b64encode(content).decode() for name, content in files.items()}
        id, states = remote.submit({"python": "models.py:Mlp"}, files=upload, env={"LONG": "x" * 100_000}), set()
        remote.until(id, lambda record: states.add(remote.client.nodes()[0]["state"]) or record["step"])
        assert (states, remote.finish(id).incidents) == ({"ready"}, [])
        assert agent.log.read_text().count("is attached") == 1
