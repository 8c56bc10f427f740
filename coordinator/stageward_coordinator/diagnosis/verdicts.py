"""Names the culprit of a hang or a failure. Pure: a scene goes in, and an explained diagnosis comes out.

Only a rank that waits for nobody is blamed. The rules run from the surest evidence to the weakest.
"""

import signal
from collections.abc import Iterator
from dataclasses import dataclass

from stageward.plans.ops import COMPUTE, RECEIVES, Op
from stageward.plans.waits import cycle_ops, describe_cycle
from stageward_coordinator import deadlines
from stageward_coordinator.diagnosis.job_view import JobView, RankView
from stageward_coordinator.nodes.registry import SILENT_S
from stageward_coordinator.pipeline.deadlocks import find_deadlock
from stageward_coordinator.records import Incident, IncidentKind, Wait
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase

_WAITS_KEPT, _WAITS_TOLD = 64, 6
_MOMENT_S = 1.0
"""Work that has lasted less is never overdue."""


@dataclass(frozen=True)
class Diagnosis:
    incident: Incident
    receivers: tuple[int, ...] = ()
    """The ranks whose receives a reroute would move."""
    failure: pb.Failure | None = None


def diagnose(scene: JobView) -> Diagnosis | None:
    rules = [_failures, _deaths, _lost_nodes, _frozen_ranks, _overdue_work]
    if all(view.node_silent_s < SILENT_S for view in scene.ranks):  # Or the cause may lie where we cannot see.
        rules += [_deadlocks, _stuck_transfers, _stuck_meetings, _broken_links]
    return next((diagnosis for rule in rules for diagnosis in rule(scene)), None)


def slow_work(scene: JobView) -> Iterator[Incident]:
    """Work that has run long enough for an alert, though not for a restart."""
    for view in scene.ranks:
        is_slow = (busy_s := _busy_s(view)) > _MOMENT_S and busy_s > deadlines.early_alert_s(view, scene.job.timeouts)
        if is_slow and not view.may_wait_in_driver:
            name, limit = deadlines.work_limit(view, scene.job.timeouts)
            text = f"{_doing(view)} for {busy_s:.0f} s. It is restarted at {limit:g} s (timeouts.{name})."
            yield _blame(scene, "stuck_compute", view, f"Slow work{_when(view)}: {_who(view)} has been {text}", busy_s)


def _failures(scene: JobView) -> Iterator[Diagnosis]:
    for view in scene.ranks:
        if view.current and view.report.HasField("failure"):
            failure = view.report.failure
            text = f"Workload error{_when(view)}: {_who(view)} was {_doing(view)}, and raised {failure.summary}"
            incident = _blame(scene, "workload_error", view, text, 0)
            incident.stack = failure.traceback
            yield Diagnosis(incident, failure=failure)


def _deaths(scene: JobView) -> Iterator[Diagnosis]:
    for view in scene.ranks:
        if view.state.HasField("exit_code"):
            code = view.state.exit_code
            end = f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
            text = f"Rank died{_when(view)}: {_who(view)} {end}. It was last seen {_doing(view)}."
            yield Diagnosis(_blame(scene, "rank_died", view, text, view.state.silent_s))


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _lost_nodes(scene: JobView) -> Iterator[Diagnosis]:
    limit = scene.job.timeouts.node_s
    silent = [view for view in scene.ranks if view.node_silent_s > limit]
    if not silent:
        return
    view = max(silent, key=lambda view: view.node_silent_s)
    if view.node_silent_s == float("inf"):
        cause, stalled_s = "its agent was replaced, and its ranks ended with the old one", 0.0
    else:
        peers = [peer for peer in scene.ranks if peer.fresh]
        if scene.output_still_s < limit or any(p.working_s is not None or p.still_s < limit for p in peers):
            return  # Only its agent is silent.
        stalled_s = view.node_silent_s
        cause = f"it has been silent for {stalled_s:.1f} s, and the job has made no progress either"
    yield Diagnosis(_blame(scene, "node_lost", view, f"Node {view.node} lost{_when(view)}: {cause}.", stalled_s))


