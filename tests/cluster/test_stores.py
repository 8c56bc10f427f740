"""Real coordinators on a Redis that is wiped, restored and failed over, and what they keep of ended jobs."""

import json
from datetime import timedelta

import httpx
import psutil
import pytest
import redis

from stageward_coordinator.records import JobRecord, now
from stageward_coordinator.watchdog.jobs.retention import Retention
from tests.cluster.long_jobs import PACED, stop_and_compare, until_it_advances, until_metrics_grow
from tests.support.harness import model, wait_until
from tests.support.processes import RedisServer, answers, free_port

RECORDS = "{stageward}:records"


@pytest.mark.full
def test_a_leader_refills_a_wiped_store_and_a_job_that_is_lost_with_it_saves_and_stops(daemons, remote, redis_server):
    store, coordinator = redis.Redis.from_url(redis_server.url), daemons.coordinator("--redis", redis_server.url)
    daemons.agents(a=2)
    id = remote.submit(remote.scripted(PACED), steps=10**6, checkpoint={"every_steps": 10**6})
    until_it_advances(remote, id)
    store.flushall()
    wait_until(lambda: store.hexists(RECORDS, f"brief:{id}"))

    coordinator.kill()
    store.flushall()
    daemons.coordinator("--redis", redis_server.url)
    wait_until(remote.client.jobs)
    lost = remote.finish(id)
    assert "store has lost it" in lost.record["reason"]
    assert [alert["kind"] for alert in remote.client.alerts()] == ["job_failed"]
    (checkpoint,) = wait_until(lambda: list(lost.output.glob("checkpoints/*")))
    assert checkpoint.name.endswith(str(lost.metrics[-1]["step"]))
    assert remote.run(model("Mlp")).record["state"] == "succeeded"


@pytest.mark.full
@pytest.mark.parametrize("copied_when", ["queued", "training"])
def test_a_job_goes_on_under_an_older_copy_of_the_store(daemons, remote, jobs, redis_server, copied_when):
    store, coordinator = redis.Redis.from_url(redis_server.url), daemons.coordinator("--redis", redis_server.url)
    stuck = [{"kind": "side_stream_recv", "rank": 1, "step": 60}]
    id = remote.submit(remote.scripted(PACED), steps=10**6, checkpoint={"every_steps": 5}, faults=stuck)
    copy = store.hgetall(RECORDS)
    daemons.agents(a=2)
    until_it_advances(remote, id)
    copy = store.hgetall(RECORDS) if copied_when == "training" else copy
    remote.until(id, lambda record: record["step"] > 70)
    coordinator.kill()
    store.flushall()
    store.hset(RECORDS, mapping=copy)
    daemons.coordinator("--redis", redis_server.url)
    remote.until(id, lambda record: record["step"] > 100 and record["state"] == "running")
    until_metrics_grow(remote, by=3)  # A stop among the steps that run again would lose the rest of them.
    stop_and_compare(remote, jobs, id)


def test_a_store_with_missing_and_damaged_records_opens_and_says_so(daemons, remote, redis_server):
    store, coordinator = redis.Redis.from_url(redis_server.url), daemons.coordinator("--redis", redis_server.url)
    ids = [remote.submit(model("Mlp")) for _ in range(4)]
    coordinator.terminate()
    coordinator.wait()
    store.hdel(RECORDS, f"brief:{ids[0]}", f"job:{ids[1]}")
    store.hset(RECORDS, f"run:{ids[2]}", "{")
    coordinator = daemons.coordinator("--redis", redis_server.url)
    assert [(each["id"], each["state"]) for each in remote.client.jobs()] == [
        (ids[3], "queued"),
        (ids[2], "failed"),
        (ids[0], "failed"),
    ]
    assert all(id in coordinator.log.read_text() for id in ids[:3])

    redis_server.kill()
    wait_until(lambda: "lease has run out" in httpx.get(f"http://{daemons.http}/readyz").text)


