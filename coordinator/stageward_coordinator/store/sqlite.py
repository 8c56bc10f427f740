"""The embedded store. Its lease is a lock on a file, which ends with the process that holds it."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from stageward_coordinator.store import Deposed, Key, StoreAway


class SqliteStore:
    """Keeps all records in one table of a file, for a coordinator that has no Redis."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(f"{path}.lock", thread_local=False)

    def __str__(self) -> str:
        return str(self._path)

    def acquire(self) -> int | None:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return None
        self._path.touch(0o600)
        with self._transaction() as database:
            database.execute("CREATE TABLE IF NOT EXISTS records (kind, id, value, PRIMARY KEY (kind, id))")
            database.execute("CREATE TABLE IF NOT EXISTS epochs (epoch)")
            (last,) = database.execute("SELECT coalesce(max(epoch), 0) FROM epochs").fetchone()
            epoch = max(int(last) + 1, int(time.time() * 1000))
            database.execute("REPLACE INTO epochs (rowid, epoch) VALUES (1, ?)", (epoch,))
        return epoch

    def release(self) -> None:
        self._lock.release(force=True)

    def renew(self) -> None:
        if not self._lock.is_locked:
            raise Deposed

    def keys(self) -> list[Key]:
        with self._transaction() as database:
            return database.execute("SELECT kind, id FROM records").fetchall()

    def read(self, keys: Sequence[Key]) -> dict[Key, str]:
        texts = {}
        with self._transaction() as database:
            for key in keys:
                row = database.execute("SELECT value FROM records WHERE kind = ? AND id = ?", key).fetchone()
                if row:
                    texts[key] = row[0]
        return texts

    def write(self, changes: Mapping[Key, str | None]) -> None:
        self.renew()
        if not changes:
            return
        with self._transaction() as database:
            for key, value in changes.items():
                if value is None:
                    database.execute("DELETE FROM records WHERE kind = ? AND id = ?", key)
                else:
                    database.execute("REPLACE INTO records VALUES (?, ?, ?)", (*key, value))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("PRAGMA secure_delete = ON")  # Or a job's secrets would stay in freed pages.
                yield database
        except sqlite3.DatabaseError as error:
            raise StoreAway(f"{self._path}: {error}") from error
