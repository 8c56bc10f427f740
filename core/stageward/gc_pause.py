"""Keeps Python's cycle collector out of the passes over a plan."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turn the cycle collector off for a block or, as a decorator, for a call.

    A large plan is a million tuples with no reference cycle. Scanning them as they pile up would double the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
