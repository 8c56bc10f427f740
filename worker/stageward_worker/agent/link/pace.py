"""Decides when an agent sends its next heartbeat, so that a coordinator can hear thousands of agents."""

import asyncio
import time

from stageward_proto.timing import HEARTBEAT_INTERVAL_S, heartbeat_interval_s, wait_at_most

_EXTRA_PER_S = 1024
"""How many extra heartbeats all of a cluster's agents together may send about standstills."""
_MOST_EXTRA_AT_ONCE = 2
_PAUSE_SHARE = 1 / 3
"""The share of a lengthened interval in which even news waits, as all of a job's ranks tend to have theirs at once."""


class Pace:
    """While ranks advance, heartbeats come at an interval that grows with the cluster. News brings one sooner."""

    def __init__(self) -> None:
        self.nodes = 1
        """About how many the cluster has."""
        self._due = asyncio.Event()
        self._extra_allowed = 0.0
        """How many extra heartbeats this agent may send now."""
        self._counted_at = 0.0

    @property
    def interval_s(self) -> float:
        return heartbeat_interval_s(self.nodes)

    def hurry(self) -> None:
        self._due.set()

    def hurry_if_affordable(self) -> None:
        """Hurry for a rank that has begun to stand still. That is common in a sound job too, so it is rationed."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _EXTRA_PER_S / self.nodes
        self._extra_allowed = min(_MOST_EXTRA_AT_ONCE, self._extra_allowed + earned)
        self._counted_at = now
        if self._extra_allowed >= 1 and not self._due.is_set():
            self._extra_allowed -= 1
            self._due.set()

    def sending(self) -> None:
        """Call this when a heartbeat is put together. Any later news is for the next one."""
        self._due.clear()

    async def wait(self) -> None:
        """Return when the next heartbeat is due."""
        pause_s = (self.interval_s - HEARTBEAT_INTERVAL_S) * _PAUSE_SHARE
        if pause_s:
            await asyncio.sleep(pause_s)
        await wait_at_most(self._due, self.interval_s - pause_s)
