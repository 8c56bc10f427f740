"""The rules that name the culprit of a hang or a failure. A view of the job goes in, and a diagnosis comes out.

Only a rank that waits for nobody is blamed. The rules run from the surest evidence to the weakest.
"""

import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from stageward_coordinator import deadlines
from stageward_coordinator.diagnosis.explanations import blame, doing, when, who
from stageward_coordinator.diagnosis.job_view import JobView
from stageward_coordinator.diagnosis.rank_view import RankView
from stageward_coordinator.records import Incident
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase


@dataclass(frozen=True)
class Diagnosis:
    """An incident that nothing has been done about yet, with what it takes to choose a remedy."""

    incident: Incident
    receivers: tuple[int, ...] = ()
    """The ranks whose receives do not finish."""
    failure: pb.Failure | None = None
    """The exception, if a rank has raised one."""


def diagnose(job: JobView, hung_ops: Iterable[Diagnosis] = ()) -> Diagnosis | None:
    """The first verdict that applies. `hung_ops` are those of the job's kind, and are read only in their turn."""
    verdicts = chain(_failures(job), _deaths(job), _lost_nodes(job), _frozen_ranks(job), _overdue_work(job))
    # While a node is silent, the cause of any wait may lie there.
    if all(view.node_silent_s < deadlines.SILENT_NODE_S for view in job.ranks):
        verdicts = chain(verdicts, hung_ops, _stuck_collectives(job), _broken_links(job))
    return next(verdicts, None)


def slow_work(job: JobView) -> Iterator[Incident]:
    """Work that has run long enough for an alert, though not for a restart."""
    for view in job.ranks:
        if (busy_s := _busy_s(view)) <= deadlines.LEAST_WORK_S or view.may_wait_in_driver:
            continue
        if busy_s > deadlines.slow_alert_s(view.phase, view.report, job.timeouts):
            name, limit = deadlines.work_limit(view.phase, view.report, job.timeouts)
            text = f"{doing(job, view)} for {busy_s:.0f} s. It is restarted at {limit:g} s (timeouts.{name})."
            yield blame(job, "stuck_compute", view, f"Slow work {when(view)}: {who(view)} has been {text}", busy_s)


def replay_mismatches(job: JobView) -> Iterator[Incident]:
    """Finished steps that a recovery has run again, with another result. Nobody is blamed, and the job goes on."""
    report = job.ranks[0].report
    if report.HasField("replay_mismatch"):
        mismatch = report.replay_mismatch
        yield Incident(
            kind="replay_mismatch",
            step=mismatch.step,
            finding=f"Replay mismatch in step {mismatch.step}: run again after a recovery, {mismatch.difference}.",
            outcome="The job goes on, but it no longer equals an undisturbed one. Look for data or state that depends "
            "on the time, on files or on the process.",
        )


def _failures(job: JobView) -> Iterator[Diagnosis]:
    for view in job.ranks:
        if view.current and view.report.HasField("failure"):
            failure = view.report.failure
            if failure.copies_differ:
                incident = blame(job, "copy_mismatch", view, f"Copies differ {when(view)}: {failure.summary}", 0)
            else:
                text = f"{who(view)} was {doing(job, view)}, and raised {failure.summary}"
                incident = blame(job, "workload_error", view, f"Workload error {when(view)}: {text}", 0)
            incident.stack = failure.traceback
            yield Diagnosis(incident, failure=failure)


def _deaths(job: JobView) -> Iterator[Diagnosis]:
    for view in job.ranks:
        if view.state.HasField("exit_code"):
            code = view.state.exit_code
            end = f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
            text = f"Rank died {when(view)}: {who(view)} {end}. It was last seen {doing(job, view)}."
            yield Diagnosis(blame(job, "rank_died", view, text, view.state.silent_s))


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _lost_nodes(job: JobView) -> Iterator[Diagnosis]:
    limit = job.timeouts.node_s
    silent = [view for view in job.ranks if view.node_silent_s > limit]
    if not silent:
        return
    view = max(silent, key=lambda view: view.node_silent_s)
    if view.node_silent_s == float("inf"):
        cause, stalled_s = "its agent was replaced, and its ranks ended with the old one", 0.0
    else:
        peers = [peer for peer in job.ranks if peer.fresh]
        if job.output_still_s < limit or any(p.working_s is not None or p.still_s < limit for p in peers):
            return  # The job still moves, so it is only the node's agent that is silent.
        stalled_s = view.node_silent_s
        cause = f"it has been silent for {stalled_s:.1f} s, and the job has made no progress either"
    yield Diagnosis(blame(job, "node_lost", view, f"Node {view.node} lost {when(view)}: {cause}.", stalled_s))


