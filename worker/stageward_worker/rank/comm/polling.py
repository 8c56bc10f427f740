"""Polls for a short time, so that a wait which is soon over needs no sleep.

Waking a core that has gone to sleep takes longer than a small op computes, above all in a virtual machine. It also
slows the thread that does the waking.
"""

import os
import time
from collections.abc import Callable

_POLL_S = 0.001


def poll_briefly(is_ready: Callable[[], object]) -> bool:
    """Return whether `is_ready` becomes true soon. Any other thread or process that can run goes first."""
    deadline = time.perf_counter() + _POLL_S
    while not is_ready():
        if time.perf_counter() > deadline:
            return False
        os.sched_yield()
    return True
