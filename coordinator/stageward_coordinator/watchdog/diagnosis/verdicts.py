"""The rules that name the culprit of a hang or a failure. A view of the job goes in, and a diagnosis comes out.

Only a rank that waits for nobody is blamed. The rules run from the surest evidence to the weakest.
"""

import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from stageward.topology import name_ranks
from stageward_coordinator.records import Incident
from stageward_coordinator.stack_records import StackGroup
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.bad_nodes import BadNode
from stageward_coordinator.watchdog.diagnosis.explanations import blame, doing, who
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.shortages import explained_by_shortage
from stageward_coordinator.watchdog.diagnosis.stalls import unexplained_stall
from stageward_proto import control_pb2 as pb
from stageward_proto.inner_ranks import UNKNOWN_EXIT
from stageward_proto.phases import Phase
from stageward_proto.stacks import stack_of_failure


class Signature(NamedTuple):
    """What tells a fault from others, so that the job can give up when it comes again."""

    key: str = ""
    """Equal for the same fault in the same step. It is empty if the cause may be gone by the next attempt."""
    is_conclusive: bool = False
    """Whether an earlier fault with this key proves that another attempt is of no use."""


@dataclass(frozen=True)
class Diagnosis:
    """An incident that nothing has been done about yet, with what it takes to choose a remedy."""

    incident: Incident
    receivers: tuple[int, ...] = ()
    """The ranks whose receives do not finish."""
    failure: pb.Failure | None = None
    """The exception, if a rank has raised one."""
    ends: tuple[int, ...] = ()
    """The ranks that take part in the transfer or the collective that hangs."""
    bad_node: BadNode | None = None
    has_timed_out: bool = False
    """Whether the ranks' own time-out has passed, so that there is no use in waiting for a link."""
    signature: Signature | None = None
    """If the kind gives none, an exception is known by its step and its origin."""

    @property
    def culprits(self) -> tuple[int, ...]:
        incident = self.incident
        if incident.ranks:
            return tuple(incident.ranks)
        return () if incident.rank is None else (incident.rank,)

    @property
    def moves(self) -> bool:
        """Whether the culprits cannot stay on their nodes."""
        return self.incident.kind == "node_lost" or self.bad_node is not None

    @property
    def lacks_memory(self) -> bool:
        """Whether the job has asked for more memory than there is, which is no fault of its node."""
        return self.incident.cause in ("gpu_memory", "host_memory", "shared_memory")


def diagnose(job: JobView, hung_ops: Iterable[Diagnosis] = ()) -> Diagnosis | None:
    """Return the first verdict that applies. `hung_ops` are the kind's own, and are read only in their turn."""
    verdicts = chain(_failures(job), _deaths(job), faults_of_nodes(job), _overdue_work(job))
    if job.hears_all_nodes:
        verdicts = chain(verdicts, hung_ops, _stuck_collectives(job), _broken_links(job), _stalls(job))
    diagnosis = next(verdicts, None)
    return diagnosis and with_shortage(job, diagnosis)


def with_shortage(job: JobView, diagnosis: Diagnosis) -> Diagnosis:
    """Give the diagnosis its cause, if a culprit has run out of memory."""
    explained = explained_by_shortage(job, diagnosis.incident)
    return replace(diagnosis, incident=explained) if explained else diagnosis


def faults_of_nodes(job: JobView) -> Iterator[Diagnosis]:
    """Yield the verdicts that rest on what agents see, and on nothing that a rank says."""
    return chain(_lost_nodes(job), _blocked_nodes(job), _frozen_ranks(job))


def slow_work(job: JobView) -> Iterator[Incident]:
    """Yield the work that has run long enough for an alert, though not for a restart."""
    for view, busy_s in _long_work(job, min(deadlines.SLOW_COMPUTE_S, _shortest_limit_s(job) / 2)):
        if view.may_wait_in_driver:
            continue
        limit = job.work_limit(view)
        if busy_s > deadlines.slow_alert_s(view.phase, view.report, limit):
            text = f"{doing(job, view)} for {busy_s:.0f} s. It is restarted at {limit.seconds:.4g} s ({limit.source})."
            yield blame(job, "stuck_compute", view, f"Slow work {job.when(view)}: {who(view)} has been {text}", busy_s)


