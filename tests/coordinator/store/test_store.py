"""One suite for both stores."""

import pytest
import redis

from stageward.errors import BadInput
from stageward_coordinator.records import JobRecord
from stageward_coordinator.store import Deposed, StoreAway
from stageward_coordinator.store.redis import RedisStore
from stageward_coordinator.store.sqlite import SqliteStore
from stageward_coordinator.store.write_behind import WriteBehind, read_all


@pytest.fixture(params=["sqlite", "redis"])
def connect(request, tmp_path):
    if request.param == "sqlite":
        return lambda: SqliteStore(tmp_path / "store.sqlite")
    url = request.getfixturevalue("redis_server").url
    return lambda: RedisStore(url)


def test_records_outlive_their_writer_and_stay_text(connect):
    first, hostile = connect(), "'); DROP TABLE records; --:\r\n☃"
    epoch = first.acquire()
    first.write({("job", "a"): "1", ("job", "b"): "2", ("node", hostile): hostile})
    first.write({("job", "a"): None, ("job", "b"): "3"})
    first.release()
    second = connect()
    assert second.acquire() > epoch
    assert read_all(second, ()) == {("job", "b"): "3", ("node", hostile): hostile}


def test_one_leads_at_a_time_and_a_former_leader_cannot_write(connect):
    first, second = connect(), connect()
    assert first.acquire()
    assert second.acquire() is None
    first.release()
    assert second.acquire()
    with pytest.raises(Deposed):
        first.write({("job", "a"): "late"})
    first.release()
    assert (read_all(second, ()), connect().acquire()) == ({}, None)


def test_a_lease_that_ran_out_is_kept_unless_another_took_it(redis_server):
    store = RedisStore(redis_server.url)
    store.acquire()
    redis.Redis.from_url(redis_server.url).delete("{stageward}:lease")
    store.write({("job", "a"): "1"})
    assert RedisStore(redis_server.url).acquire() is None
    redis_server.kill()
    with pytest.raises(StoreAway):
        store.write({})


def test_stored_records_may_have_unknown_fields_but_not_an_unknown_version():
    record = '{"id": "a", "name": "n", "steps": 1, "ranks": 1, "output": "/o", "later": 1}'
    assert (
        WriteBehind(None, {("job", "a"): f'{{"version": 1, "record": {record}}}'}).take("job", JobRecord)["a"].name
        == "n"
    )
    with pytest.raises(BadInput, match="Upgrade Stageward"):
        WriteBehind(None, {("job", "a"): f'{{"version": 2, "record": {record}}}'}).take("job", JobRecord)


def test_a_lease_from_before_an_outage_does_not_end_the_leaders_head_start(redis_server):
    leader = RedisStore(redis_server.url)
    standby = RedisStore(redis_server.url)
    client = redis.Redis.from_url(redis_server.url)
    epoch = leader.acquire()
    client.persist("{stageward}:lease")
    assert standby.acquire() is None

    redis_server.kill()
    with pytest.raises(StoreAway):
        standby.acquire()
    redis_server.start()
    assert standby.acquire() is None
    redis.Redis.from_url(redis_server.url).delete("{stageward}:lease")  # It runs out before the leader is back.

    assert standby.acquire() is None
    leader.renew()
    assert int(redis.Redis.from_url(redis_server.url).get("{stageward}:lease")) == epoch
