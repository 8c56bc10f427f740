"""All of a job's ranks at one moment, and the graph of who waits for whom."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from stageward_coordinator.records import Incident, StreamState, Wait
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase

NodePair = tuple[str, str]
"""A node that tries to reach another, and that other."""


class JobView:
    """What the diagnosis reads. It follows waits in collectives by itself; a kind of job adds the waits of its ops."""

    watch_only = False
    """Whether ranks that have not failed by themselves are always left to run."""

    def __init__(self, ranks: Sequence[RankView], timeouts: deadlines.TimeLimits) -> None:
        self.ranks = ranks
        self.timeouts = timeouts
        self.notable = ranks
        """The ranks that a rule could begin with. It leaves out those that `advances` stand for."""
        self.advances: Sequence[pb.Advance] = ()
        """The summaries of the nodes whose ranks all advance."""
        self.output_still_s = float("inf")
        """The time since the job's progress file last grew. That shows progress even while an agent is silent."""
        self.stalled_s = 0.0
        """The time since the coordinator last saw any rank change."""
        self.warm_up_s: float | None = None
        """How long the job took from its first start to the end of its first step."""
        self.links: Mapping[NodePair, pb.PeerState | None] = {}
        """What the agents have found, for the pairs that they have been asked to try."""
        self.health_of: Callable[[str], pb.Health] = lambda _node: pb.Health()
        """What a node, given by its name, has last said of its GPUs and links."""
        self._absentees: dict[tuple[str, int], RankView | None] = {}

    # A kind of job overrides the next six, to add what only it knows.

    def op_waits(self, view: RankView) -> Iterable[Wait]:
        """Return whom the ops that are running on a rank wait for."""
        return ()

    def describe_op(self, position: pb.Position) -> str:
        """Name a running op, for an explanation."""
        return f"{position.started} (stream {position.stream})"

    def when(self, view: RankView) -> str:
        """Say how far a rank has got, as in "in step 3"."""
        return f"in step {view.report.step}" if view.report.step else "at start-up"

    def has_lost_a_peer(self, view: RankView) -> bool:
        """Whether a rank's communication has ended with an error."""
        return bool(view.report.link_error)

    def held_up_s(self, view: RankView) -> float:
        """Return for how long a rank has got no further."""
        return view.still_s

    def noted_incidents(self) -> Iterable[Incident]:
        """Return the incidents about which nothing is done. Each is recorded once."""
        return ()

    def warnings(self) -> Iterable[str]:
        """Return what users should know, and no single rank can tell."""
        return ()

    @property
    def ranks_without_gpu(self) -> tuple[int, ...]:
        """The ranks that have exited because an abort left their GPU unusable to them."""
        return ()

    @cached_property
    def nodes(self) -> list[str]:
        """The nodes of the ranks, in the ranks' order. Whoever knows them already may set this."""
        return list(dict.fromkeys(view.node for view in self.ranks))

    @cached_property
    def unusual(self) -> list[RankView]:
        """The notable ranks that have more to tell than where they are, or whose nodes are silent."""
        return [view for view in self.notable if view.is_unusual]

    @cached_property
    def still_s(self) -> float:
        """The time since anything about any rank changed."""
        return min(view.still_s for view in self.ranks)

    @cached_property
    def idle_s(self) -> float:
        """For how long the ranks that can be heard have all been waiting, with no byte moving. It is 0 if none can."""
        if self.advances:
            return 0.0
        heard = [view for view in self.ranks if view.fresh and not view.done]
        if min((view.still_s for view in heard), default=0) < deadlines.SUSPICIOUS_S:
            return 0.0
        if any(view.is_busy or view.state.obstacle for view in self.ranks if not view.node_may_be_gone):
            return 0.0
        return min(min(view.still_s, view.quiet_s) for view in heard)

    @cached_property
    def slack_s(self) -> float:
        """How much older than usual a fresh report may be. Waits must last that much longer to surely overlap."""
        return max(view.slack_s for view in self.ranks)

    @property
    def hears_all_nodes(self) -> bool:
        """Whether no node is silent. While one is, the cause of any wait may lie there."""
        return all(view.node_is_heard for view in self.unusual)

    @property
    def closed_node_s(self) -> float:
        """How long a silent node whose agent's port is closed has until it is lost, whatever the job does."""
        return self.timeouts.node_s

    @property
    def has_resumed(self) -> bool:
        """Whether every rank has connected and restored its state."""
        return all(view.has_resumed for view in self.notable)

    @property
    def has_stepped(self) -> bool:
        """Whether this attempt has finished a step."""
        return self.ranks[0].report.result.commit.attempt == self.ranks[0].report.attempt

    @property
    def is_moving(self) -> bool:
        """Whether the ranks train or save, so that a stop can expect a checkpoint of them."""
        if not self.has_resumed:
            return False
        if any(view.cannot_write and view.phase is Phase.EXPORTING for view in self.ranks[:1]):
            return False  # Rank 0 waits for room on the disk.
        if self.stalled_s < deadlines.STOP_S:
            return True
        return any(view.is_busy or view.report.saving_s for view in self.ranks if view.fresh)

    @property
    def is_told_to_stop(self) -> bool:
        """Whether some rank has been told to stop, perhaps by its agent or by a signal."""
        return any(view.report.told_to_stop for view in self.unusual)

    def gpus_of(self, rank: int) -> list[int]:
        """The GPUs that a placed rank uses, by their places in its node's `Health.gpus`."""
        view = self.ranks[rank]
        return [place for place, gpu in enumerate(self.health_of(view.node).gpus) if view.state.process in gpu.users]

    @cached_property
    def ranks_by_node(self) -> dict[str, list[RankView]]:
        return by_node(self.ranks)

    def work_limit(self, view: RankView) -> deadlines.Limit:
        return deadlines.work_limit(view.phase, view.report, self.timeouts, self.warm_up_s)

    def members(self, collective: pb.CollectiveWait) -> list[RankView]:
        """The ranks that take part in a collective.

        A rank that has finished its order counts only if it has joined. Most ranks take no part in the probe, while one
        that did join may have left a moment ago.
        """
        views = [self.ranks[rank] for rank in collective.members] or self.ranks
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
        collective = view.waiting_in
        if collective:
            absent = self.absentee(collective)
            if absent:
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
        states = []
        for rank in sorted(set(ranks)):
            for position in self.ranks[rank].report.streams:
                is_running = position.started != position.finished
                states.append(StreamState(rank=rank, stream=position.stream, op=position.started, running=is_running))
        return states


def by_node(views: Iterable[RankView]) -> dict[str, list[RankView]]:
    on_node: dict[str, list[RankView]] = {}
    for view in views:
        on_node.setdefault(view.node, []).append(view)
    return on_node


def _has_joined(view: RankView, collective: pb.CollectiveWait) -> bool:
    return view.report.joined.get(collective.group, 0) >= collective.number