def skipped_steps(job: JobView) -> Iterator[Incident]:
    for view in job.unusual:
        for skipped in view.report.skipped:
            incident = Incident(
                kind="workload_error",
                rank=view.rank,
                node=view.node,
                ranks=[view.rank],
                step=skipped.step,
                finding=f"Workload error in step {skipped.step}, on {who(view)}: {skipped.cause}",
                outcome="The step was skipped, as skip_non_finite allows. It has changed nothing.",
            )
            yield _at_place(incident, skipped.place)


def _at_place(incident: Incident, place: pb.LayerPlace) -> Incident:
    return incident.model_copy(update={field.name: value for field, value in place.ListFields()})


def _failures(job: JobView) -> Iterator[Diagnosis]:
    for view in job.unusual:
        if view.current and view.report.HasField("failure"):
            failure = view.report.failure
            if failure.copies_differ:
                incident = blame(job, "copy_mismatch", view, f"Copies differ {job.when(view)}: {failure.summary}", 0)
            elif failure.replay_differs:
                text = f"Replay mismatch {job.when(view)}: run again after a recovery, {failure.summary}."
                incident = Incident(kind="replay_mismatch", step=view.report.step, finding=text)
            elif failure.internal:
                text = f"{who(view)} was {doing(job, view)}, and Stageward's own code raised {failure.summary}"
                incident = blame(job, "internal_error", view, f"Internal error {job.when(view)}: {text}", 0)
            else:
                text = f"{who(view)} was {doing(job, view)}, and raised {failure.summary}"
                incident = blame(job, "workload_error", view, f"Workload error {job.when(view)}: {text}", 0)
            incident.stack = failure.traceback
            if failure.traceback:
                incident.stacks = [StackGroup.of(stack_of_failure(failure), [view.rank])]
            yield Diagnosis(_at_place(incident, view.report.non_finite), failure=failure)


def _deaths(job: JobView) -> Iterator[Diagnosis]:
    dead = [view for view in job.unusual if view.state.HasField("exit_code")]
    if not dead:
        return
    view = dead[0]
    others = [other.rank for other in dead[1:]]
    end = describe_exit(view.state.exit_code)
    text = f"Rank died {job.when(view)}: {who(view)} {end}. It was last seen {doing(job, view)}."
    if others:
        text += f" The same befell {name_ranks(others)}."
    incident = blame(job, "rank_died", view, text, view.state.silent_s)
    incident.ranks += others
    yield Diagnosis(incident)


def describe_exit(code: int) -> str:
    if code == UNKNOWN_EXIT:
        return "has exited with an error, or was killed"
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


class _Witnesses(NamedTuple):
    """What the nodes that can be heard tell about those that cannot. Thousands may be silent, so it is found once."""

    tries: dict[str, list[pb.PeerState]]
    """How the attempts to reach each node have gone."""
    is_busy: bool
    still_s: float
    has_link_error: bool

    @classmethod
    def of(cls, job: JobView) -> "_Witnesses":
        tries: dict[str, list[pb.PeerState]] = {}
        for (_, node), state in job.links.items():
            if state:
                tries.setdefault(node, []).append(state)
        peers = []
        for peer in job.ranks:
            if peer.fresh and not peer.node_may_be_gone:
                if peer.is_busy:  # The other ranks' reports need not be read.
                    return cls(tries, is_busy=True, still_s=0, has_link_error=False)
                peers.append(peer)
        still_s = min([job.output_still_s, *(min(peer.still_s, peer.quiet_s) for peer in peers)])
        return cls(tries, False, still_s, any(peer.report.link_error for peer in peers))


