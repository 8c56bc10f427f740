"""Looks for a while before it sleeps.

Waking a core that has gone to sleep takes longer than a small op computes, above all in a virtual machine. The one who
does the waking pays for that too.
"""

import os
import time
from collections.abc import Callable

_POLL_S = 0.001


def comes_soon(has_come: Callable[[], object]) -> bool:
    """Ask again and again, for a short time. Any other thread or process that can run goes first."""
    until = time.perf_counter() + _POLL_S
    while not has_come():
        if time.perf_counter() > until:
            return False
        os.sched_yield()
    return True