@pytest.mark.full
def test_through_sentinel_no_job_is_lost_at_a_failover_to_a_replica_that_lagged(
    daemons, remote, redis_server, tmp_path
):
    (tmp_path / "replica").mkdir()
    replica, port = RedisServer(tmp_path / "replica"), free_port()
    replica.start()
    try:
        follower = redis.Redis.from_url(replica.url)
        follower.replicaof("127.0.0.1", redis_server.port)
        wait_until(lambda: follower.info("replication")["master_link_status"] == "up")
        settings = f"monitor main 127.0.0.1 {redis_server.port} 1", "down-after-milliseconds main 500"
        lines = [f"port {port}", "bind 127.0.0.1", *(f"sentinel {setting}" for setting in settings)]
        (tmp_path / "sentinel.conf").write_text("\n".join(lines) + "\n")
        daemons.spawn(["redis-server", tmp_path / "sentinel.conf", "--sentinel"], daemons.environment, tmp_path)
        daemons.coordinator("--redis", f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/main/0")
        sentinel = redis.Redis(port=port)
        wait_until(lambda: [r for r in sentinel.sentinel_slaves("main") if r["master-link-status"] == "ok"])
        follower.config_set("masterauth", "wrong")
        redis.Redis.from_url(redis_server.url).client_kill_filter(_type="replica")
        id = remote.submit(model("Mlp"))
        assert not follower.hexists(RECORDS, f"job:{id}")
        redis_server.kill()
        wait_until(lambda: follower.hexists(RECORDS, f"brief:{id}"))
        assert wait_until(lambda: answers(lambda: remote.client.stop(id)))
    finally:
        replica.kill()


@pytest.mark.full
def test_neither_a_restart_of_redis_nor_an_older_copy_deposes_the_leader_or_undoes_a_delete(
    daemons, remote, redis_server
):
    store, leader = redis.Redis.from_url(redis_server.url), daemons.coordinator("--redis", redis_server.url)
    http, grpc = (f"127.0.0.1:{free_port()}" for _ in range(2))
    standby = daemons.start("coordinator", "--http", http, "--grpc", grpc, "--redis", redis_server.url)
    wait_until(lambda: "Standing by" in standby.log.read_text())
    id = remote.submit(model("Mlp"))
    records, writes = store.hgetall(RECORDS), store.get("{stageward}:writes")
    remote.client.delete(id, force=True)
    store.pipeline().hset(RECORDS, mapping=records).set("{stageward}:writes", writes).execute()
    wait_until(lambda: not store.hexists(RECORDS, f"job:{id}"))
    for _ in range(3):
        redis_server.kill()
        wait_until(lambda: "lease has run out" in httpx.get(f"http://{daemons.http}/readyz").text)
        redis_server.start()
        wait_until(lambda: httpx.get(f"http://{daemons.http}/readyz").status_code == 200)
    assert [each.log.read_text().count("Leading") for each in (leader, standby)] == [1, 0]


def test_ended_jobs_are_kept_by_when_they_ended_and_one_with_an_open_alert_for_good():
    records = {name: JobRecord(id=name, name=name, steps=1, ranks=1, output="") for name in ("long", *"abcd", "open")}
    for minute, name in enumerate((*"abcd", "long")):
        records[name].state, records[name].ended_at = "failed", now() + timedelta(minutes=minute)
    assert Retention(jobs=3, logs=1).expired(records.values(), alerted={"a", "c"}) == (["b"], ["d"])


@pytest.mark.full
def test_logs_go_before_incidents_and_are_read_from_the_store_on_demand(daemons, remote):
    flags = "--keep-jobs", 2, "--keep-logs", 1
    coordinator = daemons.coordinator(*flags)
    daemons.agents(a=2)
    ids = [remote.run(remote.scripted({"at": "forward", "do": "kill", "rank": 1})).record["id"] for _ in range(3)]
    wait_until(lambda: [job["has_logs"] for job in remote.client.jobs()] == [True, False])
    coordinator.terminate()
    coordinator.wait()
    daemons.coordinator(*flags)
    assert [len(remote.client.metrics(id)) for id in ids[1:]] == [0, 5]
    assert remote.client.request("GET", f"jobs/{ids[1]}/incidents/0/report").json()["incident"]["kind"] == "rank_died"


@pytest.mark.full
def test_a_store_of_200_full_jobs_gets_a_leader_that_stays(daemons, remote, redis_server):
    store, coordinator = redis.Redis.from_url(redis_server.url), daemons.coordinator("--redis", redis_server.url)
    remote.client.stop(id := remote.submit(model("Mlp")))
    remote.finish(id)
    coordinator.terminate()
    coordinator.wait()
    records = {key.decode(): text.decode() for key, text in store.hgetall(RECORDS).items() if id in key.decode()}
    lines = [{"number": number + 1, "rank": 0, "text": "x" * 400} for number in range(5000)]
    records[f"journal:{id}"] = records[f"journal:{id}"].replace('"lines":[]', f'"lines":{json.dumps(lines)}')
    for copy in (f"{number:012}" for number in range(199)):
        store.hset(RECORDS, mapping={key.replace(id, copy): text.replace(id, copy) for key, text in records.items()})
    coordinator = daemons.coordinator("--redis", redis_server.url)
    assert (len(remote.client.jobs()), len(remote.client.logs(copy))) == (200, 5000)
    assert coordinator.log.read_text().count("Leading") == 1
    assert psutil.Process(coordinator.pid).memory_info().rss < 200 << 20
