"""A script's ranks at one moment, and whom each waits for."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from stageward.spec.job import Timeouts
from stageward.spec.script_job import ScriptTimeouts
from stageward_coordinator.records import Wait
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_proto import control_pb2 as pb
from stageward_proto.comm_ops import describe_op
from stageward_proto.phases import Phase

_ROOTED = ("broadcast", "reduce", "gather", "scatter")
"""In these a rank does not wait for every member, but only for those that it exchanges data with."""

_Sequence = tuple[str, int, int | None, int]
"""What ops are numbered within: a group, and a kind of op. For a transfer, the peer and the tag too."""


class _Reached(NamedTuple):
    """How far a rank has got in one sequence of ops. On a GPU, it issues an op some time before it begins it."""

    begun: int = -1
    issued: int = -1
    is_computing: bool = False
    """Whether the next op stands behind nothing but the GPU's own work."""


class ScriptView(JobView):
    """Matches the ranks' ops by their numbers.

    The nth collective of a group is the same on all its members, and the nth send of a channel meets the nth receive.
    In its `timeouts`, a limit that the user has not set is infinite.
    """

    watch_only = False

    def __init__(self, ranks: Sequence[RankView], given: ScriptTimeouts) -> None:
        limits: dict[str, Any] = {key: seconds or math.inf for key, seconds in given}
        super().__init__(ranks, Timeouts.model_construct(**limits))
        self._given = given
        self._late_members: dict[tuple[object, ...], list[RankView]] = {}
        self._reached: dict[int, dict[_Sequence, _Reached]] = {}

    def when(self, view: RankView) -> str:
        return _before_first_step(view) or super().when(view)

    def has_lost_a_peer(self, view: RankView) -> bool:
        return super().has_lost_a_peer(view) or view.report.script.aborted

    def held_up_s(self, view: RankView) -> float:
        return max(view.still_s, view.report.script.waiting_s)

    @property
    def is_told_to_stop(self) -> bool:
        return any(view.current and view.report.script.stopping for view in self.ranks)

    @property
    def has_stepped(self) -> bool:
        """This always holds. A script need not have steps, so its agents report it resumed once it is seen to work."""
        return True

    @property
    def is_moving(self) -> bool:
        """Whether all agents are heard. A stop may then wait, as they kill a script that overruns its time for that."""
        return self.hears_all_nodes

    @property
    def closed_node_s(self) -> float:
        return self._given.node_s or deadlines.SCRIPT_NODE_S

    def work_limit(self, view: RankView) -> deadlines.Limit:
        return self.longest_limit(self.work_keys(view))

    def longest_limit(self, keys: Sequence[str]) -> deadlines.Limit:
        key = max(keys, key=lambda key: getattr(self.timeouts, key))
        return deadlines.Limit(getattr(self.timeouts, key), f"timeouts.{key}")

    def work_keys(self, view: RankView) -> list[str]:
        """The limits on a rank's work, of which the longest holds. So a function's name can only lengthen a limit."""
        phases = view.phase, Phase(view.report.script.sure_phase or view.phase)
        return list(dict.fromkeys(self._work_key(view, phase) for phase in phases))

    def _work_key(self, view: RankView, phase: Phase) -> str:
        """Before its first step a script may prepare data, so it has `startup_s` unless only `compute_s` is set."""
        key = deadlines.WORK_LIMITS[phase]
        has_only_compute = self._given.compute_s and not self._given.startup_s
        if key == "compute_s" and not (view.report.HasField("result") or has_only_compute):
            return "startup_s"
        return key

    @cached_property
    def waiters(self) -> list[RankView]:
        """The ranks that wait just now, and have done so for long enough to be evidence of a hang."""
        least_s = deadlines.SCRIPT_WAIT_S + self.slack_s
        return [
            view for view in self.ranks if view.report.script.waiting_s > least_s and view.fresh and not has_ended(view)
        ]

    def waits(self, view: RankView) -> Iterator[Wait]:
        if not view.current:
            return
        for op in awaited(view):
            for absent in self.absentees(view, op)[:1]:
                yield self.wait(view, op, absent)

    def wait(self, view: RankView, op: pb.CommOp, absent: RankView) -> Wait:
        """Describe the wait of one rank's op for a rank that has not come to it."""
        its_ops = awaited(absent)
        if its_ops:
            on_op = describe_op(its_ops[0])
        elif absent.done:
            on_op = "its end"
        else:
            on_op = absent.own_phase
        return Wait(rank=view.rank, op=describe_op(op), stream="host", on_rank=absent.rank, on_op=on_op)

    def partners(self, view: RankView, op: pb.CommOp) -> list[RankView]:
        """The ranks that take part in an op, or for a receive from any source, that may."""
        if op.kind != pb.CommOp.COLLECTIVE and op.HasField("peer"):
            return [view, self.ranks[op.peer]]
        return [self.ranks[rank] for rank in _members(view, op) or range(len(self.ranks))]

    @cached_property
    def _unknown_groups(self) -> set[str]:
        unknown = set()
        for view in self.ranks:
            if view.current:
                unknown |= {key for key, group in view.report.script.groups.items() if group.is_unknown}
        return unknown

    def knows_group(self, view: RankView, op: pb.CommOp) -> bool:
        """Whether the op's members are known, and number their ops alike. No verdict rests on any other."""
        return op.group in view.report.script.groups and op.group not in self._unknown_groups

    def absentees(self, view: RankView, op: pb.CommOp) -> list[RankView]:
        """The partners that are not known to have begun the op."""
        if not self.knows_group(view, op):
            return []
        if op.kind == pb.CommOp.COLLECTIVE:
            key = (op.group, op.number, *_members(view, op))
            if key not in self._late_members:
                members = self.partners(view, op)
                late = [member for member in members if self._far_end(member, view, op).begun < op.number]
                self._late_members[key] = late
            return self._late_members[key]
        others = [partner for partner in self.partners(view, op) if partner is not view]
        if any(self._has_posted(other, view, op) for other in others):
            return []
        return others

    def is_kept_from(self, absent: RankView, view: RankView, op: pb.CommOp) -> bool:
        """Whether an absentee cannot come to the op for as long as its own wait lasts."""
        far_end = self._far_end(absent, view, op)
        script = absent.report.script
        if far_end.issued >= op.number > far_end.begun:
            return not far_end.is_computing
        if not script.may_be_computing:
            return True
        # Its host may yet issue the op, which is no help if that then queues behind the one that its GPU waits for.
        is_on_one_link = op.kind != pb.CommOp.COLLECTIVE and any(
            its_op.kind != pb.CommOp.COLLECTIVE and (its_op.group, its_op.peer) == (op.group, view.rank)
            for its_op in awaited(absent)
        )
        return op.on_gpu and (script.keeps_to_one_stream or is_on_one_link)

    def gone(self, view: RankView, op: pb.CommOp) -> list[RankView]:
        """The absentees that have left in good order without issuing the op."""
        left = [absent for absent in self.absentees(view, op) if _has_left(absent, op)]
        if not op.on_gpu:
            return left
        return [absent for absent in left if self._far_end(absent, view, op).issued < op.number]

    def _has_posted(self, other: RankView, view: RankView, op: pb.CommOp) -> bool:
        """Whether `other` has begun the far end of a transfer."""
        if op.kind == pb.CommOp.SEND:
            takes_any = self._reached_in(other, (op.group, pb.CommOp.RECEIVE, None, op.tag)).begun > 0
            return takes_any or self._far_end(other, view, op).begun >= op.number
        received = max(0, self._reached_in(view, (op.group, op.kind, other.rank, op.tag)).begun)
        wanted = op.number if op.HasField("peer") else received + 1
        return self._far_end(other, view, op).begun >= wanted

    def _far_end(self, other: RankView, view: RankView, op: pb.CommOp) -> _Reached:
        """How far `other` has got in the sequence that answers an op of `view`'s."""
        if op.kind == pb.CommOp.COLLECTIVE:
            return self._reached_in(other, _sequence(op))
        opposite = pb.CommOp.RECEIVE if op.kind == pb.CommOp.SEND else pb.CommOp.SEND
        return self._reached_in(other, (op.group, opposite, view.rank, op.tag))

    def _reached_in(self, view: RankView, sequence: _Sequence) -> _Reached:
        if view.rank not in self._reached:
            sequences: dict[_Sequence, list[pb.CommOp]] = {}
            if view.current:
                for op in view.report.script.ops:
                    sequences.setdefault(_sequence(op), []).append(op)
            self._reached[view.rank] = {key: _reached(ops) for key, ops in sequences.items()}
        return self._reached[view.rank].get(sequence, _Reached())


