"""The store of a cluster. Each write carries the epoch of the lease, so that a former leader's is refused."""

from collections.abc import Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from stageward.errors import BadInput
from stageward_coordinator.deadlines import LEASE_S
from stageward_coordinator.store import Deposed, Key, StoreAway

_KEYS = ("{stageward}:lease", "{stageward}:epoch", "{stageward}:records")
_TIMEOUT_S = 2

# The clock keeps epochs growing even if the store is wiped.
_ACQUIRE = """
if redis.call('EXISTS', KEYS[1]) == 1 then return false end
local epoch = math.max((tonumber(redis.call('GET', KEYS[2])) or 0) + 1, redis.call('TIME')[1] * 1000)
epoch = string.format('%d', epoch)
redis.call('SET', KEYS[2], epoch)
redis.call('SET', KEYS[1], epoch, 'PX', ARGV[1])
return epoch
"""
_WRITE = """
if (redis.call('GET', KEYS[2]) or ARGV[1]) ~= ARGV[1] then return false end
redis.call('SET', KEYS[2], ARGV[1])
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
for i = 3, #ARGV, 2 do
    if ARGV[i + 1] == '' then redis.call('HDEL', KEYS[3], ARGV[i])
    else redis.call('HSET', KEYS[3], ARGV[i], ARGV[i + 1]) end
end
return 1
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class RedisStore:
    """Keeps all records in one hash, and the lease in a key that expires. Lua scripts make each call atomic."""

    def __init__(self, url: str) -> None:
        try:
            self._client = redis.Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),
            )
        except ValueError:
            raise BadInput("--redis: that is not a Redis URL. Write redis://HOST:PORT/DB.") from None
        self._epoch = 0

    def __str__(self) -> str:
        """Name the server for logs, leaving out the password."""
        settings = self._client.connection_pool.connection_kwargs
        return f"Redis at {settings.get('path') or settings.get('host')}:{settings.get('port', '')}".rstrip(":")

    def acquire(self) -> int | None:
        epoch = self._script(_ACQUIRE, int(LEASE_S * 1000))
        if not epoch:
            return None
        self._epoch = int(epoch)
        return self._epoch

    def release(self) -> None:
        self._script(_RELEASE, self._epoch)

    def load(self) -> dict[Key, str]:
        records = {}
        for field, value in self._command("HGETALL", _KEYS[2]).items():
            kind, _, id = field.partition(":")
            records[kind, id] = value
        return records

    def write(self, changes: Mapping[Key, str | None]) -> None:
        fields = [part for (kind, id), value in changes.items() for part in (f"{kind}:{id}", value or "")]
        if not self._script(_WRITE, self._epoch, int(LEASE_S * 1000), *fields):
            raise Deposed

    def _script(self, script: str, *arguments: object) -> Any:
        return self._command("EVAL", script, len(_KEYS), *_KEYS, *arguments)

    def _command(self, *words: object) -> Any:
        try:
            return self._client.execute_command(*words)  # type: ignore[no-untyped-call]
        except redis.RedisError as error:
            raise StoreAway(f"{self}: {error}") from error
