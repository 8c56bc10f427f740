"""The daemons as an operator runs them: generated tokens, TLS, and the client commands."""

import json
import shutil
import stat

import psutil
import trustme

from stageward_cli.client import Client
from tests.support.harness import PLANS, ROOT, wait_until
from tests.support.processes import answers, stageward


def test_an_operators_day_over_tls(daemons, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    del daemons.environment["STAGEWARD_TOKEN"]
    daemons.environment["STAGEWARD_TLS_CA"] = str(tmp_path / "ca.pem")
    monkeypatch.setenv("STAGEWARD_TLS_CA", str(tmp_path / "ca.pem"))
    tls = "--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.pem"
    coordinator = daemons.start("coordinator", "--http", daemons.http, "--grpc", daemons.grpc, *tls, "--json")
    wait_until(lambda: "Leading" in coordinator.log.read_text())
    files = [tmp_path / "state" / name for name in ("token", "agent-token", "viewer-token")]
    tokens = [path.read_text().strip() for path in files]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    daemons.client = Client(daemons.http, tokens[0])
    assert answers(Client(f"http://{daemons.http}", tokens[0]).jobs) is None
    listening = {
        c.laddr.ip.removeprefix("::ffff:")
        for c in psutil.Process(coordinator.pid).net_connections()
        if c.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}

    code = tmp_path / "code"
    (code / "library").mkdir(parents=True)
    shutil.copy(ROOT / "tests/support/models.py", code / "library/models.py")
    shutil.copy(PLANS / "safe-1f1b-receives-on-default.json", code / "plan.json")
    (code / "train.py").write_text("from library.models import Talkative\n")
    workload = {"python": "train.py:Talkative", "args": {"folder": str(tmp_path)}}
    job = {
        "steps": 3,
        "output": str(tmp_path / "out"),
        "workload": workload,
        "pipeline": {"ranks": 2, "plan": "plan.json"},
    }
    (code / "job.json").write_text(json.dumps(job))
    submitted = stageward("submit", "--detach", code / "job.json", env=daemons.environment | {"NCCL_DEBUG": "INFO"})
    id = submitted.stdout.strip()
    shutil.rmtree(code)
    assert "Waiting for nodes: it needs 2 slots, and the cluster has 0." in daemons.cli("status", id).stdout

    refused = stageward(
        "worker", "--coordinator", daemons.grpc, env=daemons.environment | {"STAGEWARD_TOKEN": tokens[2]}
    )
    assert (refused.returncode, "refused the token" in refused.stderr) == (3, True)
    daemons.environment["STAGEWARD_TOKEN"] = tokens[1]
    agent = daemons.agents(a=2)["a"]
    findings = json.loads(daemons.cli("doctor", "--coordinator", daemons.grpc, "--json").stdout)
    assert {f["check"] for f in findings if f["status"] == "ok"} >= {"torch", "stacks", "coordinator"}
    assert daemons.cli("list").returncode == 3
    daemons.environment["STAGEWARD_TOKEN"] = tokens[0]

    printed = daemons.cli("logs", "-f", "--rank", 1, id).stdout
    assert printed.startswith("[rank 1] environment")
    assert "[rank 0]" not in printed
    assert json.loads(daemons.cli("list", "--json").stdout)[0]["state"] == "succeeded"
    environment = json.loads((tmp_path / "environment-1").read_text())
    assert [environment[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NCCL_DEBUG")] == ["1", "1", "2", "INFO"]
    assert "2/2" in daemons.cli("nodes").stdout

    for process in (agent, coordinator):
        process.terminate()
        assert process.wait(30) == 0
    seen = str(environment) + coordinator.log.read_text() + agent.log.read_text()
    assert [token for token in tokens if token in seen] == []
    assert any(json.loads(line).get("job") == id for line in coordinator.log.read_text().splitlines())
    assert daemons.cli("list").returncode == 3


def test_an_agent_refuses_an_address_that_is_not_its_nodes(daemons):
    result = daemons.cli("worker", "--coordinator", daemons.grpc, "--address", "192.0.2.1")  # It is only bound to.
    assert (result.returncode, "--address: ranks cannot listen on 192.0.2.1" in result.stderr) == (2, True)