class AgentsView(JobView):
    """A script's job between two attempts. No script is at work, so its agents are held to the limits of any job."""

    def __init__(self, job: ScriptView) -> None:
        super().__init__(job.ranks, Timeouts(node_s=job.closed_node_s))
        self.stalled_s = job.stalled_s
        self.links = job.links

    def when(self, view: RankView) -> str:
        return _before_first_step(view) or super().when(view)


def _before_first_step(view: RankView) -> str | None:
    """A script that runs and has no step yet is not "at start-up", as it may have no optimizer at all."""
    if view.report.HasField("script") and not view.report.step:
        return "before any optimizer step"
    return None


def awaited(view: RankView) -> list[pb.CommOp]:
    """The ops that a rank waits for. If there are several, it is not known which, and any may let it go on."""
    return [op for op in view.report.script.ops if op.waited]


def is_held_up_by_its_gpu(view: RankView) -> bool:
    """Whether a rank has issued ops that stand behind its GPU's own work, and waits for nobody."""
    return not awaited(view) and any(op.state == pb.CommOp.QUEUED for op in view.report.script.ops)


def needs_all(op: pb.CommOp) -> bool:
    """Whether a single partner that never comes is sure to keep the op from finishing."""
    return op.name not in _ROOTED if op.kind == pb.CommOp.COLLECTIVE else op.HasField("peer")