def _frozen_ranks(job: JobView) -> Iterator[Diagnosis]:
    for view in job.ranks:
        if (stopped_s := view.state.stopped_s) > deadlines.FROZEN_S:
            text = f"{who(view)} has been suspended for {stopped_s:.1f} s. It was last seen {doing(job, view)}."
            yield Diagnosis(blame(job, "rank_frozen", view, f"Rank frozen {when(view)}: {text}", stopped_s))


def _overdue_work(job: JobView) -> Iterator[Diagnosis]:
    timeouts = job.timeouts
    shortest = min(timeouts.startup_s, timeouts.compute_s, timeouts.eval_s, timeouts.checkpoint_s)
    for view in job.ranks:
        if view.current and view.report.saving_s > timeouts.checkpoint_s:
            incident = _overdue(job, view, Phase.SAVING, view.report.saving_s, "checkpoint_s")
            # A checkpoint is written in the background, so the op that is running has nothing to do with it.
            yield Diagnosis(incident.model_copy(update={"phase": Phase.SAVING, "ops": [], "stream": None}))
        if (busy_s := _busy_s(view)) > shortest:
            name, limit = deadlines.work_limit(view.phase, view.report, timeouts)
            # If it waits for another rank, that one moves on or reaches the limit. Only a long standstill is its fault.
            if busy_s > limit and not (view.may_wait_in_driver and job.still_s < 2 * limit):
                yield Diagnosis(_overdue(job, view, doing(job, view), busy_s, name))


def _overdue(job: JobView, view: RankView, work: str, busy_s: float, name: deadlines.WorkLimit) -> Incident:
    text = f"has been {work} for {busy_s:.1f} s, past timeouts.{name} ({getattr(job.timeouts, name):g} s)."
    return blame(job, "stuck_compute", view, f"Stuck compute {when(view)}: {who(view)} {text}", busy_s)


def _busy_s(view: RankView) -> float:
    """How long a rank has been at its own work. Silence counts too: if it is not dead or frozen, it holds the GIL."""
    if view.done or view.longest_age_s + view.unheard_s < deadlines.LEAST_WORK_S:
        return 0.0
    return (view.working_s or 0.0) + view.state.silent_s


def _stuck_collectives(job: JobView) -> Iterator[Diagnosis]:
    judged = set()
    for view in job.ranks:
        collective = view.waiting_in if view.longest_age_s > deadlines.TRANSFER_S else None
        if not collective or not view.fresh or collective.age_s < deadlines.TRANSFER_S or job.absentee(collective):
            continue
        if (key := (collective.group, collective.number)) in judged:
            continue
        judged.add(key)
        members = job.members(collective)
        allowance_s = deadlines.size_allowance_s(collective.bytes, view.report) + deadlines.PER_MEMBER_S * len(members)
        is_start_up = view.phase in (Phase.CONNECTING, Phase.PROBING)
        limit = job.timeouts.startup_s if is_start_up else deadlines.TRANSFER_S + allowance_s
        stalled_s = min(member.resting_s if member.fresh else 0 for member in members)
        if stalled_s > limit:
            text = f"{who(view)} has been {doing(job, view)} for {stalled_s:.1f} s, though all who take part have come."
            yield Diagnosis(blame(job, "stuck_transfer", view, f"Stuck transfer {when(view)}: {text}", stalled_s))


def _broken_links(job: JobView) -> Iterator[Diagnosis]:
    for view in job.ranks:
        if view.report.link_error and view.still_s > deadlines.LINK_ERROR_S and all(v.fresh for v in job.ranks):
            text = f"{who(view)} was {doing(job, view)}, and met: {view.report.link_error}"
            yield Diagnosis(blame(job, "stuck_transfer", view, f"Stuck transfer {when(view)}: {text}", view.still_s))
