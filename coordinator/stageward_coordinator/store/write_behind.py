"""While a coordinator leads, its records in memory are the truth, and no decision waits for the store."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydantic import BaseModel

from stageward.errors import BadInput
from stageward_coordinator.deadlines import LEASE_S
from stageward_coordinator.store import Key, Store, StoreAway
from stageward_proto.timing import wait_at_most

log = logging.getLogger(__name__)

VERSION = 1
_RENEW_EVERY_S = 1.0

Record = TypeVar("Record", bound=BaseModel)


class WriteBehind:
    """Collects changed records, and writes them to the store in batches. Each write also renews the lease."""

    def __init__(self, store: Store, stored: Mapping[Key, str]) -> None:
        self._store, self._stored = store, dict(stored)
        self._changes: dict[Key, BaseModel | None] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._changed = asyncio.Event()
        self._renewed_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "store")
        """The lease must not wait for a thread behind any other work."""
        self.trouble = ""
        """Why the last write failed. It is empty if that succeeded."""

    @property
    def lease_lapsed(self) -> bool:
        return time.monotonic() - self._renewed_at > LEASE_S

    def take(self, kind: str, form: type[Record]) -> dict[str, Record]:
        """Hand out, once, the records of one kind as they were when this coordinator took over."""
        records = {}
        for key in [key for key in self._stored if key[0] == kind]:
            envelope = json.loads(self._stored.pop(key))
            if envelope["version"] > VERSION:
                raise BadInput(f"The store holds records of version {envelope['version']}. Upgrade Stageward.")
            records[key[1]] = form.model_validate(envelope["record"])
        return records

    def put(self, kind: str, id: str, record: BaseModel | None) -> None:
        """Note that a record has changed, or with None, that it is gone."""
        self._changes[kind, id] = record
        self._changed.set()

    async def flush(self) -> None:
        """Return when every change so far is durable, or raise `StoreAway`."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._changed.set()
        await waiter

    async def keep(self) -> None:
        """Write changes and renew the lease, until another coordinator takes over. That raises `Deposed`."""
        try:
            while True:
                await wait_at_most(self._changed, _RENEW_EVERY_S)
                await self._write()
        finally:
            _settle(self._waiters, StoreAway("This coordinator no longer leads."))

    async def _write(self) -> None:
        self._changed.clear()
        changes, self._changes, waiters = self._changes, {}, self._waiters[:]
        texts = {key: _envelope(record) if record else None for key, record in changes.items()}
        began = time.monotonic()
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._store.write, texts)
        except StoreAway as error:
            if not self.trouble:
                log.warning("The store is away (%s). Running jobs go on; changes are refused.", error)
            self._changes, self.trouble = changes | self._changes, str(error)
            _settle(waiters, error)
        else:
            if self.trouble:
                log.info("The store is back.")
            self._renewed_at, self.trouble = began, ""
            _settle(waiters, None)
        del self._waiters[: len(waiters)]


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