def has_ended(view: RankView) -> bool:
    return view.current and view.report.script.HasField("ended_s")


def has_failed(view: RankView) -> bool:
    return has_ended(view) and not view.done


def at_work_s(view: RankView) -> float:
    """For how long a rank that waits for nobody has been at one piece of work. Silence means that it holds the GIL.

    An evaluation, a save or a compilation may take any time, as long as it is seen to move.
    """
    script = view.report.script
    if has_ended(view) or not (view.current and script.watched) or view.node_may_be_gone or view.state.stopped_s:
        return 0.0
    if view.waiting_in:
        return 0.0 if view.fresh else view.state.silent_s
    reported_s = script.working_s if view.phase is Phase.TRAINING else script.motionless_s
    return reported_s + view.state.silent_s


def _has_left(view: RankView, op: pb.CommOp) -> bool:
    """Whether a rank has left in good order, so that it will never enter the op. It may still make new groups."""
    is_leaving = view.report.script.has_left and view.report.phase_s > deadlines.LINK_ERROR_S and op.number > 0
    return view.done or (view.fresh and is_leaving and not has_ended(view))


def _members(view: RankView, op: pb.CommOp) -> Sequence[int]:
    groups = view.report.script.groups
    return groups[op.group].members if op.group in groups else ()


def _reached(ops: Sequence[pb.CommOp]) -> _Reached:
    issued = max(op.number for op in ops)
    not_begun = [op for op in ops if op.state in (pb.CommOp.QUEUED, pb.CommOp.HELD)]
    if not not_begun:
        return _Reached(issued, issued)
    first = min(not_begun, key=lambda op: op.number)
    return _Reached(first.number - 1, issued, is_computing=first.state == pb.CommOp.QUEUED)


def _sequence(op: pb.CommOp) -> _Sequence:
    has_peer = op.kind != pb.CommOp.COLLECTIVE and op.HasField("peer")
    peer = op.peer if has_peer else None
    return op.group, op.kind, peer, op.tag
