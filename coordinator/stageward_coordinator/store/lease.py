"""Keeps a leader's lease, on a thread that no work of the coordinator's can delay."""

import asyncio
import threading
import time

from stageward_coordinator.store import Deposed, Store, StoreAway

LEASE_S = 1.5
"""How long a lease lasts without being renewed, before a standby takes over."""
_HUNG_LEADER_S = 10.0
"""How long the leader's event loop may hang, before its lease is no longer renewed."""
_RENEW_EVERY_S = LEASE_S / 5


class Lease:
    """Renews the lease for as long as the event loop shows signs of life, so that a leader that hangs is replaced."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ended = threading.Event()
        self._renewed_at = self._alive_at = time.monotonic()
        self._thread = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._thread.start()

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() - self._renewed_at > LEASE_S

    async def keep(self) -> None:
        """Raise `Deposed` once another coordinator has the lease."""
        while not self._ended.is_set():
            self._alive_at = time.monotonic()
            await asyncio.sleep(_RENEW_EVERY_S)
        raise Deposed

    def release(self) -> None:
        """Free it, so that a standby need not wait for it to run out."""
        self._ended.set()
        self._thread.join()
        self._store.release()

    def _renew(self) -> None:
        while not self._ended.wait(_RENEW_EVERY_S):
            began = time.monotonic()
            try:
                if began - self._alive_at < _HUNG_LEADER_S:
                    self._store.renew()
                    self._renewed_at = began
            except StoreAway:
                pass
            except Deposed:
                self._ended.set()
