"""Calls that touch shared storage, which may hang for good. Each gets a thread that nothing else needs or waits for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_room = threading.Semaphore(64)


async def touching_storage(call: Callable[[], T], timeout_s: float) -> T:
    """Raise `TimeoutError` if the call does not return in time, or at once if too many earlier ones never have."""
    return await asyncio.wait_for(asyncio.wrap_future(begin(call)), timeout_s)


def begin(call: Callable[[], T]) -> Future[T]:
    if not _room.acquire(blocking=False):
        raise TimeoutError
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        finally:
            _room.release()

    threading.Thread(target=run, name="storage", daemon=True).start()
    return future
