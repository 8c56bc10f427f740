import signal

import httpx
import pytest

from stageward_cli.client import Away, Client
from tests.cluster.long_jobs import PACED, stop_and_compare, until_it_advances, until_metrics_grow
from tests.support.harness import model, wait_until
from tests.support.processes import TOKEN, answers, free_port
from tests.support.webhooks import Webhooks


def test_a_restarted_coordinator_takes_up_its_job_its_history_and_its_alerts(daemons, remote, jobs):
    with Webhooks() as hooks:
        hooks.down = True
        flags = "--alert-webhook", f"{hooks.url}/hook", "--slack-webhook", f"{hooks.url}/slack"
        coordinator = daemons.coordinator(*flags)
        daemons.agents(a=2)
        kills = [{"at": "forward", "do": "kill", "rank": 1, "step": step} for step in (3, 40)]
        id = remote.submit(remote.scripted(PACED, *kills), steps=10**6, name="<!channel> a&b")
        remote.until(id, lambda record: record["step"] > 5)  # It has recovered, though no alert gets through.
        wait_until(lambda: hooks.refused > 2)
        coordinator.kill()
        remote.reached(2)  # Training has gone on, up to a death that nobody is there to see.
        hooks.down = False
        daemons.coordinator(*flags)
        until_it_advances(remote, id, by=40)
        stopped = stop_and_compare(remote, jobs, id)
        assert stopped.culprits == [("rank_died", 1, "restart")] * 2
        assert remote.client.metrics(id) == stopped.metrics
        wait_until(lambda: len(hooks.taken) == 8)
        hooks.shutdown()

    sent = [(body["version"], body["status"], body["alerts"][0]["generatorURL"]) for body in hooks.at("/hook")]
    links = [f"http://{daemons.http}/jobs/{id}/incidents/{index}" for index in (0, 1)]
    assert sent == [("4", state, link) for link in links for state in ("firing", "resolved")]
    assert hooks.at("/hook")[0]["alerts"][0]["labels"]["rank"] == "1"
    assert hooks.at("/slack")[0]["text"].startswith("Firing: &lt;!channel&gt; a&amp;b. Rank died")
    assert links[0] in hooks.at("/slack")[0]["text"]


@pytest.mark.full
def test_a_standby_takes_over_from_a_paused_leader_and_jobs_outlast_redis(daemons, remote, jobs, redis_server):
    leader = daemons.coordinator("--redis", redis_server.url)
    http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
    daemons.start("coordinator", "--http", http, "--grpc", grpc, "--redis", redis_server.url)
    daemons.grpc += f",{grpc}"
    daemons.agents(a=2)
    id = remote.submit(remote.scripted(PACED), steps=10**6, checkpoint={"every_steps": 5})
    until_it_advances(remote, id)
    assert [httpx.get(f"http://{address}/readyz").status_code for address in (daemons.http, http)] == [200, 503]

    leader.send_signal(signal.SIGSTOP)
    remote.client = Client(http, TOKEN)
    until_it_advances(remote, id, by=40)
    leader.send_signal(signal.SIGCONT)
    wait_until(lambda: httpx.get(f"http://{daemons.http}/readyz").status_code == 503)
    remote.client = Client(f"{daemons.http},{http}", TOKEN)

    queued = remote.submit(model("Mlp"))
    redis_server.kill()
    with pytest.raises(Away, match="store is away"):
        remote.submit(model("Mlp"))
    until_metrics_grow(remote, by=40)  # For longer than the lease.
    until_it_advances(remote, id)
    redis_server.start()
    wait_until(lambda: answers(lambda: remote.client.drain("a", undo=True)))
    assert [record["id"] for record in remote.client.jobs()] == [queued, id]
    assert stop_and_compare(remote, jobs, id).incidents == []
    assert remote.finish(queued).record["state"] == "succeeded"
