"""The store of a cluster. Each write carries the epoch of the lease, so that a former leader's is refused."""

import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from stageward.addresses import Address
from stageward.errors import BadInput
from stageward_coordinator.store import Deposed, Key, StoreAway, StoreBehind
from stageward_coordinator.store.lease import LEASE_S

_LEASE = "{stageward}:lease"
_EPOCH = "{stageward}:epoch"
_RECORDS = "{stageward}:records"
_WRITES = "{stageward}:writes"
_KEYS = (_LEASE, _EPOCH, _RECORDS, _WRITES)
"""The Lua scripts know these as KEYS[1] to KEYS[4]."""
_LEASE_MS = int(LEASE_S * 1000)
_LEADERS_HEAD_START_S = 10 * LEASE_S
_OPTIONS: dict[str, Any] = {"socket_timeout": 2, "socket_connect_timeout": 2, "retry": Retry(NoBackoff(), 0)}
_FORMS = "redis://HOST:PORT/DB, or redis+sentinel://HOST:PORT,HOST:PORT/NAME/DB"

# The clock keeps epochs growing even if the store is wiped.
_ACQUIRE = """
if redis.call('EXISTS', KEYS[1]) == 1 then return false end
local epoch = math.max((tonumber(redis.call('GET', KEYS[2])) or 0) + 1, redis.call('TIME')[1] * 1000)
epoch = string.format('%d', epoch)
redis.call('SET', KEYS[2], epoch)
redis.call('SET', KEYS[1], epoch, 'PX', ARGV[1])
return {epoch, redis.call('GET', KEYS[4]) or '0'}
"""
_RENEW = """
if (tonumber(redis.call('GET', KEYS[2])) or 0) > tonumber(ARGV[1]) then return false end
redis.call('SET', KEYS[2], ARGV[1])
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
local writes = tonumber(redis.call('GET', KEYS[4])) or 0
"""
# The count of writes shows whether Redis has lost any.
_WRITE = f"""{_RENEW}
if writes < tonumber(ARGV[3]) then return {{writes, 0}} end
for i = 4, #ARGV, 2 do
    if ARGV[i + 1] == '' then redis.call('HDEL', KEYS[3], ARGV[i])
    else redis.call('HSET', KEYS[3], ARGV[i], ARGV[i + 1]) end
end
return {{#ARGV > 3 and redis.call('INCR', KEYS[4]) or writes, 1}}
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class RedisStore:
    """Keeps all records in one hash, and the lease in a key that expires. Lua scripts make each call atomic."""

    def __init__(self, url: str) -> None:
        try:
            self._client = _through_sentinels(url) if url.startswith("redis+sentinel:") else _directly(url)
        except (ValueError, BadInput):
            raise BadInput(f"--redis: that is not a Redis URL. Write {_FORMS}.") from None
        place = urlsplit(url)
        self._name = f"Redis at {place.netloc.rpartition('@')[2] or place.path}"  # This leaves the password out.
        self._epoch = self._writes = 0
        self._knows_of_a_leader = self._was_away = False
        self._back_at = 0.0
        """When a head start has begun."""

    def __str__(self) -> str:
        return self._name

    def acquire(self) -> int | None:
        try:
            writes = int(self._command("GET", _WRITES) or 0)
            is_held = bool(self._command("EXISTS", _LEASE))
        except StoreAway:
            self._was_away = self._knows_of_a_leader
            self._back_at = 0.0
            raise
        if is_held:
            self._knows_of_a_leader = True
        # If Redis was away or has lost writes, the leader gets a head start, as only it has the newest records.
        if self._was_away or writes < self._writes:
            self._back_at = self._back_at or time.monotonic()
            back_s = time.monotonic() - self._back_at
            has_leader_returned = is_held and back_s > LEASE_S  # An earlier lease may be left from before the outage.
            if back_s < _LEADERS_HEAD_START_S and not has_leader_returned:
                return None
        self._writes = writes
        self._was_away = False
        self._back_at = 0.0
        taken = self._script(_ACQUIRE, _LEASE_MS)
        if not taken:
            return None
        self._epoch, self._writes = map(int, taken)
        return self._epoch

    def renew(self) -> None:
        if self._script(f"{_RENEW} return 1", self._epoch, _LEASE_MS) is None:
            raise Deposed

    def release(self) -> None:
        self._script(_RELEASE, self._epoch)

    def keys(self) -> list[Key]:
        fields = [field.partition(":") for field in self._command("HKEYS", _RECORDS)]
        return [(kind, id) for kind, _, id in fields]

    def read(self, keys: Sequence[Key]) -> dict[Key, str]:
        values = self._command("HMGET", _RECORDS, *map(":".join, keys)) if keys else ()
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def write(self, changes: Mapping[Key, str | None]) -> None:
        fields = []
        for key, value in changes.items():
            fields += [":".join(key), value or ""]
        outcome = self._script(_WRITE, self._epoch, _LEASE_MS, self._writes, *fields)
        if outcome is None:
            raise Deposed
        self._writes, is_written = outcome
        if not is_written:
            raise StoreBehind

    def _script(self, script: str, *arguments: object) -> Any:
        return self._command("EVAL", script, len(_KEYS), *_KEYS, *arguments)

    def _command(self, *words: object) -> Any:
        try:
            return self._client.execute_command(*words)  # type: ignore[no-untyped-call]
        except redis.RedisError as error:
            # After a failover the old primary goes on answering, while its address leads to the new one.
            self._client.connection_pool.disconnect(inuse_connections=False)
            raise StoreAway(f"{self}: {error}") from error


def _directly(url: str) -> redis.Redis:
    return redis.Redis.from_url(url, decode_responses=True, **_OPTIONS)


def _through_sentinels(url: str) -> redis.Redis:
    """Find the primary. The URL's user and password are the servers', and `?sentinel_password=` the sentinels'."""
    parts = urlsplit(url)
    credentials, _, addresses = parts.netloc.rpartition("@")
    user, _, password = (unquote(part) or None for part in credentials.partition(":"))
    name, _, database = parts.path.strip("/").partition("/")
    key, _, value = parts.query.partition("=")
    if not name or key not in ("", "sentinel_password"):
        raise ValueError(url)
    sentinels = redis.Sentinel(
        [Address.parse(address) for address in addresses.split(",")],
        sentinel_kwargs=_OPTIONS | {"password": unquote(value) or None, "socket_timeout": 0.5},
    )
    login: dict[str, Any] = {"username": user, "password": password, "db": int(database or 0)}
    return sentinels.master_for(name, decode_responses=True, **login, **_OPTIONS)  # type: ignore[no-any-return]
