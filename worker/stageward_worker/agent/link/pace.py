"""Decides when an agent sends its next heartbeat, so that a coordinator can hear thousands of agents."""

import asyncio
import time

from stageward_proto import control_pb2 as pb
from stageward_proto.advances import is_routine
from stageward_proto.timing import HEARTBEAT_INTERVAL_S, heartbeat_interval_s, wait_at_most

_EXTRA_PER_S = 1024
"""How many extra heartbeats all of a cluster's agents together may send about standstills."""
_MOST_EXTRA_AT_ONCE = 2
_PAUSE_SHARE = 1 / 3
"""The share of a lengthened interval in which even news waits, as all of a job's ranks tend to have theirs at once."""
_LONGEST_DOUBLED_S = 2.0
"""No heartbeat is left out at a longer interval, so that a lost node is suspected well within `timeouts.node_s`."""


class Pace:
    """While ranks advance, heartbeats come at an interval that grows with the cluster. News brings one sooner.

    In a large cluster, every second routine heartbeat is left out. The agent still looks at its ranks each time, so
    one that has ceased to advance is told of as early as if none were.
    """

    def __init__(self) -> None:
        self.nodes = 1
        """About how many the cluster has."""
        self._due = asyncio.Event()
        self._has_news = False
        self._may_leave_out = False
        self._extra_allowed = 0.0
        """How many extra heartbeats this agent may send now."""
        self._counted_at = 0.0

    @property
    def interval_s(self) -> float:
        return heartbeat_interval_s(self.nodes)

    def longest_gap_s(self) -> float:
        """Return the time between two routine heartbeats."""
        is_doubled = HEARTBEAT_INTERVAL_S < self.interval_s <= _LONGEST_DOUBLED_S
        return 2 * self.interval_s if is_doubled else self.interval_s

    def hurry(self) -> None:
        self._has_news = True
        self._due.set()

    def hurry_if_affordable(self) -> None:
        """Hurry for a rank that has begun to stand still. That is common in a sound job too, so it is rationed."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _EXTRA_PER_S / self.nodes
        self._extra_allowed = min(_MOST_EXTRA_AT_ONCE, self._extra_allowed + earned)
        self._counted_at = now
        if self._extra_allowed >= 1 and not self._due.is_set():
            self._extra_allowed -= 1
            self.hurry()

    def admits(self, heartbeat: pb.Heartbeat) -> bool:
        """Return whether to send a heartbeat, and write into it when the next will come. Later news is for that."""
        is_dispensable = self.longest_gap_s() > self.interval_s and is_routine(heartbeat)
        is_left_out = is_dispensable and self._may_leave_out and not self._has_news
        self._may_leave_out = is_dispensable and not is_left_out
        heartbeat.interval_s = self.longest_gap_s() if self._may_leave_out else self.interval_s
        self._has_news = False
        self._due.clear()
        return not is_left_out

    async def wait(self) -> None:
        """Return when the next heartbeat is due."""
        pause_s = (self.interval_s - HEARTBEAT_INTERVAL_S) * _PAUSE_SHARE
        if pause_s:
            await asyncio.sleep(pause_s)
        await wait_at_most(self._due, self.interval_s - pause_s)
