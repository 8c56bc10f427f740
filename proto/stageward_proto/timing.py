"""The pace of the control plane, and the clock by which its observers judge silence."""

import asyncio
import time

REPORT_INTERVAL_S = 0.2
QUICK_REPORT_INTERVAL_S = 0.1
"""Ranks report this often in a job whose plan may deadlock, so that a cycle is named within a second."""
HEARTBEAT_INTERVAL_S = 0.2
HEARTBEATS_PER_S = 2048
"""A coordinator should get no more than this many, so a large cluster's come at a longer interval."""
RECEIPT_EVERY_S = 3.0
"""How often a leader shows its agents that it runs. gRPC's own pings cannot show that."""
NO_RECEIPT_S = 12.0
"""An agent that has a standby to go to gives up on a leader that has sent nothing for this long."""
STANDSTILL_S = 0.2
"""A rank that has waited for this long may be part of a hang."""
GAP_S = 0.6
"""A pause longer than this means that the process was not running, or was unable to report."""


def heartbeat_interval_s(nodes: int) -> float:
    return max(HEARTBEAT_INTERVAL_S, nodes / HEARTBEATS_PER_S)


class AwakeClock:
    """A clock that counts only the time in which its owner ran, so that a paused observer blames nobody on waking.

    The owner has to read it more often than every `gap_s`. A longer time between two readings is a gap, and counts as
    only `gap_s`.
    """

    def __init__(self, gap_s: float = GAP_S) -> None:
        self._gap_s = gap_s
        self._last = time.monotonic()
        self._now = 0.0
        self._gap_at = 0.0

    def now(self) -> float:
        reading = time.monotonic()
        elapsed_s = reading - self._last
        self._last = reading
        self._now += min(elapsed_s, self._gap_s)
        if elapsed_s > self._gap_s:
            self._gap_at = self._now
        return self._now

    @property
    def steady_s(self) -> float:
        """The time from the last gap to the latest reading of the clock."""
        return self._now - self._gap_at


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    """Wait until `event` is set, and set it after `timeout_s` if nobody else has. The caller has to clear it."""
    timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