def _frozen_ranks(scene: JobView) -> Iterator[Diagnosis]:
    for view in scene.ranks:
        if (stopped_s := view.state.stopped_s) > deadlines.FROZEN_S:
            text = f"{_who(view)} has been suspended for {stopped_s:.1f} s. It was last seen {_doing(view)}."
            yield Diagnosis(_blame(scene, "rank_frozen", view, f"Rank frozen{_when(view)}: {text}", stopped_s))


def _overdue_work(scene: JobView) -> Iterator[Diagnosis]:
    timeouts = scene.job.timeouts
    shortest = min(timeouts.startup_s, timeouts.compute_s, timeouts.eval_s, timeouts.checkpoint_s)
    for view in scene.ranks:
        if view.current and view.report.saving_s > timeouts.checkpoint_s:
            yield _overdue(scene, view, Phase.SAVING, view.report.saving_s, "checkpoint_s")
        if (busy_s := _busy_s(view)) > shortest:
            name, limit = deadlines.work_limit(view, timeouts)
            # If it waits for another rank, that one moves on or reaches the limit. Only a long standstill is its fault.
            if busy_s > limit and not (view.may_wait_in_driver and scene.still_s < 2 * limit):
                yield _overdue(scene, view, None, busy_s, name)


def _overdue(scene: JobView, view: RankView, background: Phase | None, busy_s: float, name: str) -> Diagnosis:
    limit = getattr(scene.job.timeouts, name)
    text = f"has been {background or _doing(view)} for {busy_s:.1f} s, past timeouts.{name} ({limit:g} s)."
    incident = _blame(scene, "stuck_compute", view, f"Stuck compute{_when(view)}: {_who(view)} {text}", busy_s)
    if background:
        incident.phase, incident.ops = background, []
        incident.stage = incident.microbatch = incident.stream = None
    return Diagnosis(incident)


def _busy_s(view: RankView) -> float:
    """A rank that is silent, but neither dead nor suspended, is holding the GIL."""
    if view.done or view.longest_age_s + view.unheard_s < _MOMENT_S:
        return 0.0
    return (view.working_s or 0.0) + view.state.silent_s


def _deadlocks(scene: JobView) -> Iterator[Diagnosis]:
    if found := find_deadlock(scene):
        view, cycle = found

        def place(op: Op) -> tuple[int, str]:
            return scene.holder(view, op).rank, scene.atlas(view).places[op][1]

        waits = [
            Wait(
                rank=place(op)[0],
                op=str(op),
                stream=place(op)[1],
                on_rank=place(op.partner)[0],
                on_op=str(op.partner),
            )
            for op, _ in cycle
        ]
        incident = Incident(
            kind="deadlock",
            ops=list(cycle_ops(cycle)),
            explanation=f"Deadlock{_when(view)}: {describe_cycle(cycle, place)}",
            step=view.report.step,
            phase=view.phase,
            stalled_s=min(scene.ranks[wait.rank].still_s for wait in waits),
            waits=waits,
            streams=scene.stream_states(wait.rank for wait in waits),
        )
        yield Diagnosis(incident, receivers=tuple(wait.rank for wait in waits))


def _stuck_transfers(scene: JobView) -> Iterator[Diagnosis]:
    found = []
    for view in scene.ranks:
        if view.longest_age_s < deadlines.TRANSFER_S or not view.fresh or view.resting_s < deadlines.REST_S:
            continue
        for op, position in view.running:
            if op.action in COMPUTE or position.age_s < deadlines.TRANSFER_S:
                continue
            peer = scene.holder(view, op.partner)
            if not peer.fresh or not scene.reached(view, op.partner)[0]:
                continue
            ends = [position, *(far.position for far in peer.running if far.op == op.partner)]
            allowance_s = deadlines.size_allowance_s(max(end.bytes for end in ends), view.report)
            # Where the other end has finished, as a buffered send does, its rank's stillness stands in for its age.
            stalled_s = min(position.age_s, ends[1].age_s if ends[1:] else peer.still_s)
            steady_s = min(stalled_s, view.report.steady_s, peer.report.steady_s)
            resting_s = min(view.resting_s, peer.resting_s)
            if steady_s > deadlines.TRANSFER_S + allowance_s and resting_s > deadlines.REST_S + allowance_s:
                found.append((stalled_s, view.rank, op))
    if found:
        stalled_s, rank, op = max(found)  # The others may be held up by the oldest.
        view = scene.ranks[rank]
        receive = op if op.action in RECEIVES else op.partner
        receiver, sender = scene.holder(view, receive), scene.holder(view, receive.partner)
        stream = scene.atlas(view).places[receive][1]
        text = (
            f"Stuck transfer{_when(view)}: {receive} on {_who(receiver)}, stream {stream}, has not finished "
            f"{stalled_s:.1f} s after both it and {receive.partner} on rank {sender.rank} started."
        )
        incident = _blame(scene, "stuck_transfer", receiver, text, stalled_s, (receive, stream))
        yield Diagnosis(incident, receivers=(receiver.rank,))


