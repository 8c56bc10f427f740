"""The part of any node but the first in a launch: it hears from that one how the job is doing."""

import math
import time

from stageward.topology import name_ranks
from stageward_cli.client import Record
from stageward_cli.launch.flags import LaunchRequest
from stageward_cli.launch.leader import ATTACH_S
from stageward_cli.launch.peers import Peer
from stageward_cli.launch.screen import Screen

FIRST_NODE_LOST = "The job's first node is lost, and with it the coordinator. The job has failed."
_SILENCE_S = 10.0
"""How long this node waits to hear from the first, before it says that that one is silent."""


class Member:
    """Follows the job from a node that has ranks, or that waits as a spare."""

    def __init__(self, request: LaunchRequest, first: Peer, exits: dict[int, int], screen: Screen) -> None:
        """`exits` has the exit code of each of this node's ranks that has ended, and has not been started again."""
        self._request = request
        self._first = first
        self._exits = exits
        self._screen = screen
        self._is_spare = False
        self.is_stopping = False
        """Whether this node has received a signal."""
        self.has_lost_first = False

    def ask_to_stop(self) -> None:
        self._first.tell(stop=True)

    def ask_for_stacks(self) -> None:
        self._first.tell(stacks=True)

    async def follow(self) -> Record | None:
        """Return the ended job's record, or None if the first node has gone. Raise if that is silent for too long."""
        heard_at = time.monotonic()
        timeout_s = ATTACH_S
        while True:
            message = await self._first.hear(timeout_s)
            timeout_s = _SILENCE_S
            if message is None:
                self._bear_silence(time.monotonic() - heard_at)
            elif "record" in message:
                return dict(message["record"])
            elif "stacks" in message:
                self._screen.say(message["stacks"])
            elif message:
                heard_at = time.monotonic()
                self._take_standing(message["ranks"], is_spare=message["is_spare"])
            else:
                self.has_lost_first = True
                if not self._is_spare:
                    self._screen.say("The connection to the job's first node has closed. The ranks are ended.", "red")
                return None

    def _take_standing(self, ranks: list[int], *, is_spare: bool) -> None:
        for rank in self._exits.keys() - set(ranks):  # After a change of size, this node has other ranks.
            del self._exits[rank]
        if is_spare and not (self._is_spare or self.is_stopping):
            self._screen.say(self._describe_waiting())
            self._is_spare = True
            self._first.probe_machine(on=True)  # A spare has no rank whose failure would show that it has gone.
        elif ranks and self._is_spare:
            self._screen.say(f"This node is no longer a spare. It takes {name_ranks(ranks)}.")
            self._is_spare = False
            self._first.probe_machine(on=False)

    def _describe_waiting(self) -> str:
        text = "This node is a spare. It waits to take the place of a node that is lost or bad, until the job ends."
        if self._request.job.max_recoveries == 0:
            text += " That costs a restart, so give --max-restarts."
        return text

    def _bear_silence(self, silent_s: float) -> None:
        if silent_s > self._longest_silence_s():
            raise ChildProcessError(FIRST_NODE_LOST)
        if silent_s < 2 * _SILENCE_S:
            meanwhile = "This spare waits on." if self._is_spare else "The ranks run on, unwatched."
            self._screen.say(f"The job's first node has been silent for {silent_s:.0f} s. {meanwhile}", "yellow")

    def _longest_silence_s(self) -> float:
        """Return how long the first node may be silent before this one gives up.

        It may only be suspended or cut off, so by default ranks that are running are left alone.
        """
        job = self._request.job
        if any(self._exits.values()) or self.is_stopping:
            return ATTACH_S + _SILENCE_S
        limit_s = math.inf
        have_all_succeeded = len(self._exits) == job.script.ranks_per_node
        if have_all_succeeded:
            limit_s = self._request.exit_barrier_s
        if job.timeouts.node_s and not job.script.watch_only:
            limit_s = min(limit_s, max(job.timeouts.node_s, ATTACH_S + _SILENCE_S))
        return limit_s