def _lost_nodes(job: JobView) -> Iterator[Diagnosis]:
    suspects = {view.node: view for view in reversed(job.unusual) if view.node_may_be_gone}
    if not suspects:
        return
    witnesses = _Witnesses.of(job)
    causes = {}
    for node, suspect in suspects.items():
        cause = _why_lost(job, suspect, witnesses)
        if cause:
            causes[node] = cause
    if not causes:
        return
    view = max((suspects[node] for node in causes), key=lambda view: view.node_silent_s)
    text = f"Node {view.node} lost {job.when(view)}: {causes[view.node]}."
    others = sorted(causes.keys() - {view.node})
    if others:
        text += f" Lost too: {', '.join(others)}."
    stalled_s = view.node_silent_s if view.node_silent_s < float("inf") else 0.0
    incident = blame(job, "node_lost", view, text, stalled_s)
    # A node whose agent was replaced may have been given other ranks since.
    incident.ranks = [lost.rank for lost in job.ranks if lost.node in causes and lost.node_may_be_gone]
    yield Diagnosis(incident)


def _why_lost(job: JobView, view: RankView, witnesses: _Witnesses) -> str | None:
    """Say why a silent node is lost: nobody reaches it, or the job stands still. If not, only its agent is silent."""
    if view.node_silent_s == float("inf"):
        return "its agent was replaced, and its ranks ended with the old one"
    tries = witnesses.tries.get(view.node, [])
    is_gone = any(state.refused for state in tries)
    patience_s = job.closed_node_s if is_gone else deadlines.OUTAGE_FACTOR * job.timeouts.node_s
    if tries and all(not state.up and min(state.for_s, view.node_silent_s) > patience_s for state in tries):
        return f"it has been silent for {view.node_silent_s:.1f} s, and no other node can reach it either"
    if witnesses.is_busy:
        return None
    still_s = min(view.node_silent_s, witnesses.still_s)
    if still_s > job.timeouts.node_s:
        return f"it has been silent for {view.node_silent_s:.1f} s, and the job has made no progress either"
    has_closed = (is_gone and still_s > deadlines.GONE_S) or (witnesses.has_link_error and still_s > deadlines.CLOSED_S)
    if view.node_detached and has_closed:
        return f"its connections have closed, and the job has stood still for {still_s:.1f} s"
    return None


def _blocked_nodes(job: JobView) -> Iterator[Diagnosis]:
    """Blame the node of a rank that cannot be started."""
    for view in job.unusual:
        obstacle = view.state.obstacle
        waited_s = view.state.silent_s
        if obstacle == pb.ProcessState.PREDECESSOR and waited_s > deadlines.PREDECESSOR_S:
            cause = f"a rank that was killed {waited_s:.0f} s ago has not ended, and still holds its slot"
        elif obstacle == pb.ProcessState.FORK_SERVER and waited_s > deadlines.FORK_SERVER_S:
            cause = f"its fork server has not started a process for {waited_s:.0f} s"
        else:
            continue
        incident = blame(job, "node_lost", view, f"Node {view.node} lost {job.when(view)}: {cause}.", waited_s)
        incident.ranks = [neighbour.rank for neighbour in job.ranks if neighbour.node == view.node]
        yield Diagnosis(incident, bad_node=BadNode(view.node, incident.summary))


def _stalls(job: JobView) -> Iterator[Diagnosis]:
    incident = unexplained_stall(job)
    if incident:
        yield Diagnosis(incident)


def _frozen_ranks(job: JobView) -> Iterator[Diagnosis]:
    for view in job.unusual:
        stopped_s = view.state.stopped_s
        if stopped_s > job.timeouts.frozen_s:
            text = f"{who(view)} has been suspended for {stopped_s:.1f} s. It was last seen {doing(job, view)}."
            yield Diagnosis(blame(job, "rank_frozen", view, f"Rank frozen {job.when(view)}: {text}", stopped_s))


