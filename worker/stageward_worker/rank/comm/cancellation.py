"""Lets a new order interrupt the one that is running."""

import threading
from collections.abc import Callable


class Aborted(BaseException):
    """Unwinds an attempt that is over. It is no `Exception`, so that a workload's handlers let it pass."""


class Cancellation:
    """Tells all threads that work on an order that it is over, and runs the callbacks that unblock them."""

    def __init__(self) -> None:
        self.cancelled = False
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []
        self._callbacks_done = threading.Event()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            callbacks = self._callbacks
            self._callbacks = []
        for callback in callbacks:
            callback()
        self._callbacks_done.set()

    def on_cancel(self, callback: Callable[[], None]) -> None:
        """Have `callback` run on the cancelling thread. This raises `Aborted` if the order is cancelled already."""
        with self._lock:
            self.check()
            self._callbacks.append(callback)

    def check(self) -> None:
        if self.cancelled:
            raise Aborted

    def wait(self) -> None:
        """Block until the order is cancelled and all callbacks have returned."""
        self._callbacks_done.wait()