def _stuck_meetings(scene: JobView) -> Iterator[Diagnosis]:
    judged = set()
    for view in scene.ranks:
        meeting = view.meeting if view.longest_age_s > deadlines.TRANSFER_S else None
        if not meeting or not view.fresh or meeting.age_s < deadlines.TRANSFER_S or scene.absentee(view, meeting):
            continue
        if (key := (meeting.group, meeting.number)) in judged:
            continue
        judged.add(key)
        members = scene.members(meeting)
        limit = deadlines.TRANSFER_S + deadlines.size_allowance_s(meeting.bytes, view.report) + 0.002 * len(members)
        if view.phase in (Phase.CONNECTING, Phase.PROBING):
            limit = scene.job.timeouts.startup_s
        stalled_s = min(member.resting_s if member.fresh else 0 for member in members)
        if stalled_s > limit:
            text = f"{_who(view)} has been {_doing(view)} for {stalled_s:.1f} s, though all who take part have come."
            yield Diagnosis(_blame(scene, "stuck_transfer", view, f"Stuck transfer{_when(view)}: {text}", stalled_s))


def _broken_links(scene: JobView) -> Iterator[Diagnosis]:
    """A link's error usually means that a peer has died, so the other rules get the time to find that."""
    for view in scene.ranks:
        if view.report.link_error and view.still_s > 2 * deadlines.TRANSFER_S and all(v.fresh for v in scene.ranks):
            text = f"Stuck transfer{_when(view)}: {_who(view)} was {_doing(view)}, and met: {view.report.link_error}"
            yield Diagnosis(_blame(scene, "stuck_transfer", view, text, view.still_s))


def _blame(
    scene: JobView,
    kind: IncidentKind,
    view: RankView,
    text: str,
    stalled_s: float,
    at: tuple[Op, str] | None = None,
) -> Incident:
    if at is None and view.running:
        op, position = view.computing or view.running[0]
        at = op, position.stream
    waits = scene.chain_to(view.rank, _WAITS_KEPT)
    lines = [
        f"  rank {wait.rank}  {wait.op} (stream {wait.stream})  waits for  {wait.on_op} on rank {wait.on_rank}"
        for wait in waits[:_WAITS_TOLD]
    ]
    incident = Incident(
        kind=kind,
        rank=view.rank,
        node=view.node,
        explanation="\n".join([text, *lines]),
        step=view.report.step,
        phase=view.phase,
        stalled_s=stalled_s,
        waits=waits,
        streams=scene.stream_states([view.rank, *(wait.rank for wait in waits)]),
    )
    if at:
        op, incident.stream = at
        incident.ops, incident.stage, incident.microbatch = [str(op)], op.stage, op.microbatch
    return incident


def _who(view: RankView) -> str:
    return f"rank {view.rank} (node {view.node})"


def _when(view: RankView) -> str:
    return f" in step {view.report.step}" if view.report.step else " at start-up"


def _doing(view: RankView) -> str:
    if view.meeting:
        return f"waiting in {view.meeting.purpose}" if view.meeting.purpose.startswith("the ") else view.meeting.purpose
    if view.running:
        op, position = view.computing or view.running[0]
        verb = "evaluating" if view.report.evaluating else "running"
        return f"{verb} {op} (stage {op.stage}, micro-batch {op.microbatch}, stream {position.stream})"
    return view.phase