def _overdue_work(job: JobView) -> Iterator[Diagnosis]:
    timeouts = job.timeouts
    for view in job.unusual:
        if view.current and view.report.saving_s > timeouts.checkpoint_s:
            limit = deadlines.Limit(timeouts.checkpoint_s, "timeouts.checkpoint_s")
            incident = _overdue(job, view, Phase.SAVING, view.report.saving_s, limit)
            # A checkpoint is written in the background, so the op that is running has nothing to do with it.
            yield Diagnosis(incident.model_copy(update={"phase": Phase.SAVING, "ops": [], "stream": None}))
    for view, busy_s in _long_work(job, _shortest_limit_s(job)):
        limit = job.work_limit(view)
        # If it waits for another rank, that one moves on or reaches the limit. Only a long standstill is its fault.
        if busy_s > limit.seconds and not (view.may_wait_in_driver and job.still_s < 2 * limit.seconds):
            yield Diagnosis(_overdue(job, view, doing(job, view), busy_s, limit))


def _overdue(job: JobView, view: RankView, work: str, busy_s: float, limit: deadlines.Limit) -> Incident:
    text = f"has been {work} for {busy_s:.1f} s, past {limit.source} ({limit.seconds:.4g} s)."
    return blame(job, "stuck_compute", view, f"Stuck compute {job.when(view)}: {who(view)} {text}", busy_s)


def _shortest_limit_s(job: JobView) -> float:
    return min(job.timeouts.startup_s, job.timeouts.compute_s, job.timeouts.eval_s, job.timeouts.checkpoint_s)


def _long_work(job: JobView, least_s: float) -> Iterator[tuple[RankView, float]]:
    """Yield the ranks that have been at their own work for longer than `least_s`, and for how long.

    Silence counts too: a rank that is not dead or frozen then holds the GIL.
    """
    least_s = max(least_s, deadlines.LEAST_WORK_S)
    for view in job.notable:
        if view.longest_age_s + view.silent_s <= least_s or view.done or view.state.obstacle or view.state.stopped_s:
            continue
        busy_s = (view.working_s or 0.0) + view.silent_s
        if busy_s > least_s:
            yield view, busy_s


def _stuck_collectives(job: JobView) -> Iterator[Diagnosis]:
    """Yield the collectives that all their members have entered, and that do not end."""
    judged = set()
    patience_s = job.timeouts.transfer_s
    for view in job.notable:
        if view.longest_age_s <= patience_s or not view.fresh:
            continue
        collective = view.waiting_in
        if not collective or collective.age_s < patience_s or job.absentee(collective):
            continue
        key = (collective.group, collective.number)
        if key in judged:
            continue
        judged.add(key)
        members = job.members(collective)
        allowance_s = deadlines.size_allowance_s(collective.bytes, view.report) + deadlines.PER_MEMBER_S * len(members)
        is_start_up = view.phase in (Phase.CONNECTING, Phase.PROBING)
        limit = job.timeouts.startup_s if is_start_up else patience_s + allowance_s + job.slack_s
        stalled_s = min(member.resting_s if member.fresh else 0 for member in members)
        if stalled_s > limit:
            text = f"{who(view)} has been {doing(job, view)} for {stalled_s:.1f} s, though all who take part have come."
            incident = blame(job, "stuck_transfer", view, f"Stuck transfer {job.when(view)}: {text}", stalled_s)
            yield Diagnosis(incident, ends=tuple(member.rank for member in members))


def _broken_links(job: JobView) -> Iterator[Diagnosis]:
    for view in job.unusual:
        if view.report.link_error and view.still_s > deadlines.LINK_ERROR_S and all(peer.fresh for peer in job.ranks):
            text = f"{who(view)} was {doing(job, view)}, and met: {view.report.link_error}"
            yield Diagnosis(
                blame(job, "stuck_transfer", view, f"Stuck transfer {job.when(view)}: {text}", view.still_s)
            )
