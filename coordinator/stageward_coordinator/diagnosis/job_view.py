"""All of a job's ranks at one moment, and the graph of who waits for whom."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from stageward.job import Timeouts
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.records import StreamState, Wait
from stageward_proto import control_pb2 as pb


class JobView:
    """What the diagnosis reads. It follows waits in collectives by itself; a kind of job adds the waits of its ops."""

    def __init__(self, ranks: Sequence[RankView], timeouts: Timeouts) -> None:
        self.ranks, self.timeouts = ranks, timeouts
        self.output_still_s = float("inf")
        """The time since the job's progress file last grew. That shows progress even while an agent is silent."""
        self._absentees: dict[tuple[str, int], RankView | None] = {}

    def op_waits(self, view: RankView) -> Iterable[Wait]:
        """For a kind of job to extend: whom the ops that are running on a rank wait for."""
        return ()

    def describe_op(self, position: pb.Position) -> str:
        """For a kind of job to extend: a running op, as an explanation names it."""
        return f"{position.started} (stream {position.stream})"

    @cached_property
    def still_s(self) -> float:
        """The time since anything about any rank changed."""
        return min(view.still_s for view in self.ranks)

    def members(self, collective: pb.CollectiveWait) -> list[RankView]:
        """The ranks that take part in a collective.

        A rank that has finished its order counts only if it has joined. Most ranks take no part in the probe, while one
        that did join may have left a moment ago.
        """
        views = map(self.ranks.__getitem__, collective.members or range(len(self.ranks)))
        return [view for view in views if not view.done or _has_joined(view, collective)]

    def absentee(self, collective: pb.CollectiveWait) -> RankView | None:
        """A member that has not entered the collective. One that is working is preferred to one that waits too."""
        key = collective.group, collective.number
        if key not in self._absentees:
            late = [view for view in self.members(collective) if not (view.current and _has_joined(view, collective))]
            self._absentees[key] = min(late, key=lambda view: view.working_s is None, default=None)
        return self._absentees[key]

    def waits(self, view: RankView) -> Iterator[Wait]:
        """The edges of the wait graph that leave a rank. A rank that computes waits for nobody."""
        if not view.current:
            return
        if collective := view.waiting_in:
            if absent := self.absentee(collective):
                yield Wait(
                    rank=view.rank, op=collective.purpose, stream="host", on_rank=absent.rank, on_op=absent.activity()
                )
        elif not view.computing:
            yield from self.op_waits(view)

    def chain_to(self, culprit: int, most: int) -> list[Wait]:
        """The waits that lead to a rank, nearest first, and one for each waiting rank."""
        waiting_on: dict[int, list[Wait]] = {}
        for view in self.ranks:
            for wait in self.waits(view):
                waiting_on.setdefault(wait.on_rank, []).append(wait)
        chain: dict[int, Wait] = {}
        reached = [culprit]
        for rank in reached:
            for wait in waiting_on.get(rank, ()):
                if wait.rank != culprit and wait.rank not in chain and len(chain) < most:
                    chain[wait.rank] = wait
                    reached.append(wait.rank)
        return list(chain.values())

    def stream_states(self, ranks: Iterable[int]) -> list[StreamState]:
        return [
            StreamState(rank=rank, stream=at.stream, op=at.started, running=at.started != at.finished)
            for rank in sorted(set(ranks))
            for at in self.ranks[rank].report.streams
        ]


def _has_joined(view: RankView, collective: pb.CollectiveWait) -> bool:
    return view.report.joined.get(collective.group, 0) >= collective.number
