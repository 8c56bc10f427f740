"""Calls that touch shared storage, which may hang for good. Each gets a thread that nothing else needs or waits for."""

import asyncio
import fcntl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_free_threads = threading.Semaphore(1024)


async def touching_storage(call: Callable[[], T], timeout_s: float) -> T:
    """Raise `TimeoutError` if the call does not return in time, or at once if too many earlier ones never have."""
    if not _free_threads.acquire(blocking=False):
        raise TimeoutError
    future = begin(call)
    future.add_done_callback(lambda _: _free_threads.release())
    return await asyncio.wait_for(asyncio.wrap_future(future), timeout_s)


def begin(call: Callable[[], T]) -> Future[T]:
    """Start the call on a thread of its own."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage", daemon=True).start()
    return future


class SharedLock:
    """A lock on a file that others have made. Where this machine cannot see or lock the file, it does nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._released = threading.Event()
        self._holding: Future[None] | None = None

    def hold(self) -> None:
        if self._holding is None or self._holding.done():
            self._holding = begin(self._hold)

    def release(self) -> None:
        self._released.set()

    def _hold(self) -> None:
        with self._path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            self._released.wait()
