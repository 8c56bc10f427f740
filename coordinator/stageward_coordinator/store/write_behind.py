"""Writes records to the store in the background. Those in the leader's memory are the truth, so no decision waits."""

import asyncio
import json
import logging
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter
from typing import TypeVar, cast

from pydantic import BaseModel

from stageward.errors import BadInput
from stageward_coordinator.store import Key, Store, StoreAway, StoreBehind
from stageward_proto.timing import wait_at_most

log = logging.getLogger(__name__)

VERSION = 1
_LOOK_EVERY_S = 1.0
_DELETIONS_KEPT = 20_000
# Redis does one thing at a time, so no call may take long enough to delay the lease's renewal.
_READ_AT_ONCE = 32
_BYTES_AT_ONCE = 16 << 20

Record = TypeVar("Record", bound=BaseModel)


def read_all(store: Store, but_for: Container[str]) -> dict[Key, str]:
    """Read all records, but for those of some kinds."""
    keys = [key for key in store.keys() if key[0] not in but_for]  # noqa: SIM118
    texts: dict[Key, str] = {}
    for start in range(0, len(keys), _READ_AT_ONCE):
        texts |= store.read(keys[start : start + _READ_AT_ONCE])
    return texts


class WriteBehind:
    """Collects changed records, and writes them to the store in batches. If that loses any, it writes all again."""

    def __init__(self, store: Store, stored: Mapping[Key, str]) -> None:
        self._store = store
        self._stored = dict(stored)
        self._known: dict[Key, BaseModel] = {}
        """The records that are in memory."""
        self._gone: dict[Key, None] = {}
        """The last to have been deleted. An older copy of the store would bring them back."""
        self._changes: dict[Key, BaseModel | None] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "store")
        """With one thread, a read sees every write that was begun before it."""
        self.last_error = ""
        """Why the last write failed. It is empty if that succeeded."""

    def take(self, kind: str, form: type[Record]) -> dict[str, Record]:
        """Hand out, once, the records of one kind as they were when this coordinator took over."""
        keys = [key for key in self._stored if key[0] == kind]
        records = {}
        for key in keys:
            record = self._opened(key, self._stored.pop(key), form)
            if record:
                records[key[1]] = record
        return records

    async def read(self, kind: str, id: str, form: type[Record]) -> Record | None:
        """Return a record that was left in the store."""
        key = kind, id
        texts = await asyncio.get_running_loop().run_in_executor(self._thread, self._store.read, [key])
        if key in self._changes:
            return cast(Record | None, self._changes[key])
        return self._opened(key, texts[key], form) if key in texts else None

    def put(self, kind: str, id: str, record: BaseModel | None) -> None:
        """Note that a record has changed, or with None, that it is gone."""
        self._changes[kind, id] = record
        self.unload(kind, id)
        self._gone.pop((kind, id), None)
        if record is not None:
            self._known[kind, id] = record
        else:
            self._gone[kind, id] = None
            if len(self._gone) > _DELETIONS_KEPT:
                del self._gone[next(iter(self._gone))]
        self._changed.set()

    def unload(self, kind: str, id: str) -> None:
        """Leave a record to the store alone, once any change of it is written."""
        self._known.pop((kind, id), None)

    async def flush(self) -> None:
        """Return when every change so far is durable, or raise `StoreAway`."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._changed.set()
        await waiter

    async def keep(self) -> None:
        """Write changes, until another coordinator takes over. That raises `Deposed`."""
        try:
            while True:
                await wait_at_most(self._changed, _LOOK_EVERY_S)
                await self._write()
        finally:
            _settle(self._waiters, StoreAway("This coordinator no longer leads."))

    def _opened(self, key: Key, text: str, form: type[Record]) -> Record | None:
        try:
            envelope = json.loads(text)
            version = envelope["version"]
            if version <= VERSION:
                record = self._known[key] = form.model_validate(envelope["record"])
                return record
        except (ValueError, KeyError, TypeError) as error:
            log.error("The stored record %s:%s is damaged, and is passed over. %.200s", *key, error)
            return None
        raise BadInput(f"The store holds records of version {version}. Upgrade Stageward.")

    async def _write(self) -> None:
        self._changed.clear()
        waiters = self._waiters[:]
        changes = self._changes
        self._changes = {}
        try:
            for batch in _batches(changes):
                await asyncio.get_running_loop().run_in_executor(self._thread, self._store.write, batch)
        except StoreBehind:
            log.warning("%s has lost some writes. All that is in memory is written to it again.", self._store)
            self._changes = {**changes, **self._gone, **self._known, **self._changes}
            self._changed.set()
            return
        except StoreAway as error:
            if not self.last_error:
                log.warning("The store is away (%s). Running jobs go on; changes are refused.", error)
            self._changes = changes | self._changes
            self.last_error = str(error)
            _settle(waiters, error)
        else:
            if self.last_error:
                log.info("The store is back.")
            self.last_error = ""
            _settle(waiters, None)
        del self._waiters[: len(waiters)]


def _batches(changes: Mapping[Key, BaseModel | None]) -> Iterator[dict[Key, str | None]]:
    """Yield at least one batch. The records with one id go together, so that no job is ever stored in part."""
    batch: dict[Key, str | None] = {}
    size = 0
    for _, keys in groupby(sorted(changes, key=itemgetter(1)), itemgetter(1)):
        if size > _BYTES_AT_ONCE:
            yield batch
            batch = {}
            size = 0
        for key in keys:
            record = changes[key]
            text = _envelope(record) if record else None
            batch[key] = text
            size += len(text or "")
    yield batch


def _envelope(record: BaseModel) -> str:
    return f'{{"version": {VERSION}, "record": {record.model_dump_json(by_alias=True)}}}'


def _settle(waiters: list[asyncio.Future[None]], error: Exception | None) -> None:
    for waiter in waiters:
        if waiter.done():
            continue
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)
