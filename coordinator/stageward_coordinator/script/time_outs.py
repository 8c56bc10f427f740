"""Names the culprit once the time-out of the script's own process group has passed.

Usually torch raises or aborts by itself then, on a rank that has only waited.
"""

from collections.abc import Iterator

from stageward.topology import name_ranks
from stageward_coordinator.script.explanations import in_full, in_step, incident_about, line_of, work_of
from stageward_coordinator.script.view import ScriptView, awaited, has_ended
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis.explanations import who
from stageward_coordinator.watchdog.diagnosis.rank_view import RankView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis

_TIME_OUT = "the time-out of the script's own process group"
_SEEN_SHARE = 0.8
"""The watcher sees a wait begin a little later than torch does."""


def has_timed_out(view: RankView) -> bool:
    """Whether a rank has failed of a time-out. gloo raises an error that says so, and NCCL's watchdog aborts."""
    script = view.report.script
    error = view.report.link_error.lower()
    if "timed out" in error or "wait timeout" in error:
        return True
    return script.aborted and 0 < _SEEN_SHARE * script.timeout_s < script.waiting_s


def overdue_waits(job: ScriptView) -> Iterator[Diagnosis]:
    """Explain the waits that torch has failed to end, as when NCCL's handling of errors is turned off."""
    for view in job.waiters:
        script = view.report.script
        stalled_s = min(script.waiting_s, view.quiet_s)
        if script.timeout_s and not script.may_act and stalled_s > script.timeout_s + deadlines.SCRIPT_TIME_OUT_S:
            yield from silent_nodes(job, job.closed_node_s)
            yield from causes_of_time_out(job, view)


def vanished_nodes(job: ScriptView) -> Iterator[Diagnosis]:
    """Blame silent nodes that nobody reaches, when no rank is left elsewhere that could time out on them."""
    if job.hears_all_nodes or any(view.node_is_heard and not has_ended(view) for view in job.ranks):
        return
    reached = {node for (_, node), state in job.links.items() if state and state.up}
    if not any(view.node in reached for view in job.ranks if not view.node_is_heard):
        longest_s = max(view.report.script.timeout_s for view in job.ranks)
        yield from silent_nodes(job, max(longest_s or deadlines.SCRIPT_GROUP_S, job.closed_node_s))


def silent_nodes(job: ScriptView, limit_s: float) -> Iterator[Diagnosis]:
    """For a job that cannot go on anyway: blame the nodes that have been silent for longer than `limit_s`."""
    silent = [view for view in job.unusual if view.node_silent_s > limit_s]
    if silent:
        first = silent[0]
        text = f"Node {first.node} lost{in_step(first)}: it has been silent for {first.node_silent_s:.1f} s."
        yield Diagnosis(incident_about("node_lost", silent, text, first.node_silent_s))


def causes_of_time_out(job: ScriptView, waiter: RankView) -> Iterator[Diagnosis]:
    """Blame whom `waiter` has waited for in vain. There is no verdict if that rank has come since, and failed too."""
    ops = awaited(waiter)
    stalled_s = waiter.report.script.waiting_s
    wait = in_full(waiter, ops[0]) if ops else f"where rank {waiter.rank} waits"
    absent = [absentee for op in ops for absentee in job.absentees(waiter, op)]
    for view in (*absent, *job.unusual):
        if view.state.stopped_s:
            text = f"Rank frozen{in_step(view)}: {who(view)} has been suspended at {line_of(view)} past {_TIME_OUT}."
            yield Diagnosis(incident_about("rank_frozen", [view], text, view.state.stopped_s))
    for view in (*absent, *job.ranks):
        is_at_work = not (has_ended(view) or (view.waiting_in and view.fresh))
        if is_at_work and (view in absent or _is_idle_since(view, stalled_s)):
            text = (
                f"Stuck compute{in_step(view)}: {who(view)} is {work_of(view)} at {line_of(view)}, and has not come to "
                f"{wait} within {_TIME_OUT}."
            )
            yield Diagnosis(incident_about("stuck_compute", [view], text, view.report.phase_s))
    if not ops:
        return
    ends = job.partners(waiter, ops[0])
    if not all(end.report.script.waiting_s for end in ends):
        return
    if absent or not job.knows_group(waiter, ops[0]):
        text = f"Unexplained stall{in_step(waiter)}: {who(waiter)} has waited in {wait} past {_TIME_OUT}."
        yield Diagnosis(incident_about("unexplained_stall", ends, text, stalled_s, blames=False), has_timed_out=True)
    else:
        ranks = tuple(sorted(end.rank for end in ends))
        text = f"Stuck transfer{in_step(waiter)}: {name_ranks(ranks)} have all waited in {wait} past {_TIME_OUT}."
        yield Diagnosis(incident_about("stuck_transfer", [waiter], text, stalled_s), ends=ranks, has_timed_out=True)


def _is_idle_since(view: RankView, seconds: float) -> bool:
    """Whether a rank has neither communicated nor stepped for about that long."""
    return view.report.phase_s + view.state.silent_s > _SEEN_SHARE * seconds
